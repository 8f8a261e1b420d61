"""The one place that starts other programs. None outlives kiln, and no shell parses them."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

Command = Sequence[str | Path]

_GRACE_SECONDS = 10
# A Popen that is dropped while its program runs gives a warning.
_daemons: list[subprocess.Popen[bytes]] = []


@dataclass(frozen=True)
class Result:
    code: int
    output: str
    errors: str

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def complaint(self) -> str:
        """The end of what the program said, to quote in an error."""
        lines = (self.errors.strip() or self.output.strip()).splitlines()
        return "\n    ".join(lines[-6:]) or f"exit code {self.code}"


@contextmanager
def if_killed(command: Command) -> Iterator[None]:
    """Run `command` if kiln ends inside this block, as it does on SIGKILL.

    A watcher reads a pipe that only kiln holds. It has its own session, so it survives a signal
    to kiln's process group.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line || exec "$@"', "kiln-watcher", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"\n")


def _stop(pid: int) -> Command:
    """A command that ends a process, or a group for a negative id, and kills it after a wait."""
    wait = f'n=0; while kill -0 "$0" && [ $((n += 1)) -le {_GRACE_SECONDS} ]; do sleep 1; done'
    script = f'kill -TERM "$0"; {wait}; [ "$n" -le {_GRACE_SECONDS} ] || kill -KILL "$0"'
    return ["/bin/sh", "-c", script, str(pid)]


def run(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    timeout: float | None = None,
) -> Result:
    """Run a program to its end. One that is missing or too slow fails as it would in a shell."""
    try:
        child = subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    except (FileNotFoundError, PermissionError):
        return Result(127, "", f"{command[0]} is not installed")
    with child, if_killed(_stop(child.pid)):
        try:
            output, errors = child.communicate(stdin, timeout)
        except subprocess.TimeoutExpired:
            return Result(124, "", f"{command[0]} gave no answer in {timeout} s")
        finally:
            child.kill()
    return Result(child.returncode, output, errors)


def run_attached(command: Command, *, env: Mapping[str, str]) -> int:
    """Run a program on this terminal. Ctrl-C goes to the program, and does not stop kiln."""
    with subprocess.Popen(command, env={**os.environ, **env}) as child, if_killed(_stop(child.pid)):
        while child.returncode is None:
            with suppress(KeyboardInterrupt):
                child.wait()
    return child.returncode


async def run_logged(
    command: Command, *, env: Mapping[str, str], cwd: Path, log: Path, errors: bool = True
) -> int:
    """Run a program with its output in `log`, and unless told otherwise its errors too.

    When cancelled, send it SIGTERM and let it clean up. Its children end with it.
    """
    with log.open("wb") as stream:
        child = await anyio.open_process(
            command,
            env={**os.environ, **env},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream if errors else None,
            start_new_session=True,
        )
    with if_killed(_stop(-child.pid)):
        try:
            return await child.wait()
        finally:
            with anyio.move_on_after(_GRACE_SECONDS, shield=True):
                _signal_group(child.pid, signal.SIGTERM)
                await child.wait()
            _signal_group(child.pid, signal.SIGKILL)


def _signal_group(leader: int, number: signal.Signals) -> None:
    # macOS says that a group of zombies may not be signalled.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def start_daemon(command: Command, *, env: Mapping[str, str], log: Path) -> int:
    """Start a program that outlives kiln, and return its process id."""
    with log.open("ab") as stream:
        # conda's Python cannot start a session through os.posix_spawn.
        daemon = subprocess.Popen(
            command,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    _daemons.append(daemon)
    return daemon.pid

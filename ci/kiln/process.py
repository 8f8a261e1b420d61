"""The one place that starts other programs. Nothing goes through a shell."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

Command = Sequence[str | Path]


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
        done = subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except (FileNotFoundError, PermissionError):
        return Result(127, "", f"{command[0]} is not installed")
    except subprocess.TimeoutExpired:
        return Result(124, "", f"{command[0]} gave no answer in {timeout} s")
    return Result(done.returncode, done.stdout, done.stderr)


def run_attached(command: Command, *, env: Mapping[str, str]) -> int:
    """Run a program on this terminal. A Ctrl-C is for it to answer."""
    with subprocess.Popen(command, env={**os.environ, **env}) as child:
        while child.returncode is None:
            with suppress(KeyboardInterrupt):
                child.wait()
    return child.returncode


async def run_logged(
    command: Command, *, env: Mapping[str, str], cwd: Path, log: Path, errors: bool = True
) -> int:
    """Run a program with its output in `log`, and unless told otherwise its errors too.

    When cancelled, interrupt it and let it clean up.
    """
    with log.open("wb") as stream:
        child = await anyio.open_process(
            command,
            env={**os.environ, **env},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream if errors else None,
        )
    try:
        return await child.wait()
    finally:
        with anyio.move_on_after(10, shield=True), suppress(ProcessLookupError):
            if child.returncode is None:
                child.send_signal(signal.SIGTERM)
            await child.wait()
        if child.returncode is None:
            child.kill()


def start_daemon(command: Command, *, env: Mapping[str, str], log: Path) -> int:
    """Start a program that outlives kiln, and return its process id."""
    with log.open("ab") as stream:
        return os.posix_spawn(
            command[0],
            [str(word) for word in command],
            {**os.environ, **env},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, stream.fileno(), 1),
                (os.POSIX_SPAWN_DUP2, stream.fileno(), 2),
            ],
            setsid=True,
        )

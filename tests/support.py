"""What unit tests and container tests share."""

import contextvars
import functools
import gc
import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
import zipfile
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import typer.main

from kiln import cli
from kiln.host import engines

ROOT = Path(__file__).resolve().parent.parent
KILN = [sys.executable, "-m", "kiln"]

# Half the time of a short command goes into making its parser.
_parser_of = functools.cache(typer.main.get_command)
_CACHED = type(functools.cache(print))
# These caches hold only what kiln's own files say, which no test changes.
_OF_OWN_FILES = re.compile("shipped|^hardware$|^current_revision$|^manylinux_policies$")


@dataclass
class Built:
    out: Path
    receipt: dict
    log: str

    @property
    def image(self):
        return self.receipt["images"][self.receipt["target"]]["loaded"]

    def step(self, name):
        return next(step for step in self.receipt["steps"] if step["name"] == name)

    def wheel(self, step):
        name = next(wheel["filename"] for wheel in self.receipt["wheels"] if wheel["step"] == step)
        return self.out / "wheels" / name

    @property
    def hashes(self):
        return {wheel["filename"]: wheel["sha256"] for wheel in self.receipt["wheels"]}


def kiln(*arguments, cwd=ROOT, env=None, code=0, **options):
    """Run the command line, and check its exit code unless `code` is None.

    Kiln runs in this process, unless the call needs a new one. `options` go to subprocess.run.
    """
    words, env = [*map(str, arguments)], env or {}
    if options or _needs_process(words, env):
        done = subprocess.run(
            [*KILN, *words],
            cwd=cwd,
            env={**os.environ, **env},
            capture_output=True,
            text=True,
            **options,
        )
    else:
        done = _run_here(words, cwd, env)
    assert code in (None, done.returncode), done.stdout + done.stderr
    assert "Traceback" not in done.stderr.partition("error:")[0]
    return done


def suggested(said, lead, cwd=ROOT):
    """Pastes into a shell the command that follows these words in what kiln said."""
    command = re.search(rf"{lead}\s*`?([^`\n]*)", said)[1]
    script = f'kiln() {{ {shlex.join(map(str, KILN))} "$@"; }}; {command}'
    done = subprocess.run(["sh", "-c", script], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done


def _needs_process(words, env):
    return (
        # Only the main thread can take signals.
        threading.current_thread() is not threading.main_thread()
        # A daemon that is a child of this process would stay as a zombie after it is stopped.
        or words[:2] == ["host", "up"]
        # Python reads these when it starts.
        or any(name.startswith(("PYTHON", "LC_", "LANG", "TZ", "TMPDIR")) for name in env)
        # Dagger's SDK keeps its connection in a global.
        or any(re.match("(--builder=)?dagger(:|$)", word) for word in words)
    )


def _run_here(words, cwd, env):
    """Call kiln's main() as a new process would, and restore all that a process would not share."""
    with (
        Path(os.devnull).open() as stdin,
        tempfile.TemporaryFile("a+") as stdout,
        tempfile.TemporaryFile("a+") as stderr,
    ):
        with ExitStack() as call:
            call.enter_context(_redirected("stdin", 0, stdin))
            call.enter_context(_redirected("stdout", 1, stdout))
            call.enter_context(_redirected("stderr", 2, stderr))
            call.enter_context(chdir(cwd))
            call.enter_context(mock.patch.dict(os.environ, {n: str(v) for n, v in env.items()}))
            call.enter_context(_fresh_state())
            for owner, name, value in [
                (sys, "argv", ["kiln", *words]),
                # With no handler, logging writes a warning to stderr.
                (logging.root, "handlers", []),
                (typer.main, "get_command", _parser_of),
                (gc, "freeze", lambda: None),
                (os, "_exit", lambda code: None),
                (os, "execv", lambda _, command: sys.exit(subprocess.call(command))),
            ]:
                call.enter_context(mock.patch.object(owner, name, value))
            code = contextvars.Context().run(_exit_code)
        stdout.seek(0)
        stderr.seek(0)
        done = subprocess.CompletedProcess(words, code, stdout.read(), stderr.read())
    if "Interrupted." in done.stderr and code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    return done


def _exit_code():
    try:
        cli.main()
    except SystemExit as end:
        if not isinstance(end.code, str):
            return end.code or 0
        print(end.code, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    else:
        return 0
    return 1


@contextmanager
def _redirected(name, descriptor, file):
    """Points a standard stream at a file, for kiln and for the programs that it starts."""
    saved = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    mode, errors = "w" if descriptor else "r", "backslashreplace" if descriptor == 2 else None
    try:
        with (
            open(descriptor, mode, buffering=1, errors=errors, closefd=False) as stream,
            mock.patch.object(sys, name, stream),
        ):
            yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


@contextmanager
def _fresh_state():
    """Empties kiln's caches around a call, and afterwards closes the files that it left open."""
    _clear_caches()
    # With the older objects frozen, the collection looks only at those that the call made.
    gc.freeze()
    try:
        yield
    finally:
        _clear_caches()
        gc.collect()
        gc.unfreeze()


def _clear_caches():
    for name, module in list(sys.modules.items()):
        if name.startswith("kiln."):
            for key, value in list(vars(module).items()):
                if isinstance(value, _CACHED) and not _OF_OWN_FILES.search(key):
                    value.cache_clear()


def kiln_json(*arguments, **options):
    return json.loads(kiln(*arguments, "--json", **options).stdout)


def buildx_bake(project, *arguments, env=None, code=0):
    buildx = engines.find_buildx()
    files = ["-f", ROOT / "bake/docker-bake.hcl", "-f", "graph.json"]
    done = subprocess.run(
        [*buildx.command, "bake", "--allow=network.host", *files, *arguments],
        cwd=project,
        env={**os.environ, **buildx.env, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder


def python_project(name, code="", folder=None):
    """The files of a pure Python project."""
    folder = folder or name
    return {
        f"{folder}/pyproject.toml": f"""
            [build-system]
            requires = ["hatchling"]
            build-backend = "hatchling.build"
            [project]
            name = "{name}"
            version = "1.0"
            """,
        f"{folder}/{name}/__init__.py": code,
    }


def make_wheel(path, files, requires=(), python=None):
    """Write a valid wheel, with these files beside its metadata."""
    name, version, *tag = path.stem.split("-")
    info = f"{name}-{version}.dist-info"
    files = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + (f"Requires-Python: {python}\n" if python else "")
        + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {'-'.join(tag)}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for file, content in files.items():
            # A bare name would be stamped with the clock, and equal wheels would differ.
            archive.writestr(zipfile.ZipInfo(file), content)
    return path


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def commit(folder, files):
    write(folder, files)
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "change")
    return git(folder, "rev-parse", "HEAD")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def processes_with(text):
    """The ids of the processes whose command line or environment holds the text."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if any(text.encode() in (folder / n).read_bytes() for n in ("cmdline", "environ")):
                found.append(int(folder.name))
    return found

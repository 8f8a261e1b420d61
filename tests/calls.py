"""Runs `dagger call` with this machine's mirrors."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from s3_server import login
from support import ROOT, wait_until

from kiln.host import engines, setup

FLAGS = {
    "KILN_CABUNDLE": "--ca-bundle",
    "KILN_MIRRORS": "--mirrors",
    "KILN_IMAGEOVERRIDES": "--image-overrides",
    "KILN_REGISTRY": "--registry",
}


def dagger(*arguments, ok=True, cwd=ROOT, **options):
    command = [engines.dagger_cli(), "--progress=plain", *map(str, arguments)]
    env = os.environ | {"NO_COLOR": "1"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, **options)
    assert (done.returncode == 0) == ok, done.stderr[-6000:]
    return done


def call(*arguments, ok=True, cwd=ROOT):
    done = _call(arguments, ok, cwd)
    return done.stdout if ok else done.stderr


def traced(*arguments):
    """What a call that succeeds shows of its work."""
    return _call(arguments, True, ROOT).stderr


def suggestion(text, lead):
    """The command that follows these words in what a call said."""
    return re.search(rf"{lead}\s*`?(dagger [^`\n]*)", text)[1]


def typed(command, cwd):
    """Runs a command in a shell, as a user who has pasted it."""
    done = subprocess.run(["bash", "-c", command], cwd=cwd, env=_shell(), capture_output=True)
    assert done.returncode == 0, f"{command}\n{done.stderr[-6000:].decode(errors='replace')}"
    return done.stdout.decode()


@contextmanager
def serving(command, cwd, url):
    """Runs a shell command for the block, which starts once `url` answers."""

    def answers():
        assert child.poll() is None
        try:
            return httpx.get(url, trust_env=False).is_success
        except httpx.TransportError:
            return False

    shell = ["bash", "-c", command]
    with subprocess.Popen(shell, cwd=cwd, env=_shell(), start_new_session=True) as child:
        try:
            wait_until(answers, 1500)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def install(project):
    """Installs kiln in a git checkout as the manual says, with this machine's mirrors."""
    # Dagger takes a local module only from inside the project's repository.
    (copy := project / "tools/kiln").mkdir(parents=True)
    for name in ("dagger.json", "pyproject.toml", "bake", "ci", "docker"):
        subprocess.run(["cp", "-R", ROOT / name, copy], check=True)
    (project / ".env").write_text(settings_file())
    if " v0." in dagger("version").stdout:
        dagger("init", cwd=project)
        dagger("toolchain", "install", "./tools/kiln", cwd=project)
    else:
        dagger("install", "./tools/kiln", cwd=project)


def settings_file():
    return "".join(f"{name}={value}\n" for name, value in setup.dagger_defaults().items())


def settings():
    return [f"{FLAGS[name]}={value}" for name, value in setup.dagger_defaults().items()]


def s3_access(server, folder):
    """The arguments that let a call write to the tests' S3 server. The login goes in `folder`."""
    (file := folder / "aws").write_text("".join(f"{k}={v}\n" for k, v in login("writer").items()))
    return [f"--aws=file://{file}", f"--storage={server.endpoint.replace('http', 'tcp')}"]


def _shell():
    path = f"{Path(engines.dagger_cli()).parent}:{os.environ['PATH']}"
    return os.environ | {"PATH": path, "NO_COLOR": "1", "DAGGER_PROGRESS": "plain"}


def _call(arguments, ok, cwd):
    given = {str(word).partition("=")[0] for word in arguments}
    defaults = [word for word in settings() if word.partition("=")[0] not in given]
    module = [] if cwd == ROOT else ["-m", ROOT]
    return dagger(*module, "call", *defaults, *arguments, ok=ok, cwd=cwd)

"""Runs `dagger call` with this machine's mirrors."""

import os
import subprocess

from support import ROOT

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


def settings_file():
    return "".join(f"{name}={value}\n" for name, value in setup.dagger_defaults().items())


def settings():
    return [f"{FLAGS[name]}={value}" for name, value in setup.dagger_defaults().items()]


def _call(arguments, ok, cwd):
    given = {str(word).partition("=")[0] for word in arguments}
    defaults = [word for word in settings() if word.partition("=")[0] not in given]
    module = [] if cwd == ROOT else ["-m", ROOT]
    return dagger(*module, "call", *defaults, *arguments, ok=ok, cwd=cwd)

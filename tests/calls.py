"""Runs `dagger call` with this machine's mirrors."""

import subprocess

from support import ROOT

from kiln.host import engines, setup

FLAGS = {
    "KILN_CABUNDLE": "--ca-bundle",
    "KILN_MIRRORS": "--mirrors",
    "KILN_STANDINS": "--stand-ins",
    "KILN_REGISTRY": "--registry",
}


def call(*arguments, ok=True, cwd=ROOT):
    settings = [f"{FLAGS[name]}={value}" for name, value in setup.dagger_defaults().items()]
    command = [engines.dagger_cli(), "--progress=plain", *([] if cwd == ROOT else ["-m", ROOT])]
    command += ["call", *settings, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert (done.returncode == 0) == ok, done.stderr[-6000:]
    return done.stdout if ok else done.stderr

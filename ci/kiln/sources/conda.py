"""Pins a conda-forge environment. The solver is large, so it is installed only when needed."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kiln import process, resources
from kiln.errors import InputError, ServiceError
from kiln.settings import CONDA_CHANNEL, Settings
from kiln.sources import waiting
from kiln.sources.index import Index, find_uv

_UNSOLVABLE = 2


def resolve(settings: Settings, subdir: str, specs: Sequence[str]) -> dict[str, str]:
    """The hash of each file, by its path in the channel."""
    with Index(settings).variables() as env, tempfile.TemporaryDirectory() as work:
        install = [find_uv(), "pip", "install", "--no-config", "--quiet", "--require-hashes"]
        install += ["--python", sys.executable, "--target", work, "--only-binary", ":all:"]
        install += ["--requirement", str(resources.DOCKER / "conda.txt")]
        solve = [sys.executable, "-B", "-P", str(resources.DOCKER / "conda_forge.py"), "solve"]
        env |= {"PYTHONPATH": work, CONDA_CHANNEL: settings.env.get(CONDA_CHANNEL, "")}
        with waiting.waiting_for("conda-forge"):
            for command in (install, [*solve, subdir, *specs]):
                done = process.run(command, env=env, cwd=Path(work), timeout=waiting.TOTAL_SECONDS)
                if not done.ok:
                    break
    if done.ok:
        return dict(json.loads(done.output))
    cause = f"{', '.join(specs)} cannot be resolved: {done.complaint}"
    if done.code == _UNSOLVABLE and command is not install:
        raise InputError(cause, "Correct these packages in conda_environments.")
    raise ServiceError(cause, f"Check ${CONDA_CHANNEL}, your proxy and your CA bundle.")

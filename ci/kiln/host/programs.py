"""Finds the programs that `kiln host up` has unpacked."""

import os
from pathlib import Path

from kiln.host.folders import host_dir

PROGRAM_DIRS = ("usr/bin", "usr/sbin", "usr/libexec/docker/cli-plugins")


def program_dirs() -> list[Path]:
    return [host_dir() / "programs" / folder for folder in PROGRAM_DIRS]


def search_path() -> str:
    return os.pathsep.join([*map(str, program_dirs()), os.environ.get("PATH", os.defpath)])


def unpacked(program: str) -> Path | None:
    return next((d / program for d in program_dirs() if (d / program).is_file()), None)

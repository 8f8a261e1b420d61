"""Installs a large wheel once, into a folder that is then laid over every step that needs it.

Run, it installs the wheel in /in/wheels below /layer.
"""

import csv
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import determinism
from packaging.utils import canonicalize_name, canonicalize_version

_SITE = Path(sysconfig.get_path("purelib"))
_LAYER = Path("/layer")


def install(epoch: int) -> None:
    (wheel,) = Path("/in/wheels").iterdir()
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    pip += ["--ignore-installed", "--no-warn-script-location", "--root-user-action=ignore"]
    subprocess.run([*pip, f"--root={_LAYER}", wheel], check=True)
    site = _LAYER / _SITE.relative_to("/")
    # As under pip, a template or a file for another Python stays without bytecode.
    compileall = [sys.executable, "-Wignore", "-m", "compileall", "-qq", "-j0"]
    subprocess.run([*compileall, "-s", _LAYER, "-p", "/", site])
    determinism.date(site.iterdir(), epoch)


def remove_replaced(wheels: Iterable[Path]) -> None:
    """Remove what is left of other versions of these wheels, which the toolchain had."""
    for wheel in wheels:
        name, version = _release(wheel.name)
        folders = {_release(each.stem): each for each in _SITE.glob("*.dist-info")}
        for (other, its_version), folder in folders.items():
            if other == name and its_version != version and (name, version) in folders:
                for file in _files(folder) - _files(folders[name, version]):
                    (_SITE / file).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)


def _release(name: str) -> tuple[str, str]:
    project, version, *_ = [*name.split("-"), ""]
    return canonicalize_name(project), canonicalize_version(version)


def _files(dist_info: Path) -> set[str]:
    rows = csv.reader((dist_info / "RECORD").read_text().splitlines())
    return {os.path.normpath(row[0]) for row in rows if row}


if __name__ == "__main__":
    install(int(Path(__file__).with_name("epoch").read_text()))

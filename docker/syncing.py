"""Brings a shell's build folder up to date, and leaves alone each file that has not changed."""

import filecmp
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sources
from console import Console

CHECKOUT = Path("/checkout")
_AT_START, _JOB = Path("/in/source/main-source"), Path(__file__).parent


def lay_out(console: Console, spec: dict[str, Any], build: Path) -> Path:
    """As sources.lay_out does, but over what an earlier shell has built."""
    with tempfile.TemporaryDirectory() as temporary:
        fresh = Path(temporary)
        folder = sources.lay_out(console, spec, fresh)
        for name in (each["name"] for each in spec["inputs"]):
            os.environ[name] = str(build / Path(os.environ[name]).relative_to(fresh))
        names = _files(fresh)
        _update(fresh, build, names | _listed(build))
        _list(build, names)
    (folder := build / folder.relative_to(fresh)).mkdir(parents=True, exist_ok=True)
    return folder


def take_edits(spec: dict[str, Any], build: Path, since: float) -> None:
    """Those to the step's files, and new files beside them. A patched file stays as it is."""
    names = _files(_AT_START)
    for folder in {(CHECKOUT / name).parent for name in names}:
        new = (p for p in folder.glob("*") if p.is_file() and p.stat().st_ctime >= since)
        names |= {str(path.relative_to(CHECKOUT)) for path in new}
    for index in range(len(spec["patches"])):
        patch = (_JOB / f"{index}.patch").read_text(errors="replace")
        names -= {*re.findall(r"(?m)^--- [^/\s]+/([^\t\r\n]+)", patch)}
    _update(CHECKOUT, build / "src", names)
    _list(build, _listed(build) | {f"src/{name}" for name in names})


def _files(folder: Path) -> set[str]:
    return {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_symlink() or p.is_file()}


def _listed(build: Path) -> set[str]:
    """The sources that kiln has put there. Everything else is the build's own."""
    listing = build / "sources.json"
    return set(json.loads(listing.read_text())) if listing.exists() else set()


def _list(build: Path, names: set[str]) -> None:
    (build / "sources.json").write_text(json.dumps(sorted(names)))


def _update(source: Path, target: Path, names: Iterable[str]) -> None:
    """A file that changes gets the present time, so that make and ninja compile it."""
    for new, old in ((source / name, target / name) for name in sorted(names)):
        if _is_same(new, old):
            continue
        if old.is_symlink() or old.is_file():
            old.unlink()
        if new.is_symlink() or new.is_file():
            old.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(new, old, follow_symlinks=False)


def _is_same(new: Path, old: Path) -> bool:
    if new.is_symlink() or old.is_symlink():
        return new.is_symlink() and old.is_symlink() and new.readlink() == old.readlink()
    return new.is_file() and old.is_file() and filecmp.cmp(new, old, shallow=False)

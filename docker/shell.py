"""`kiln shell`, inside its container: sets a step up as step.py does, and runs a command there.

A build folder that is kept between shells is brought up to date. Files that have not changed keep
their times, so that make and ninja do not compile them again.
"""

import fcntl
import filecmp
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import compilers
import project
import sccache_server
import sources
import step
from console import CACHE, Console, StepError

_HELP = "The sources are in {}. `kiln-build` runs the step's build, which writes to $KILN_OUT."
_CHECKOUT = Path("/checkout")
_AT_START, _JOB = Path("/in/source/main-source"), Path(__file__).parent


def main(command: list[str]) -> int:
    spec, grant, console = step.begin()
    try:
        if command == ["--build"]:
            _build(spec, console)
            return 0
        os.environ["KILN_STARTED"] = str(time.time())
        source, sccache = step.BUILD / "src", CACHE / "sccache"
        if volume := os.environ.get("KILN_KEPT"):
            sccache = _take_over(sccache)
            console.say(f"{step.BUILD} is kept. To start afresh: docker volume rm {volume}")
        try:
            source = step.set_up(spec, console, _lay_out if volume else sources.lay_out)
        except StepError as error:
            # The shell still opens, so that the user can look into the error.
            console.say(f"kiln: {error}")
        source = source if source.is_dir() else Path("/")
        os.environ["KILN_SOURCE"] = str(source)
        step.export_job_count(step.job_count(grant, spec["memory_per_job"]))
        compilers.add_script("kiln-build", f"#!/bin/sh\nexec python -B {__file__} --build\n")
        os.environ["PATH"] += f":{compilers.WRAPPERS}"
        if not command:
            console.say(_HELP.format(source))
        with sccache_server.running(console, sccache, grant.get("sccache", {})):
            child = subprocess.Popen(command or ["bash"], cwd=source)
            while child.returncode is None:
                with suppress(KeyboardInterrupt):
                    child.wait()
            return child.returncode if child.returncode >= 0 else 128 - child.returncode
    except (StepError, OSError) as error:
        console.say(f"kiln: {error}")
        return 1


def _build(spec: dict[str, Any], console: Console) -> None:
    """`kiln-build`. With a checkout it also installs the wheel, for a test to import."""
    is_mounted = _CHECKOUT.is_dir()
    if is_mounted:
        _take_edits(spec, step.BUILD, float(os.environ["KILN_STARTED"]))
        for earlier in step.MADE.glob("*.whl"):
            earlier.unlink()
    step.attempt(spec, console, Path(os.environ["KILN_SOURCE"]))
    if is_mounted:
        project.install_needs(console, list(step.MADE.glob("*.whl")))


def _take_over(sccache: Path) -> Path:
    """Lock the kept build folder until this process ends. Returns the sccache folder in it."""
    try:
        fcntl.flock(os.open(step.BUILD, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StepError("another shell has this build folder: end it, or omit --keep") from None
    shutil.rmtree(step.MADE, ignore_errors=True)
    kept = step.BUILD / "sccache"
    if sccache.is_dir() and not kept.exists():
        shutil.copytree(sccache, kept)
    return kept


def _lay_out(console: Console, spec: dict[str, Any], build: Path) -> Path:
    """As sources.lay_out does, but over what an earlier shell has built."""
    with tempfile.TemporaryDirectory() as temporary:
        fresh = Path(temporary)
        folder = sources.lay_out(console, spec, fresh)
        for name in (each["name"] for each in spec["inputs"]):
            os.environ[name] = str(build / Path(os.environ[name]).relative_to(fresh))
        names = _files(fresh)
        _update(fresh, build, names | _read_listing(build))
        _write_listing(build, names)
    (folder := build / folder.relative_to(fresh)).mkdir(parents=True, exist_ok=True)
    return folder


def _take_edits(spec: dict[str, Any], build: Path, since: float) -> None:
    """Copy the checkout's edits and new files into the build folder. Patched files are skipped."""
    names = _files(_AT_START)
    for folder in {(_CHECKOUT / name).parent for name in names}:
        new = (p for p in folder.glob("*") if p.is_file() and p.stat().st_ctime >= since)
        names |= {str(path.relative_to(_CHECKOUT)) for path in new}
    for index in range(len(spec["patches"])):
        patch = (_JOB / f"{index}.patch").read_text(errors="replace")
        names -= {*re.findall(r"(?m)^--- [^/\s]+/([^\t\r\n]+)", patch)}
    _update(_CHECKOUT, build / "src", names)
    _write_listing(build, _read_listing(build) | {f"src/{name}" for name in names})


def _files(folder: Path) -> set[str]:
    return {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_symlink() or p.is_file()}


def _read_listing(build: Path) -> set[str]:
    """The sources that kiln has put there. Everything else is the build's own."""
    listing = build / "sources.json"
    return set(json.loads(listing.read_text())) if listing.exists() else set()


def _write_listing(build: Path, names: set[str]) -> None:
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


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

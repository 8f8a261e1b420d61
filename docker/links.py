"""Turns a folder with links into plain files, as a wheel can hold nothing else.

A library with several names is kept once. Each other name becomes a tiny library that loads it.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from console import Console


def copy_without(console: Console, folder: Path, out: Path) -> None:
    names: dict[Path, list[Path]] = {}
    for path in _files(console, folder, ()):
        names.setdefault(path.resolve(), []).append(out / path.relative_to(folder))
    for file, targets in names.items():
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
        if len(targets) > 1 and (soname := _soname(file)) is not None:
            # The file's own place comes first, as its search path starts from there.
            own = out / os.path.relpath(file, folder.resolve())
            _keep_once(console, file, soname, sorted(targets, key=lambda each: each != own))
        else:
            for target in targets:
                shutil.copy2(file, target)


def _files(console: Console, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and not any(
            each.is_relative_to(path.resolve()) for each in (*above, folder.resolve())
        ):
            yield from _files(console, path, (*above, folder.resolve()))
        else:
            console.warn(f"{path.name} is left out: it leads to no file, or in a circle")


def _soname(file: Path) -> str | None:
    """It is empty for a library that has none, and None for any other file."""
    with file.open("rb") as stream:
        if stream.read(4) != b"\x7fELF":
            return None
    command = ["readelf", "--wide", "--program-headers", "--dynamic", str(file)]
    shown = subprocess.run(command, capture_output=True, env=os.environ | {"LC_ALL": "C"}).stdout
    if b"DYN (Shared object" not in shown or b" INTERP " in shown:
        return None
    found = re.search(rb"\(SONAME\).*\[([^/\n]+)\]", shown)
    return os.fsdecode(found[1]) if found else ""


def _keep_once(console: Console, file: Path, soname: str, targets: list[Path]) -> None:
    """Other libraries ask for it by its SONAME, so that name gets the content."""
    kept = targets[0].with_name(soname or targets[0].name)
    shutil.copy2(file, kept)
    for target in (each for each in targets if each != kept):
        if target.name == kept.name:
            # The loader would take the file that has this name for the one that it asks for.
            shutil.copy2(file, target)
            continue
        search = f"$ORIGIN/{os.path.relpath(kept.parent, target.parent)}".removesuffix("/.")
        link = ["ld", "-shared", "-z", "noexecstack", "--no-as-needed", "--enable-new-dtags"]
        link += ["-rpath", search, "-L", str(kept.parent), f"-l:{kept.name}", "-o", str(target)]
        console.run(link)

"""Adds the output of the kernels' step to the engine's wheel."""

import csv
from collections.abc import Collection
from pathlib import Path
from zipfile import ZipFile

from kiln.files import sha256_json
from kiln.wheels import metadata
from kiln.wheels.rewrite import rewrite


def add(wheel: Path, kernels: Path, machine: str, folder: Path) -> tuple[Path, list[str]]:
    """Write a wheel for this machine only to `folder`. Returns it, and the names of the files."""
    paths = sorted(path for path in kernels.rglob("*") if path.is_file())
    files = {str(path.relative_to(kernels)): path for path in paths}
    stem, _, platform = wheel.stem.rpartition("-")
    replaced = {}
    if platform == "any":
        platform, name = f"linux_{machine}", f"{metadata.read(wheel).folder}/WHEEL"
        with ZipFile(wheel) as archive:
            text = archive.read(name).decode()
        tags = [line[4:].strip() for line in text.splitlines() if line.startswith("Tag:")]
        tags = [f"{tag.rpartition('-')[0]}-{platform}" for tag in tags]
        replaced[name] = metadata.with_fields(text, {"Tag": tags, "Root-Is-Purelib": ["false"]})
    rewrite(wheel, replaced, target := folder / f"{stem}-{platform}.whl", added=files)
    return target, list(files)


def in_package(wheel: Path, names: Collection[str]) -> list[str]:
    """Those of the names that the wheel has, and that are installed under the same name."""
    with ZipFile(wheel) as archive:
        found = {*names} & {*archive.namelist()}
    return sorted(n for n in found if not n.partition("/")[0].endswith((".data", ".dist-info")))


def fingerprint(wheel: Path, names: Collection[str]) -> str:
    """A hash of these files of a wheel that kiln packed. It reads none of them."""
    with ZipFile(wheel) as archive:
        listed = csv.reader(archive.read(archive.namelist()[-1]).decode().splitlines())
        rows = {name: facts for name, *facts in listed}
        members = [archive.getinfo(name) for name in sorted(names)]
    return sha256_json(
        [[m.filename, m.external_attr, m.CRC, rows.get(m.filename)] for m in members]
    )

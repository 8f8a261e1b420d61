"""Solves and installs conda-forge environments, with the py-rattler of conda.txt.

conda_forge.py solve SUBDIR SPEC...   prints each file's hash, as JSON
conda_forge.py install FILE           installs the environments of that JSON file
"""

import asyncio
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path

import rattler
from rattler.exceptions import SolverError
from rattler.package_streaming import download_to_path

ROOT, PROGRAMS = Path("/opt/conda"), Path("/usr/local/bin")
# The oldest system that a toolchain's image may be.
_SYSTEM = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}
UNSOLVABLE = 2


def channel() -> rattler.Channel:
    return rattler.Channel(os.environ.get("KILN_CONDA_CHANNEL") or "conda-forge")


async def solve(subdir: str, *specs: str) -> None:
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in _SYSTEM.items()
    ]
    try:
        records = await rattler.solve(
            [channel()], specs, platforms=[subdir, "noarch"], virtual_packages=system
        )
    except SolverError as error:
        print(error, file=sys.stderr)
        sys.exit(UNSOLVABLE)
    print(json.dumps({f"{each.subdir}/{each.file_name}": each.sha256.hex() for each in records}))


async def download(name: str, sha256: str, folder: Path) -> rattler.RepoDataRecord:
    file = folder / Path(name).name
    await download_to_path(rattler.Client.default_client(), f"{channel().base_url}{name}", file)
    if (actual := hashlib.sha256(file.read_bytes()).hexdigest()) != sha256:
        sys.exit(f"error: {name} has the hash {actual}, but the lock says {sha256}")
    return await rattler.RepoDataRecord.from_package_archive(file)


async def install(job: str) -> None:
    for name, environment in json.loads(Path(job).read_text()).items():
        with tempfile.TemporaryDirectory() as work:
            files = environment["files"].items()
            records = await asyncio.gather(*(download(n, h, Path(work)) for n, h in files))
            await rattler.install(records, ROOT / name, Path(work, "cache"), show_progress=False)
        link_programs(ROOT / name, environment["named"])


def link_programs(prefix: Path, packages: list[str]) -> None:
    """Only those of the named packages, so that no dependency hides a program of the image."""
    for record in sorted(prefix.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        for file in map(Path, package["files"] if package["name"] in packages else ()):
            if file.parent == Path("bin"):
                (PROGRAMS / file.name).unlink(missing_ok=True)
                (PROGRAMS / file.name).symlink_to(prefix / file)


if __name__ == "__main__":
    asyncio.run(solve(*sys.argv[2:]) if sys.argv[1] == "solve" else install(sys.argv[2]))

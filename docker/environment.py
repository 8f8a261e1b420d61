"""The environment of a step's build: its variables, its Python packages, and their file times.

Run as a script, it installs the wheel in /in/wheels below /layer. A builder does that once for a
large wheel, and lays the folder over every step that depends on the wheel.
"""

import csv
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version

# The one spelling that gcc, clang, hipcc and nvcc all take. Stripping a library afterwards would
# leave a build id that hashes its symbols, and nvcc names those after its process id.
_STRIP = "-Xlinker --strip-all"
_SEED = "-frandom-seed"
_SITE = Path(sysconfig.get_path("purelib"))
_LAYER = Path("/layer")


def make_deterministic(epoch: int, env: dict[str, str], *, strip: bool) -> None:
    """Set the step's variables, and remove what would let two runs give different bytes."""
    os.environ.update(SOURCE_DATE_EPOCH=str(epoch), PYTHONHASHSEED="0")
    # Bytecode that an import leaves behind would end up in some wheels.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    # scikit-build-core would otherwise build in a random folder.
    os.environ.update({"SKBUILD_BUILD_DIR": "/build/skbuild", **env})
    if strip:
        os.environ["LDFLAGS"] = f"{os.environ.get('LDFLAGS', '')} {_STRIP}".lstrip()
    _seed_nvcc()
    shutil.copyfile(Path(__file__).with_name("ordered.py"), _SITE / "_kiln_ordered.py")
    (_SITE / "kiln.pth").write_text("import _kiln_ordered\n")


def site_packages() -> set[Path]:
    return set(_SITE.iterdir())


def set_times(packages: Iterable[Path], epoch: int) -> None:
    """Give the files of these packages one time. Python files keep theirs, which bytecode records.

    GCC merges two equal `#pragma once` headers only if their times match, and torch has such pairs.
    """
    for top in packages:
        for path in top.rglob("*"):
            if path.suffix not in (".py", ".pyc"):
                os.utime(path, (epoch, epoch), follow_symlinks=False)


def remove_replaced(wheels: Iterable[Path]) -> None:
    """Remove the files that remain of the toolchain's own versions of these wheels."""
    for wheel in wheels:
        name, version = _release(wheel.name)
        folders = {_release(each.stem): each for each in _SITE.glob("*.dist-info")}
        for (other, its_version), folder in folders.items():
            if other == name and its_version != version and (name, version) in folders:
                for file in _files(folder) - _files(folders[name, version]):
                    (_SITE / file).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)


def describe() -> dict[str, object]:
    """The container's packages, for the step's report."""
    python = {f"{each.name}=={each.version}" for each in metadata.distributions()}
    python.discard("kiln-tracked-files==0")
    query = ["dpkg-query", "--show", "--showformat=${Package}=${Version} "]
    system = subprocess.check_output(query, text=True).split() if shutil.which(query[0]) else []
    return {
        "python_packages": sorted(python),
        "system_packages": sorted(system),
    }


def _seed_nvcc() -> None:
    """Give nvcc a seed, or it names some anonymous namespaces after its process id.

    That happens in a file that exports nothing. The names also hash the file's path, so one seed
    serves all files.
    """
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME')}/bin")
    flags = os.environ.get("NVCC_PREPEND_FLAGS", "")
    if not nvcc or _SEED in flags + os.environ.get("NVCC_APPEND_FLAGS", ""):
        return
    if _SEED in subprocess.run([nvcc, "--help"], capture_output=True, text=True).stdout:
        os.environ["NVCC_PREPEND_FLAGS"] = f"-{_SEED}=1 {flags}".rstrip()


def _install_need(epoch: int) -> None:
    (wheel,) = Path("/in/wheels").iterdir()
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    pip += ["--ignore-installed", "--no-warn-script-location", "--root-user-action=ignore"]
    subprocess.run([*pip, f"--root={_LAYER}", wheel], check=True)
    site = _LAYER / _SITE.relative_to("/")
    # As under pip, a template or a file for another Python stays without bytecode.
    compileall = [sys.executable, "-Wignore", "-m", "compileall", "-qq", "-j0"]
    subprocess.run([*compileall, "-s", _LAYER, "-p", "/", site])
    set_times(site.iterdir(), epoch)


def _release(name: str) -> tuple[str, str]:
    project, version, *_ = [*name.split("-"), ""]
    return canonicalize_name(project), canonicalize_version(version)


def _files(dist_info: Path) -> set[str]:
    rows = csv.reader((dist_info / "RECORD").read_text().splitlines())
    return {os.path.normpath(row[0]) for row in rows if row}


if __name__ == "__main__":
    _install_need(int(Path(__file__).with_name("epoch").read_text()))

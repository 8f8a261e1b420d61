"""Takes away what would let two runs of a step give different bytes."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

# The one spelling that gcc, clang, hipcc and nvcc all take. Stripping a library afterwards would
# leave a build id that hashes its symbols, and nvcc names those after its process id.
_STRIP = "-Xlinker --strip-all"
_SEED = "-frandom-seed"
_SITE = Path(sysconfig.get_path("purelib"))


def set_up(epoch: int, env: dict[str, str], *, strip: bool) -> None:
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


def _seed_nvcc() -> None:
    """In a file that exports nothing, nvcc names the anonymous namespace after its process id.

    Those names also hash the file's path, so one seed serves all files.
    """
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME')}/bin")
    flags = os.environ.get("NVCC_PREPEND_FLAGS", "")
    if not nvcc or _SEED in flags + os.environ.get("NVCC_APPEND_FLAGS", ""):
        return
    if _SEED in subprocess.run([nvcc, "--help"], capture_output=True, text=True).stdout:
        os.environ["NVCC_PREPEND_FLAGS"] = f"-{_SEED}=1 {flags}".rstrip()


def date(packages: Iterable[Path], epoch: int) -> None:
    """GCC merges two equal `#pragma once` headers only if their times match, and torch has such.

    Python files keep their times, which pip's bytecode records.
    """
    for top in packages:
        for path in top.rglob("*"):
            if path.suffix not in (".py", ".pyc"):
                os.utime(path, (epoch, epoch), follow_symlinks=False)


def packages() -> set[Path]:
    return set(_SITE.iterdir())

"""Finds and loads the kernel libraries, whose interface is csrc/ember.h. Needs no torch."""

import ctypes
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ember.errors import KernelError, LibraryError


class Context(ctypes.Structure):
    """`ember_context`: the element type of a call, and where it runs."""

    _fields_ = (("dtype", ctypes.c_int32), ("device", ctypes.c_int32), ("stream", ctypes.c_void_p))


# After its context, a kernel takes so many pointers, then integers, then floats.
_ARGUMENT_COUNTS = {
    "rms_norm": (4, 3, 1),
    "silu_and_mul": (2, 3, 0),
    "rotary": (4, 7, 0),
    "write_kv": (5, 5, 0),
    "paged_attention": (7, 8, 1),
}


class Library:
    """One back end's kernels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._handle = ctypes.CDLL(str(path))
        self._kernels = {name: self._handle[f"ember_{name}"] for name in _ARGUMENT_COUNTS}
        for name, (pointers, integers, floats) in _ARGUMENT_COUNTS.items():
            self._kernels[name].restype = ctypes.c_char_p
            self._kernels[name].argtypes = (
                Context,
                *[ctypes.c_void_p] * pointers,
                *[ctypes.c_int64] * integers,
                *[ctypes.c_float] * floats,
            )
        self.targets = self.text("targets").split()

    def text(self, name: str) -> str:
        """Return one of the strings in which the library describes itself."""
        function = self._handle[f"ember_{name}"]
        function.restype = ctypes.c_char_p
        return str(function().decode())

    def launch(self, kernel: str, context: Context, *arguments: float | None) -> None:
        """Call a kernel on arguments that the caller has checked."""
        if error := self._kernels[kernel](context, *arguments):
            raise KernelError(f"{kernel} failed in {self.path.name}: {error.decode()}")

    def require(self, gpu: str) -> None:
        """Refuse a GPU architecture, such as sm_90 or gfx942, that this library cannot run on."""
        if not runs_on(self.targets, gpu):
            raise LibraryError(
                f"this GPU is {gpu}, but {self.path.name} was built only for "
                f"{', '.join(self.targets)}\n  Build ember again with this GPU in --gpu-archs."
            )


@functools.cache
def load(backend: str) -> Library:
    """Load the library of `cpu`, `cuda` or `rocm`."""
    folder = Path(os.environ.get("EMBER_LIBRARY_DIR") or Path(__file__).parent / "lib")
    path = folder.absolute() / f"libember_{backend}.so"
    if not path.is_file():
        raise LibraryError(
            f"the {backend} kernel library is missing: {path}\n"
            f"  Install the wheel from `kiln build {backend}`, or set EMBER_LIBRARY_DIR."
        )
    try:
        return Library(path)
    except (OSError, AttributeError) as error:
        raise LibraryError(
            f"the {backend} kernel library does not load: {error}\n"
            f"  Install what it links to (see `ldd {path}`), or install the wheel again."
        ) from error


def shipped() -> dict[str, Library]:
    """Load every library that this build should have. The CPU library knows which those are."""
    return {backend: load(backend) for backend in ("cpu", load("cpu").text("variant"))}


def runs_on(targets: Sequence[str], gpu: str) -> bool:
    """Tell whether code built for any of `targets` runs on a GPU of this architecture."""
    if gpu.startswith("gfx"):
        name, *features = gpu.split(":")
        parsed = (target.split(":") for target in targets)
        return any(base == name and set(needs) <= set(features) for base, *needs in parsed)
    have = int(gpu.removeprefix("sm_"))
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(targets)):
        built = int(number)
        if suffix == "a":  # tied to one chip
            newest = built
        elif kind == "sm" or suffix == "f":  # runs on the later minor versions
            newest = built // 10 * 10 + 9
        else:  # PTX, which the driver compiles for any later GPU
            newest = have
        if built <= have <= newest:
            return True
    return False

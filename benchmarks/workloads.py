"""The three workloads: small components, a large base, and HIP kernels."""

import shutil
import uuid
from dataclasses import dataclass

from benchmarks.workload import HERE, Workload

LEAF, PINS = "hiredis", ("3.1.0", "3.2.1", "3.3.0", "3.0.0")
KERNEL_FILES = 24
GPUS = "gfx906 gfx908 gfx90a gfx942 gfx1030 gfx1100 gfx1101 gfx1150 gfx1151".split()  # noqa: SIM905
HIP_FILES = ("paged_attention.cu", "rms_norm.cu")

_KERNEL = """#include "top_k.h"

extern "C" int revision_{index}() {{ return {revision}; }}
extern "C" double top_{index}(int seed) {{
  return all_widths<{first}>(seed, std::make_integer_sequence<int, 9>());
}}
"""
_MAIN = """import ctypes, pathlib
import brotli, hiredis, msgspec, regex

kernels = ctypes.CDLL(pathlib.Path(__file__).with_name("libkernels.so"))
print(hiredis.__version__, {revision}, kernels.revision_0())
"""


@dataclass
class Small(Workload):
    pin: str = PINS[0]
    kernel_revision: int = 0

    FETCHED = ("brotli", "hiredis", "msgspec", "regex")
    WHEELS = (*FETCHED, "motor")

    def create(self, parent: str) -> None:
        super().create(parent)
        for index in range(KERNEL_FILES):
            self._write_kernel(index)

    def change(self, row: str) -> None:
        super().change(row)
        if row == "pin":
            old, self.pin = self.pin, PINS[PINS.index(self.pin) + 1]
            self.edit_stack(f"{LEAF}=={old}", f"{LEAF}=={self.pin}")
        elif row == "kernel":
            self.kernel_revision += 1
            self._write_kernel(0)

    @property
    def answer(self) -> str:
        return f"{self.pin} {self.python_revision} {self.kernel_revision}"

    def write_main(self) -> None:
        text = _MAIN.format(revision=self.python_revision)
        (self.folder / "engine/motor/__main__.py").write_text(text)

    def _write_kernel(self, index: int) -> None:
        text = _KERNEL.format(index=index, first=1 + 9 * index, revision=self.kernel_revision)
        (self.folder / f"csrc/kernel_{index}.cpp").write_text(text)


@dataclass
class Large(Workload):
    """A base of 2 GB in 12,000 files, or `share` of that."""

    share: float = 1

    PROJECT = "large"
    WHEELS = ("heavy", "motor")
    ONLY_ENGINE = True

    def create(self, parent: str) -> None:
        super().create(parent)
        (self.folder / "heavy/share").write_text(str(self.share))

    @property
    def answer(self) -> str:
        return f"{round(12_000 * self.share)} {self.python_revision}"

    def write_main(self) -> None:
        text = f"import heavy\nprint(heavy.FILES, {self.python_revision})\n"
        (self.folder / "engine/motor/__main__.py").write_text(text)


@dataclass
class Hip(Workload):
    """Two of ember's kernel files, in a wheel."""

    gpus: str = ";".join(GPUS)

    PROJECT = "hip"
    WHEELS = ("motor",)
    HAS_IMAGE = False

    def change(self, row: str) -> None:
        listed = {"hip-eight": GPUS[:8], "hip-one": GPUS[3:4]}.get(row, GPUS)
        self.edit_stack(f'"{self.gpus}"', f'"{";".join(listed)}"')
        self.gpus = ";".join(listed)
        if row in ("hip-eight", "hip-cold"):
            self._write_kernels()

    @property
    def variables(self) -> dict[str, str]:
        return {"GPUS": self.gpus}

    def write_main(self) -> None:
        """Nothing runs it."""

    def _write_kernels(self) -> None:
        """With a line that no cache has seen."""
        ember = HERE.parent / "csrc"
        for header in (ember / "ember.h", *ember.glob("gpu/*.h")):
            shutil.copy(header, self.folder / "csrc")
        for name in HIP_FILES:
            new = f"\nstatic const int revision_{uuid.uuid4().hex} = 0;\n"
            (self.folder / "csrc" / name).write_text((ember / "gpu" / name).read_text() + new)

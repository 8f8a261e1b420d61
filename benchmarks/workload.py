"""The project that every contender builds, and the change that each row makes to it."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).with_name("project")
ROWS = ("cold", "nothing", "pin", "python", "kernel")
COMPONENTS = ("brotli", "hiredis", "msgspec", "regex")
LEAF, OLD_PIN, NEW_PIN = "hiredis", "3.1.0", "3.2.1"
KERNEL_FILES, PYTHON_FILES = 24, 1000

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
class Workload:
    folder: Path
    pin: str = OLD_PIN
    python_revision: int = 0
    kernel_revision: int = 0

    @classmethod
    def create(cls, folder: Path, parent: str) -> "Workload":
        """The project as it is before any change, on top of this image."""
        shutil.copytree(PROJECT, folder)
        workload = cls(folder)
        workload._edit_stack("debian:13-slim", parent)
        (folder / "engine/motor").mkdir()
        (folder / "engine/motor/__init__.py").touch()
        names = random.Random(0)
        for index in range(PYTHON_FILES):
            (folder / f"engine/motor/model_{index}.py").write_text(_module(names))
        for index in range(KERNEL_FILES):
            workload._write_kernel(index)
        workload._write_main()
        return workload

    def change(self, row: str) -> None:
        if row == "pin":
            self.pin = NEW_PIN
            self._edit_stack(f"{LEAF}=={OLD_PIN}", f"{LEAF}=={NEW_PIN}")
        elif row == "python":
            self.python_revision += 1
            self._write_main()
        elif row == "kernel":
            self.kernel_revision += 1
            self._write_kernel(0)

    @property
    def answer(self) -> str:
        """What `python -m motor` prints in an image that has every change so far."""
        return f"{self.pin} {self.python_revision} {self.kernel_revision}"

    def _edit_stack(self, old: str, new: str) -> None:
        stack = self.folder / "kiln.yaml"
        stack.write_text(stack.read_text().replace(old, new))

    def _write_main(self) -> None:
        text = _MAIN.format(revision=self.python_revision)
        (self.folder / "engine/motor/__main__.py").write_text(text)

    def _write_kernel(self, index: int) -> None:
        text = _KERNEL.format(index=index, first=1 + 9 * index, revision=self.kernel_revision)
        (self.folder / f"csrc/kernel_{index}.cpp").write_text(text)


def _module(names: random.Random) -> str:
    """About 8 KB that compress as code does."""
    return "".join(
        f"def layer_{names.getrandbits(32):x}(hidden, weight):\n"
        f"    return hidden * {names.random()} + weight[{names.randrange(4096)}]\n\n\n"
        for _ in range(90)
    )

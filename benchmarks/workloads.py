"""The projects that every contender builds, and the changes that the rows make to them."""

import json
import random
import shutil
import uuid
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml

from benchmarks.rig import Rig, run

HERE = Path(__file__).parent
LEAF, PINS = "hiredis", ("3.1.0", "3.2.1", "3.3.0", "3.0.0")
GPUS = "gfx906 gfx908 gfx90a gfx942 gfx1030 gfx1100 gfx1101 gfx1150 gfx1151".split()  # noqa: SIM905
HIP_FILES = ("paged_attention.cu", "rms_norm.cu")

_PYTHON_FILES = 1000
_GIT = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
_GIT += ["-c", "commit.gpgSign=false", "-c", "core.compression=0", "-c", "gc.auto=0"]
_KERNEL = """#include "top_k.h"

extern "C" int revision_{index}() {{ return {revision}; }}
extern "C" double top_{index}(int seed) {{
  return all_widths<{first}>(seed, std::make_integer_sequence<int, {widths}>());
}}
"""
_MAIN = """import ctypes, pathlib
import brotli, hiredis, msgspec, regex

kernels = ctypes.CDLL(pathlib.Path(__file__).with_name("libkernels.so"))
print(hiredis.__version__, {revision}, kernels.revision_0())
"""


@dataclass
class Workload:
    """A git checkout, in which every change is a commit."""

    folder: Path
    python_revision: int = 0
    kernel_revision: int = 0
    stack: dict[str, Any] = field(default_factory=dict)

    # Its folder in benchmarks/, whose files replace those of project/.
    PROJECT: ClassVar[str] = "project"
    # The projects of the wheels that are asked for.
    WHEELS: ClassVar[tuple[str, ...]] = ("motor",)
    # The steps whose source releases the baselines are handed.
    FETCHED: ClassVar[tuple[str, ...]] = ()
    # Whether a runner is asked for the engine's wheel alone, and whether there is an image.
    ONLY_ENGINE: ClassVar[bool] = False
    HAS_IMAGE: ClassVar[bool] = True
    # Whether even a warm machine has its sccache on S3.
    SHARES_SCCACHE: ClassVar[bool] = False
    TAG: ClassVar[str] = "v1.0"

    def create(self, rig: Rig, name: str) -> None:
        """Write the project as it is before any change."""
        for folder in ("project", self.PROJECT):
            shutil.copytree(HERE / folder, self.folder, dirs_exist_ok=True)
        # Stacks of one name share their caches in a builder.
        self.stack = yaml.safe_load((self.folder / "kiln.yaml").read_bytes()) | {"name": name}
        toolchain = self.stack["variants"]["cpu"]["toolchain"]
        for part in (toolchain, *([toolchain["runtime"]] if "runtime" in toolchain else [])):
            part["image"] = rig.image_with(part.pop("packages"))
        self.write_sources(rig)
        # So that no contender finds another's work in a builder that they share.
        for folder in ("engine", "csrc"):
            (self.folder / folder / "owner.txt").write_text(name)
        (self.folder / ".gitignore").write_text("/inputs\n/out\n/secrets\n")
        run([*_GIT, "init", "--quiet"], self.folder)
        run([*_GIT, "add", "--force", "--all"], self.folder)
        self.commit(rig, lock=True)
        run([*_GIT, "tag", self.TAG], self.folder)

    def write_sources(self, rig: Rig) -> None:
        (self.folder / "engine/motor").mkdir()
        (self.folder / "engine/motor/__init__.py").touch()
        names = random.Random(0)
        for index in range(_PYTHON_FILES):
            (self.folder / f"engine/motor/model_{index}.py").write_text(_module(names))
        self.write_main()

    def change(self, change: str, number: int) -> None:
        """Make a row's change for the round with this number. No cache has seen a revision."""
        if change == "python":
            self.python_revision = random.randrange(1, 1 << 30)
            self.write_main()
        elif change == "kernel":
            self.kernel_revision = random.randrange(1, 1 << 30)
            self.write_kernel()

    def commit(self, rig: Rig, *, lock: bool) -> None:
        (self.folder / "kiln.yaml").write_text(json.dumps(self.stack))
        if lock:
            rig.kiln(["lock"], self.folder)
        run([*_GIT, "commit", "--quiet", "--all", "--allow-empty", "--message=Change"], self.folder)

    def write_main(self) -> None:
        """Write what `python -m motor` runs, if there is an image to run it in."""

    def write_kernel(self) -> None:
        """Write the kernel file that a row changes."""
        raise NotImplementedError

    @property
    def answer(self) -> str:
        """What `python -m motor` prints in an image that has every change so far."""
        raise NotImplementedError

    def is_in(self, wheel: Path) -> bool:
        """Whether a wheel has the latest kernel edit. This is asked where there is no image."""
        with zipfile.ZipFile(wheel) as archive:
            libraries = (archive.read(name) for name in archive.namelist() if ".so" in name)
            mark = f"edit_{self.kernel_revision}".encode()
            return not self.kernel_revision or any(mark in library for library in libraries)

    def variables(self) -> dict[str, str]:
        """What the baselines' Bake file is told, which kiln finds by itself."""
        commits = run(["git", "rev-list", "--count", f"{self.TAG}..HEAD"], self.folder).strip()
        return {"VERSION": f"1.1.dev{commits}", "IMAGES": json.dumps(self._images)}

    @property
    def _images(self) -> dict[str, str]:
        toolchain = self.stack["variants"]["cpu"]["toolchain"]
        system = toolchain.get("runtime", toolchain)
        return {"parent": toolchain["image"], "system-parent": system["image"]}

    @property
    def _edit(self) -> str:
        return f'\nextern "C" int edit_{self.kernel_revision}() {{ return 0; }}\n'


@dataclass
class Small(Workload):
    """Four source releases with C code, 24 kernel files and 1,000 Python files."""

    pin: str = PINS[0]

    FETCHED = ("brotli", "hiredis", "msgspec", "regex")
    WHEELS = (*FETCHED, "motor")
    KERNEL_FILES: ClassVar[int] = 24

    def write_sources(self, rig: Rig) -> None:
        super().write_sources(rig)
        for index in range(self.KERNEL_FILES):
            self.write_kernel(index)

    def change(self, change: str, number: int) -> None:
        super().change(change, number)
        if change == "pin":
            self.pin = PINS[number + 1]
            self.stack["components"][LEAF]["source"]["sdist"] = f"{LEAF}=={self.pin}"

    @property
    def answer(self) -> str:
        return f"{self.pin} {self.python_revision} {self.kernel_revision}"

    def write_main(self) -> None:
        text = _MAIN.format(revision=self.python_revision)
        (self.folder / "engine/motor/__main__.py").write_text(text)

    def write_kernel(self, index: int = 0) -> None:
        first, revision = 1 + 9 * index, self.kernel_revision
        text = _KERNEL.format(index=index, first=first, widths=9, revision=revision)
        (self.folder / f"csrc/kernel_{index}.cpp").write_text(text)


@dataclass
class Many(Workload):
    """Many short kernel files, in a wheel."""

    files: int = 200

    PROJECT = "many"
    HAS_IMAGE = False

    def write_sources(self, rig: Rig) -> None:
        super().write_sources(rig)
        for index in range(self.files):
            self.write_kernel(index)

    def write_kernel(self, index: int = 0) -> None:
        text = _KERNEL.format(index=index, first=1 + index, widths=1, revision=0)
        (self.folder / f"csrc/kernel_{index}.cpp").write_text(text + ("" if index else self._edit))


class Large(Workload):
    """A base of 2 GB in 12,000 files."""

    PROJECT = "large"
    ONLY_ENGINE = True

    @property
    def answer(self) -> str:
        return f"12000 {self.python_revision}"

    def write_main(self) -> None:
        text = f"import heavy\nprint(heavy.FILES, {self.python_revision})\n"
        (self.folder / "engine/motor/__main__.py").write_text(text)


class Hip(Workload):
    """Two of ember's kernel files, in a wheel."""

    PROJECT = "hip"
    HAS_IMAGE = False
    SHARES_SCCACHE = True

    def write_sources(self, rig: Rig) -> None:
        super().write_sources(rig)
        ember = HERE.parent / "csrc"
        sources = [ember / "gpu" / name for name in HIP_FILES]
        for file in (ember / "ember.h", *ember.glob("gpu/*.h"), *sources):
            shutil.copy(file, self.folder / "csrc")

    def change(self, change: str, number: int) -> None:
        # Each round asks for another target, so one build of all nine serves them all.
        one = [GPUS[(3, 2, 5)[number]]]
        listed = {"eight": GPUS[:8], "one": one, "ready": GPUS[:1]}.get(change, GPUS)
        self.stack["variants"]["cpu"]["gpu_archs"] = ";".join(listed)
        for name in HIP_FILES if change in ("eight", "nine") else ():
            with (self.folder / "csrc" / name).open("a") as file:
                file.write(f"\nstatic const int revision_{uuid.uuid4().hex} = 0;\n")

    def variables(self) -> dict[str, str]:
        return super().variables() | {"GPUS": self.stack["variants"]["cpu"]["gpu_archs"]}


class Llama(Workload):
    """llama-cpp-python for the CPU, from its source release."""

    PROJECT = "llama"
    WHEELS = ("llama_cpp_python",)
    HAS_IMAGE = False
    RELEASE, TAG = "llama-cpp-python==0.3.38", "v0.3.38"
    KERNEL = "engine/vendor/llama.cpp/ggml/src/ggml-cpu/vec.cpp"

    def write_sources(self, rig: Rig) -> None:
        shutil.rmtree(self.folder / "engine")
        shutil.copytree(rig.unpacked(self.RELEASE), self.folder / "engine", symlinks=True)

    def write_kernel(self) -> None:
        with (self.folder / self.KERNEL).open("a") as file:
            file.write(self._edit)

    def variables(self) -> dict[str, str]:
        return super().variables() | {"CMAKE_ARGS": self.stack["engine"]["env"]["CMAKE_ARGS"]}


def _module(names: random.Random) -> str:
    """About 8 KB that compress as code does."""
    return "".join(
        f"def layer_{names.getrandbits(32):x}(hidden, weight):\n"
        f"    return hidden * {names.random()} + weight[{names.randrange(4096)}]\n\n\n"
        for _ in range(90)
    )

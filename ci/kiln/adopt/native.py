"""What a project's build scripts and native sources say about its GPU and Rust code."""

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kiln.sources import cuda_toolkit, declared, switches, tree
from kiln.sources.listing import Listing, bringing_back

_NATIVE = (".cu", ".cuh", ".hip", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp")
_SCRIPT = re.compile(
    r"(.*/)?(setup\.py|CMakeLists\.txt|.*\.cmake|meson\.build|Makefile|build\.rs)"
    r"|setup[^/]*/.*\.py"
)
_COMPILES_KERNELS = re.compile(
    r"nvcc|hipcc|CUDAExtension|CUDAToolkit|\.(cu|hip)\b|(cuda|hip)_runtime|cudart|amdhip"
    r"|(?i:(project|language|languages|find_package|dependency)\s*\([^)]*\b(cuda|hip)\b)"
)
_VENDORED = {"third_party", "3rdparty", "vendor", "external", "extern", "build"}
_BUILT = re.compile(r"_?(sk)?build.*|dist|target|\..*")
_CUDA_LIBRARY = re.compile(rf"""(?:CUDA::|-l|["'])({"|".join(cuda_toolkit.LIBRARIES)})""")
_ROCM_LIBRARY = re.compile(r"(find_package\s*\(\s*|-l)(hip|roc)(blas|fft|rand|solver|sparse)")
_FIXED_ARCH = re.compile(r"arch=compute_\d+,|--offload-arch=\S*(gfx\d|.*\bnative\b)")
# It reads kiln's list, or has code that only one GPU can run.
_CHOOSES_ARCHS = re.compile(r"CUDA_ARCH|CUDAARCHS|ROCM_ARCH|GPU_(ARCHS|TARGETS)|compute_\d+[af]\b")


@dataclass(frozen=True)
class GpuCode:
    has_kernels: bool = False
    cuda_libraries: list[str] = field(default_factory=list)
    needs_rocm_libraries: bool = False
    # By back end, the lines of `env` that the project may need.
    switches: dict[str, list[str]] = field(default_factory=dict)
    # The build scripts that act on SOURCE_DATE_EPOCH, as some do by turning optimisations off.
    read_epoch: list[str] = field(default_factory=list)
    fixes_archs: bool = False
    # The extras of cuda-toolkit that only the build needs.
    cuda_headers: list[str] = field(default_factory=list)

    def switches_for(self, backends: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(x for each in backends for x in self.switches.get(each, ())))


@dataclass(frozen=True)
class Sources:
    folder: Path
    files: Collection[str]
    # The text of each build script.
    scripts: dict[str, str]

    @classmethod
    def of(cls, folder: Path) -> "Sources":
        files, read = tree.scan(folder, folder, (), ()).files, declared.in_folder(folder)
        return cls(folder, files, {n: read(n) or "" for n in sorted(files) if _SCRIPT.fullmatch(n)})

    def hidden(self) -> list[str]:
        """Patterns that bring back the native sources that git ignores, but for a build's own."""
        every = Listing(self.folder, self.folder, ["!*"], ()).untracked.difference(self.files)
        native = (name for name in every if name.endswith(_NATIVE))
        kept = (name for name in native if not any(map(_BUILT.fullmatch, name.split("/")[:-1])))
        return bringing_back(kept, self.files)

    def backends(self) -> list[str]:
        found = set()
        # A build that names no GPU compiler only ships a package's kernels, to compile at run time.
        compiles = any(_COMPILES_KERNELS.search(t) for n, t in self.scripts.items() if is_own(n))
        for name in filter(is_own, self.files):
            if not name.endswith(_NATIVE) or not (self.folder / name).is_file():
                continue
            if compiles or not self._is_in_package(name):
                content = (self.folder / name).read_bytes()
                is_hip = name.endswith(".hip") or b"hip/hip_runtime" in content
                found |= {"rocm"} if is_hip else set()
                if b"cuda_runtime" in content or (name.endswith(".cu") and not is_hip):
                    found.add("cuda")
        return sorted(found) or ["cpu"]

    def gpu_code(self) -> GpuCode:
        text, scripts = "\n".join(self.scripts.values()), self.scripts.items()
        kernels = [name for name in self.files if name.endswith((".cu", ".hip"))]
        from_source = switches.for_source_build(scripts, {})
        libraries, included = set(_CUDA_LIBRARY.findall(text)), set[str]()
        for name in self.files:
            if name.endswith((".cu", ".cuh")) and (self.folder / name).is_file():
                included |= cuda_toolkit.included((self.folder / name).read_text(errors="replace"))
        return GpuCode(
            has_kernels=bool(kernels and _COMPILES_KERNELS.search(text)),
            cuda_libraries=sorted(libraries),
            cuda_headers=sorted(included - libraries),
            needs_rocm_libraries=bool(_ROCM_LIBRARY.search(text)),
            switches={
                "cpu": from_source,
                **{b: from_source + switches.for_gpu(scripts, b, {}) for b in ("cuda", "rocm")},
            },
            read_epoch=[n for n, t in scripts if re.search(r"\bif\b.*SOURCE_DATE_EPOCH", t)],
            fixes_archs=bool(_FIXED_ARCH.search(text) and not _CHOOSES_ARCHS.search(text)),
        )

    def manifests(self) -> list[str]:
        read = declared.in_folder(self.folder)
        text = f"{read('pyproject.toml')}\n{read('setup.py')}"
        named = map(posixpath.normpath, re.findall(r"""["']([\w./-]*Cargo\.toml)["']""", text))
        return sorted({*named} & {*self.files} or {"Cargo.toml"} & {*self.files})

    def _is_in_package(self, name: str) -> bool:
        return any(f"{parent}/__init__.py" in self.files for parent in Path(name).parents)


def is_own(name: str) -> bool:
    return _VENDORED.isdisjoint(name.split("/")[:-1])

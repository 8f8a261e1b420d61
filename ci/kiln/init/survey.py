"""Finds out how a project builds from its files, without running any of its code."""

import posixpath
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from kiln.errors import InputError
from kiln.sources import declared, switches, tree
from kiln.sources.switches import CUDA_LIBRARIES, cuda_extras_included
from kiln.sources.tree import Listing, bringing_back

_TEST_GROUPS = ("test", "tests", "testing")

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
_CUDA_LIBRARY = re.compile(rf"""(?:CUDA::|-l|["'])({"|".join(CUDA_LIBRARIES)})""")
_ROCM_LIBRARY = re.compile(r"(find_package\s*\(\s*|-l)(hip|roc)(blas|fft|rand|solver|sparse)")
_FIXED_ARCH = re.compile(r"arch=compute_\d+,|--offload-arch=\S*(gfx\d|.*\bnative\b)")
# Such a script reads kiln's list of GPUs, or has code that only one GPU can run.
_CHOOSES_ARCHS = re.compile(r"CUDA_ARCH|CUDAARCHS|ROCM_ARCH|GPU_(ARCHS|TARGETS)|compute_\d+[af]\b")

# These tools compile or rewrite Python files.
_PYTHON_COMPILERS = {"cython", "mypy", "mypyc", "nuitka", "pythran"}
_PACKAGE_PARENTS = {".", "src", "python", "lib", "py_src"}
_NO_PACKAGES = {"tests", "test", "benchmarks", "examples", "docs", "tools", "scripts"}
# A build that loads a file by its path may load anything through that file.
_LOADS = re.compile(r"spec_from_file_location|runpy|\bexec\(")

# What a setup.py often imports without declaring it.
_BUILD_TOOLS = {"pybind11", "nanobind", "numpy", "cython", "ninja", "psutil"}
# What a build back end asks for once it runs. A build locks anything else that it asks for.
_ASKS = {"meson-python": ["patchelf"]}
# Each file that may configure pytest, and the text that shows that it does.
_PYTEST = {
    "conftest.py": "",
    "pytest.ini": "",
    ".pytest.ini": "",
    "pytest.toml": "",
    "pyproject.toml": "[tool.pytest",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
}


@dataclass(frozen=True)
class GpuCode:
    """What a project's build scripts and native sources say about its GPU code."""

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
class Survey:
    name: str
    backends: list[str]
    uses_cmake: bool
    # Whether it compiles against torch, and the release that it insists on.
    needs_torch: bool
    torch_version: str | None
    build_tools: list[str]
    dependencies: list[Requirement]
    requirements_file: str | None
    tests: str | None
    # The files beside the tests' folder that tell pytest what to run.
    test_settings: list[str]
    gpu: GpuCode = field(default_factory=GpuCode)
    # The manifests of its Rust code.
    crates: list[str] = field(default_factory=list)
    verbatim: list[str] = field(default_factory=list)
    test_packages: list[Requirement] = field(default_factory=list)
    requires_python: SpecifierSet = field(default_factory=SpecifierSet)
    # Whether its build works out what its wheel requires.
    dynamic_dependencies: bool = False
    # Patterns that bring back the sources that a source release holds and its .gitignore hides.
    hidden_sources: list[str] = field(default_factory=list)

    def runs_on(self, python: str) -> bool:
        """`python` is a series such as 3.12, and a toolchain has one of its late releases."""
        return f"{python}.99" in self.requires_python


def survey(folder: Path) -> Survey:
    read = declared.in_folder(folder)
    setup, text = read("setup.py"), read("pyproject.toml")
    if setup is None and text is None:
        raise InputError(
            f"{folder} has neither a pyproject.toml nor a setup.py",
            "Run this in a Python project, or name one with --source.",
        )
    imports, arguments = declared.read_setup(setup or "")
    try:
        tables = tomllib.loads(text or "")
        project = dict(tables.get("project", {}))
        pythons = project.get("requires-python", arguments.get("python_requires", ""))
        requires_python = SpecifierSet(str(pythons))
    except (ValueError, TypeError) as error:
        described = "pyproject.toml" if text else "setup.py"
        raise InputError(f"{described} cannot be read: {error}", "Fix it.") from None
    to_build = _parsed(declared.packages(declared.entries(read, declared.PYPROJECT, "the project")))
    listed = project.get("dependencies", arguments.get("install_requires"))
    is_dynamic = listed is None and (not project or "dependencies" in project.get("dynamic", ()))
    is_computed = is_dynamic
    # A source release records what its build back end worked out.
    if is_dynamic and (recorded := declared.setup_dependencies(read, ".", recorded=True)):
        listed, is_dynamic = recorded, False
    to_run = _parsed(listed if isinstance(listed, list | tuple) else ())
    exact = (
        s.version
        for r in (*to_build, *to_run)
        if r.name == "torch"
        for s in r.specifier
        if s.operator == "=="
    )
    cmake, building = read("CMakeLists.txt"), {each.name for each in to_build}
    sources, early = _ProjectFiles.of(folder), arguments.get("setup_requires")
    tools = imports & _BUILD_TOOLS | {tool for each in building for tool in _ASKS.get(each, ())}
    tools |= {str(each) for each in _parsed(early if isinstance(early, list | tuple) else ())}
    uses_rust = bool({"maturin", "setuptools-rust", "setuptools_rust"} & (building | imports))
    own_name = str(project.get("name") or arguments.get("name") or folder.name)
    optional = project.get("optional-dependencies", arguments.get("extras_require"))
    return Survey(
        name=own_name,
        backends=sources.backends(),
        uses_cmake=cmake is not None,
        needs_torch="torch" in imports | building
        or bool(re.search(r"find_package\(\s*Torch", cmake or "")),
        torch_version=next((version for version in exact if "*" not in version), None),
        build_tools=sorted(tools - building - {"torch"}),
        dependencies=to_run,
        requirements_file="requirements.txt" if is_dynamic and read("requirements.txt") else None,
        tests=next((name for name in ("tests", "test") if (folder / name).is_dir()), None),
        test_settings=[
            n for n, mark in _PYTEST.items() if read(n) is not None and mark in (read(n) or "")
        ],
        gpu=sources.gpu_code(),
        crates=sources.manifests() if uses_rust else [],
        verbatim=_verbatim_patterns(sources, imports | building),
        test_packages=_test_packages(own_name, optional, tables.get("dependency-groups")),
        requires_python=requires_python,
        dynamic_dependencies=is_computed
        and (bool(project or listed) or "install_requires" in (setup or "")),
        hidden_sources=sources.hidden() if read("PKG-INFO") else [],
    )


@dataclass(frozen=True)
class _ProjectFiles:
    folder: Path
    files: Collection[str]
    # The text of each build script.
    scripts: dict[str, str]

    @classmethod
    def of(cls, folder: Path) -> "_ProjectFiles":
        files, read = tree.scan(folder, folder, (), ()).files, declared.in_folder(folder)
        return cls(folder, files, {n: read(n) or "" for n in sorted(files) if _SCRIPT.fullmatch(n)})

    def hidden(self) -> list[str]:
        """Returns patterns that bring back ignored native sources, except a build's output."""
        every = Listing(self.folder, self.folder, ["!*"], ()).untracked.difference(self.files)
        native = (name for name in every if name.endswith(_NATIVE))
        kept = (name for name in native if not any(map(_BUILT.fullmatch, name.split("/")[:-1])))
        return bringing_back(kept, self.files)

    def backends(self) -> list[str]:
        found = set()
        # A build that names no GPU compiler only ships a package's kernels, to compile at run time.
        compiles = any(_COMPILES_KERNELS.search(t) for n, t in self.scripts.items() if _is_own(n))
        for name in filter(_is_own, self.files):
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
                included |= cuda_extras_included((self.folder / name).read_text(errors="replace"))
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


def _test_packages(project: str, extras: object, groups: object) -> list[Requirement]:
    """Returns the test packages of a project's extras and dependency groups.

    Tests are optional, so a bad entry is left out.
    """
    lists = {
        (kind, canonicalize_name(str(name))): entries
        for kind, table in (("extra", extras), ("group", groups))
        if isinstance(table, Mapping)
        for name, entries in table.items()
        if isinstance(entries, list | tuple)
    }

    def take(kind: str, name: str) -> Iterator[Requirement]:
        """Reads each list once, which also ends a cycle."""
        entry: Any
        for entry in lists.pop((kind, canonicalize_name(name)), ()):
            if isinstance(entry, Mapping):
                yield from take("group", str(entry.get("include-group")))
                continue
            with suppress(InvalidRequirement):
                found = Requirement(str(entry))
                found.name = canonicalize_name(found.name)
                if found.name != canonicalize_name(project):
                    yield found
                else:
                    yield from (r for extra in sorted(found.extras) for r in take("extra", extra))

    return [
        each for kind in ("extra", "group") for name in _TEST_GROUPS for each in take(kind, name)
    ]


def _is_own(name: str) -> bool:
    return _VENDORED.isdisjoint(name.split("/")[:-1])


def _verbatim_patterns(sources: _ProjectFiles, tools: Collection[str]) -> list[str]:
    """Returns patterns of the Python files that the build only copies. In doubt, a file is left
    out.

    `tools` holds what the build requires, and the modules that its setup.py imports.
    """
    read = declared.in_folder(sources.folder)
    scripts = [t for n, t in sources.scripts.items() if _is_own(n) and "meson.build" not in n]
    text = "\n".join([*scripts, read("pyproject.toml") or "", read("setup.cfg") or ""])
    if _PYTHON_COMPILERS & {*tools} or _LOADS.search(text):
        return []
    found = []
    for package in sorted(
        p.parent for p in map(PurePosixPath, sources.files) if _is_top_package(p)
    ):
        name = package.name
        if name in tools or re.search(rf"(-m|import|from)\W+{name}\b", text):
            continue
        own = [n for n in sources.files if n.startswith(f"{package}/") and n.endswith(".py")]
        kept = sorted(each for each in own if _is_read(PurePosixPath(each), package, text))
        if len(kept) < len(own):
            found += [f"/{package}/**/*.py", *(f"!/{each}" for each in kept)]
    return found


def _is_top_package(file: PurePosixPath) -> bool:
    package = file.parent
    is_named = package.name.isidentifier() and package.name not in _NO_PACKAGES
    is_placed = str(package.parent) in _PACKAGE_PARENTS and not package.name.startswith("setup")
    return file.name == "__init__.py" and is_named and is_placed


def _is_read(file: PurePosixPath, package: PurePosixPath, scripts: str) -> bool:
    """Whether a build may read a file: back ends look for a version, and scripts name files."""
    if file.name == "__init__.py":
        return file.parent == package or str(file) in scripts
    module = re.escape(str(file.relative_to(package.parent).with_suffix("")).replace("/", "."))
    is_version = re.search("version|about", file.stem) and file.parent == package
    return bool(is_version or re.search(rf"\b{re.escape(file.name)}|attr.*{module}\.", scripts))


def _parsed(texts: Iterable[object]) -> list[Requirement]:
    try:
        found = [Requirement(str(text)) for text in texts]
    except InvalidRequirement as error:
        raise InputError(
            f"one of the project's dependencies cannot be read: {str(error).splitlines()[0]}",
            "Fix it.",
        ) from None
    for requirement in found:
        requirement.name = canonicalize_name(requirement.name)
    return found

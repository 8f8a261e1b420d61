"""Finds out how a project builds from its files, without running any of its code."""

import ast
import os
import posixpath
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from kiln import resources
from kiln.errors import InputError
from kiln.sources import checkout, crates, declared, switches, tree
from kiln.sources.switches import CUDA_LIBRARIES, Variable, cuda_extras_included
from kiln.sources.tree import Gap, Listing, bringing_back
from kiln.stack import document

_TEST_GROUPS = ("test", "tests", "testing")

_NATIVE = (".cu", ".cuh", ".hip", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp")
_SCRIPT = re.compile(
    r"(.*/)?(setup\.py|CMakeLists\.txt|.*\.cmake|meson\.build|Makefile|build\.rs)"
    r"|setup[^/]*/.*\.py|(setup_\w+|build|hatch_build|pdm_build)\.py"
)
_COMPILES_KERNELS = re.compile(
    r"nvcc|hipcc|CUDAExtension|CUDAToolkit|\.(cu|hip)\b|(cuda|hip)_runtime|cudart|amdhip"
    r"|(?i:(project|language|languages|find_package|dependency)\s*\([^)]*\b(cuda|hip)\b)"
)
_VENDORED = {"third_party", "3rdparty", "vendor", "external", "extern", "build"}
_BUILT = re.compile(r"_?(sk)?build.*|dist|target|\..*")
_CUDA_LIBRARY = re.compile(rf"""(?:CUDA::|-l|["'])({"|".join(CUDA_LIBRARIES)})""")
_ROCM_LIBRARY = re.compile(r"(find_package\s*\(\s*|-l)(hip|roc)(blas|fft|rand|solver|sparse)")
# An option of a compiler's or a variable of CMake's that names GPUs, up to its value.
_ARCH_SETTING = (
    r"""(?:(?<!\w)-arch|--gpu-architecture|--offload-arch|--amdgpu-target"""
    r"""|(?:CUDA|HIP)_ARCHITECTURES|GPU_TARGETS)["']?[\s=:,"'\[]+"""
)
# A build that asks for the builder's own GPU finds none.
_NATIVE_ARCH = re.compile(rf"(?:{_ARCH_SETTING})(?:\W*native\b|.*[\"']native\b)")
_FIXED_ARCH = re.compile(
    rf"arch=compute_|nvcc_arch_flags|{_ARCH_SETTING}(?:sm_|compute_|\S*gfx\d|\d|all\b)"
)
_READS_ARCHS = re.compile(
    r"TORCH_CUDA_ARCH_LIST|CUDAARCHS|PYTORCH_ROCM_ARCH|KILN_GPU_ARCHS"
    r"""|(["']|ENV\{)(GPU_ARCHS|(AMD)?GPU_TARGETS)["'}]"""
)
# Code that only one GPU can run, which another list would break.
_FOR_ONE_GPU = re.compile(r"(compute|sm)_\d+[af]\b|ARCHITECTURES\W+[\d; ]*\d[af]\b")
_CALLS_NVCC = re.compile(r"""["'/]nvcc["']|^\s*NVCC\s*[:?]?=""", re.MULTILINE)
# With torch's helpers, every call of nvcc names GPUs.
_PASSES_ARCHS = re.compile("cpp_extension")

# The places where a project names a path above its own folder.
_UPWARDS = re.compile(
    r"""(?:["'\s(=]|(?:\}|_DIR)/)\.\.(?:/|["')])|\.parent\.parent|\.parents\[[1-9]|\bpardir\b"""
    r"|dirname\(\s*(?:os\.path\.)?dirname\(\s*(?:[\w.]+\()?__file__"
)
_BUILD_FILES = ("setup.py", "CMakeLists.txt", "meson.build", "Makefile")
# A Python project in one of these folders is not the repository's own.
_ASIDE = re.compile(r"(?i)tests?|testing|docs?|examples?|samples?|bench\w*|templates?|\.\w.*")

# The ways in which a script requires a library or a program. Each group holds names.
_REQUIRES = [
    re.compile(pattern)
    for pattern in (
        # CMake.
        r"(?i:find_package)\s*\(\s*(\w+)[^)]*\bREQUIRED",
        r"(?i:pkg_check_modules|pkg_search_module)\s*\(\s*\w+\s+(?:QUIET\s+)?REQUIRED([^)]*)",
        r"(?i:(?:project|enable_language)\s*\([^)]*\b(fortran)\b)",
        # meson.
        r"\b(?:dependency|find_library)\(\s*'([^']+)'"
        r"(?![^)]*(?:fallback|required\s*:\s*(?:false|get_option)))",
        # setuptools, and the pkgconfig package.
        r"""\blibraries["']?\s*(?:\+?=|:)\s*\[([^\]]*)""",
        r"""pkgconfig\.\w+\((?:\w+, *)?["']([^"']+)""",
    )
]
_ASKS_PKG_CONFIG = re.compile(r"pkg[-_]?config\b|pkg_check_modules|\bdependency\(")

# These tools compile or rewrite Python files.
_PYTHON_COMPILERS = {"cython", "mypy", "mypyc", "nuitka", "pythran"}
_PACKAGE_PARENTS = {".", "src", "python", "lib", "py_src"}
_NO_PACKAGES = {"tests", "test", "benchmarks", "examples", "docs", "tools", "scripts"}
# A build that loads a file by its path may load anything through that file.
_LOADS = re.compile(r"spec_from_file_location|runpy|\bexec\(")

# The modules that a setup.py often imports without declaring them, and the package of each.
_BUILD_TOOLS = {
    **{
        name: name
        for name in ("cffi", "cython", "nanobind", "ninja", "numpy", "psutil", "pybind11")
    },
    "pkg_resources": "setuptools<81",
    "setuptools_rust": "setuptools-rust",
    "skbuild": "scikit-build",
}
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
    # By back end: the variables that turn its code on, and the lines of `env` that may do so too.
    env: dict[str, dict[str, str]] = field(default_factory=dict)
    switches: dict[str, list[str]] = field(default_factory=dict)
    # Every variable that its Python scripts read.
    variables: dict[str, Variable] = field(default_factory=dict)
    # The build scripts that act on SOURCE_DATE_EPOCH, as some do by turning optimisations off.
    read_epoch: list[str] = field(default_factory=list)
    # Whether it gives the compiler GPUs of its own choice, and whether it may give nvcc none.
    fixes_archs: bool = False
    omits_archs: bool = False
    # The extras of cuda-toolkit that only the build needs.
    cuda_headers: list[str] = field(default_factory=list)

    def switches_for(self, backends: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(x for each in backends for x in self.switches.get(each, ())))


@dataclass(frozen=True)
class Place:
    """The folders of a stack, of the source that its build gets, and of the project in that."""

    home: Path
    source: Path
    project: Path

    @property
    def subdirectory(self) -> str:
        return self.project.relative_to(self.source).as_posix()

    def in_source(self, name: str) -> str:
        """Returns the path of a file of the project's, from the source's top."""
        return posixpath.normpath(f"{self.subdirectory}/{name}")

    def in_home(self, name: str) -> str:
        """Returns the path of a file of the project's, from the stack's folder."""
        return (self.project.relative_to(self.home) / name).as_posix()


@dataclass(frozen=True)
class Survey:
    name: str
    place: Place
    backends: list[str]
    uses_cmake: bool
    # Whether it compiles against torch, and the release that it insists on.
    needs_torch: bool
    torch_version: str | None
    build_tools: list[str]
    dependencies: list[Requirement]
    requirements_file: str | None
    tests: str | None
    # Whether the build may need the tests' folder.
    builds_tests: bool
    # The files beside the tests' folder that tell pytest what to run.
    test_settings: list[str]
    gpu: GpuCode = field(default_factory=GpuCode)
    # The manifests of its Rust code.
    crates: list[str] = field(default_factory=list)
    # The system packages that its build needs.
    packages: list[str] = field(default_factory=list)
    verbatim: list[str] = field(default_factory=list)
    # Its optional dependencies, its dependency groups and its [tool.cibuildwheel], as written.
    extras: object = None
    groups: object = None
    cibuildwheel: object = None
    requires_python: SpecifierSet = field(default_factory=SpecifierSet)
    # Whether its build works out what its wheel requires.
    dynamic_dependencies: bool = False
    # Patterns that bring back the sources that a source release holds and its .gitignore hides.
    hidden_sources: list[str] = field(default_factory=list)

    def runs_on(self, python: str) -> bool:
        """`python` is a series such as 3.12, and a toolchain has one of its late releases."""
        return f"{python}.99" in self.requires_python

    def test_packages(
        self, extras: Sequence[str] = _TEST_GROUPS, groups: Sequence[str] = _TEST_GROUPS
    ) -> list[Requirement]:
        """Returns the packages of these extras and dependency groups.

        Tests are optional, so a bad entry is left out.
        """
        lists = {
            (kind, canonicalize_name(str(name))): entries
            for kind, table in (("extra", self.extras), ("group", self.groups))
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
                    if found.name != canonicalize_name(self.name):
                        yield found
                    else:
                        yield from (r for each in sorted(found.extras) for r in take("extra", each))

        named = [*(("extra", name) for name in extras), *(("group", name) for name in groups)]
        return [each for kind, name in named for each in take(kind, name)]


def survey(home: Path) -> Survey:
    """`home` is the folder that gets the stack: a project's own, or one above it."""
    folder = _project_in(home)
    place = Place(home, _source_of(folder, home), folder)
    read = declared.in_folder(folder)
    setup, text = read("setup.py"), read("pyproject.toml")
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
    building = {each.name for each in to_build}
    sources, early = _ProjectFiles.of(place, imports), arguments.get("setup_requires")
    tools = {_BUILD_TOOLS[name] for name in imports if name in _BUILD_TOOLS}
    tools |= {tool for each in building for tool in _ASKS.get(each, ())}
    tools |= {str(each) for each in _parsed(early if isinstance(early, list | tuple) else ())}
    uses_rust = bool({"maturin", "setuptools-rust", "setuptools_rust"} & (building | imports))
    written = f"{read('PKG-INFO')}\n{read('setup.cfg')}"
    recorded_name = re.findall(r"(?m)^(?:Name:|name *=) *([\w.-]+)\s*$", written)
    own_name = str(project.get("name") or arguments.get("name") or [*recorded_name, folder.name][0])
    optional = project.get("optional-dependencies", arguments.get("extras_require"))
    tests = next((name for name in ("tests", "test") if (folder / name).is_dir()), None)
    tool, manifests = tables.get("tool"), _manifests(folder) if uses_rust else []
    in_source = declared.in_folder(place.source)
    used_crates = {
        n for each in manifests for n in crates.used_by(in_source, place.in_source(each))
    }
    return Survey(
        name=own_name,
        place=place,
        backends=sources.backends(),
        uses_cmake=any(name.endswith("CMakeLists.txt") for name in sources.own_scripts),
        needs_torch="torch" in building or sources.needs_torch(),
        torch_version=next((version for version in exact if "*" not in version), None),
        build_tools=sorted(tools - building - {"torch"}),
        dependencies=to_run,
        requirements_file="requirements.txt" if is_dynamic and read("requirements.txt") else None,
        tests=tests,
        builds_tests=bool(tests and sources.names_folder(tests)),
        test_settings=[
            n for n, mark in _PYTEST.items() if read(n) is not None and mark in (read(n) or "")
        ],
        gpu=sources.gpu_code(),
        crates=manifests,
        packages=sorted(sources.system_packages(used_crates) - building),
        verbatim=_verbatim_patterns(sources, imports | building),
        extras=optional,
        groups=tables.get("dependency-groups"),
        cibuildwheel=tool.get("cibuildwheel") if isinstance(tool, dict) else None,
        requires_python=requires_python,
        dynamic_dependencies=is_computed
        and (bool(project or listed) or "install_requires" in (setup or "")),
        hidden_sources=_hidden(place.source) if (place.source / "PKG-INFO").is_file() else [],
    )


def debian_packages(name: str) -> list[str]:
    """Returns the packages that give a build a library or a program of this name."""
    name = name.lower()
    spellings = {name, name.removeprefix("lib")}
    needs = _shipped_needs()["names"].items()
    return [package for package, names in needs if not spellings.isdisjoint([package, *names])]


def runtime_packages(packages: Iterable[str]) -> list[str]:
    """Returns what the image needs for a wheel that was built with these packages."""
    return sorted({name for each in packages for name in _shipped_needs()["runtime"].get(each, ())})


@cache
def _shipped_needs() -> dict[str, dict[str, list[str]]]:
    return dict(document.read(resources.STACKS / "needs" / "build.yaml").plain())


def _project_in(home: Path) -> Path:
    """Returns the folder itself if it is a Python project, or else the one project below it."""
    if _is_project(home):
        return home
    listing = Listing(home, home, (), ()) if home.is_dir() else None
    names = map(PurePosixPath, (listing.tracked | listing.untracked) if listing else ())
    folders = {n.parent for n in names if n.name in (declared.PYPROJECT, "setup.py")}
    own = (f for f in folders if _is_own(f"{f}/") and not _is_aside(f"{f}/"))
    found = sorted(each for each in own if _is_project(home / each))
    found = [each for each in found if {*each.parents}.isdisjoint(found)]
    if len(found) > 1:
        found = [each for each in found if _is_compiled(home / each)] or found
    if len(found) > 1:
        raise InputError(
            f"{home} holds several Python projects: {', '.join(map(str, found))}",
            "Name the one to build with --source.",
        )
    if not found and not (home / declared.PYPROJECT).is_file():
        raise InputError(
            f"{home} has neither a pyproject.toml nor a setup.py",
            "Run this in a Python project, or name one with --source.",
        )
    return home.joinpath(*found)


def _is_project(folder: Path) -> bool:
    """A repository's top often has a pyproject.toml that only configures tools."""
    read = declared.in_folder(folder)
    try:
        tables = tomllib.loads(read(declared.PYPROJECT) or "")
    except ValueError:
        return True
    is_described = {"project", "build-system"} & tables.keys()
    return bool(is_described) or (folder / "setup.py").is_file()


def _is_compiled(folder: Path) -> bool:
    read = declared.in_folder(folder)
    text = f"{read(declared.PYPROJECT)}\n{read('setup.py')}"
    return bool(re.search(r"(?i)maturin|scikit.build|meson|cmake|ext.modules|_rust|cython", text))


def _source_of(folder: Path, home: Path) -> Path:
    """Returns the folder that the build gets: the stack's own, unless the project needs more."""
    top, read = checkout.top_of(folder), declared.in_folder(folder)
    if top == home or (home / "PKG-INFO").is_file():
        return home
    if not top:
        workspaces = (up for up in home.parents if (up / "Cargo.toml").is_file())
        top = next((up for up in workspaces if _is_in_workspace(folder, up)), home)
    elif not ((held := checkout.tracked_files(top, folder)) or (held is not None and held.others)):
        # The checkout ignores this folder, which is then no part of it.
        return home
    needs_more = (
        any(_UPWARDS.search(read(name) or "") for name in (*_BUILD_FILES, declared.PYPROJECT))
        or _is_in_workspace(folder, top)
        or any(crates.outside(read, manifest) for manifest in _manifests(folder))
        or Gap.LINK in tree.scan(folder, folder, (), ()).gaps.values()
    )
    return top if needs_more else home


def _is_in_workspace(folder: Path, top: Path) -> bool:
    """Whether the project's crates belong to a Cargo workspace between it and `top`."""
    manifests = (os.path.relpath(folder / name, top) for name in _manifests(folder))
    roots = (crates.workspace_of(declared.in_folder(top), name) for name in manifests)
    return any(root and not (top / root).is_relative_to(folder) for root in roots)


def _manifests(folder: Path) -> list[str]:
    """Returns the Cargo.toml files that a project's build names, or else those that it may use."""
    read = declared.in_folder(folder)
    text = f"{read('pyproject.toml')}\n{read('setup.py')}"
    named = re.findall(r"""["']((?:[\w.][\w./-]*)?Cargo\.toml)["']""", text)
    # maturin also looks in rust/.
    for names in (named, ["Cargo.toml"], ["rust/Cargo.toml"]):
        if found := {posixpath.normpath(name) for name in names if read(name) is not None}:
            return sorted(found)
    listing = Listing(folder, folder, (), ())
    held = [n for n in listing.tracked | listing.untracked if n.endswith("/Cargo.toml")]
    return sorted(filter(_is_own, held), key=lambda name: (name.count("/"), name))[:1]


def _hidden(source: Path) -> list[str]:
    """Returns patterns that bring back ignored native sources, except a build's output."""
    listing = Listing(source, source, (), ())
    files = listing.tracked | listing.untracked
    every = Listing(source, source, ["!*"], ()).untracked.difference(files)
    native = (name for name in every if name.endswith(_NATIVE))
    kept = (name for name in native if not any(map(_BUILT.fullmatch, name.split("/")[:-1])))
    return bringing_back(kept, files)


@dataclass(frozen=True)
class _ProjectFiles:
    folder: Path
    files: Collection[str]
    # The text of each build script.
    scripts: dict[str, str]

    @classmethod
    def of(cls, place: Place, imports: Collection[str]) -> "_ProjectFiles":
        """`imports` are the modules that setup.py imports. Those beside it are scripts too."""
        folder, read = place.project, declared.in_folder(place.project)
        settings = re.findall(r"(?m)^.*source-dir.*", read(declared.PYPROJECT) or "")
        reaches_up = any(_UPWARDS.search(t or "") for t in (*map(read, _BUILD_FILES), *settings))
        top = place.source if reaches_up else folder
        files = {os.path.relpath(top / name, folder) for name in tree.scan(top, top, (), ()).files}
        names = (n for n in files if _SCRIPT.fullmatch(n) or n.removesuffix(".py") in imports)
        return cls(folder, files, {name: read(name) or "" for name in sorted(names)})

    @property
    def own_scripts(self) -> dict[str, str]:
        """The scripts, without those of vendored code and of other Python projects."""
        own = (name for name in self.scripts if _is_own(name) and not name.endswith("/setup.py"))
        return {name: self.scripts[name] for name in own}

    def needs_torch(self) -> bool:
        """Whether the build compiles against torch, or cannot run without it."""
        for name, text in self.own_scripts.items():
            if name.endswith(".py"):
                if _imports_torch(text, "\n".join(self.own_scripts.values())):
                    return True
            elif not _is_aside(name) and re.search(
                r"(?m)^find_package\(\s*Torch" if "/" in name else r"find_package\(\s*Torch", text
            ):
                return True
        return False

    def system_packages(self, used_crates: Collection[str]) -> set[str]:
        """Returns the Debian packages of what the build scripts and the crates require."""
        scripts = (t for n, t in self.own_scripts.items() if not _is_aside(n))
        text = re.sub(r"(?m)^\s*#.*", "", "\n".join(scripts))
        listed = " ".join(names for pattern in _REQUIRES for names in pattern.findall(text))
        found = {p for name in re.findall(r"\w[\w.+-]*", listed) for p in debian_packages(name)}
        asks_pkg_config = bool(found and _ASKS_PKG_CONFIG.search(text))
        # With a crate such as openssl-src, the build compiles its own copy.
        for name in used_crates:
            is_linked = name.endswith("-sys") and f"{name[:-4]}-src" not in used_crates
            if is_linked and (known := debian_packages(name)):
                found, asks_pkg_config = found.union(known), True
        return found | {"pkgconf"} if asks_pkg_config else found

    def names_folder(self, name: str) -> bool:
        """Whether a build script may need a folder, as with `add_subdirectory(tests)`."""
        read = declared.in_folder(self.folder)
        texts = [*self.own_scripts.values(), read("Cargo.toml") or ""]
        named = rf"""(subdir(ectory)?\s*\(\s*["']?{name}\b|["'](\./)?{name}["'/])"""
        lines = (line for text in texts for line in text.splitlines() if "exclude" not in line)
        return any(re.search(named, line) for line in lines)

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
        others = [(name, each) for name, each in scripts if not name.endswith(".py")]
        kernels = [name for name in self.files if name.endswith((".cu", ".hip"))]
        env = {backend: self._env(backend) for backend in ("cpu", "cuda", "rocm")}
        settings = f"{text}\n{declared.in_folder(self.folder)(declared.PYPROJECT)}"
        own = re.sub(r"(?m)^\s*#.*", "", "\n".join(self.own_scripts.values()))
        is_fixed = _FIXED_ARCH.search(settings) and not _READS_ARCHS.search(settings)
        libraries, included = set(_CUDA_LIBRARY.findall(text)), set[str]()
        for name in self.files:
            if name.endswith((".cu", ".cuh")) and (self.folder / name).is_file():
                included |= cuda_extras_included((self.folder / name).read_text(errors="replace"))
        return GpuCode(
            has_kernels=bool(kernels and _COMPILES_KERNELS.search(text)),
            cuda_libraries=sorted(libraries),
            cuda_headers=sorted(included - libraries),
            needs_rocm_libraries=bool(_ROCM_LIBRARY.search(text)),
            env=env,
            switches={b: switches.for_gpu(others, b, env[b]) for b in ("cuda", "rocm")},
            variables=switches.variables(self.own_scripts.items()),
            read_epoch=[n for n, t in scripts if re.search(r"\bif\b.*SOURCE_DATE_EPOCH", t)],
            fixes_archs=bool(is_fixed or _NATIVE_ARCH.search(settings))
            and not _FOR_ONE_GPU.search(settings),
            omits_archs=bool(_CALLS_NVCC.search(own))
            and not any(p.search(own) for p in (_PASSES_ARCHS, _READS_ARCHS, _FOR_ONE_GPU))
            and not any("CMakeLists" in name for name in self.own_scripts),
        )

    def _env(self, backend: str) -> dict[str, str]:
        """Returns the project's own switches for a back end. Of CMake's, it must have only one."""
        scripts = self.own_scripts.items()
        env = switches.source_variables(scripts)
        if backend != "cpu":
            env |= switches.gpu_variables(scripts, backend)
            if len(options := switches.cmake_options(scripts, backend)) == 1:
                env["CMAKE_ARGS"] = f"-D{options[0]}=ON"
        return env

    def _is_in_package(self, name: str) -> bool:
        return any(f"{parent}/__init__.py" in self.files for parent in Path(name).parents)


def _imports_torch(script: str, all_scripts: str) -> bool:
    """Whether a script needs torch.

    An import does not count in a function that nothing calls. Nor does it where the script goes on
    without torch, unless it imports torch's helpers for building extensions.
    """

    def needs(node: ast.AST, is_optional: bool) -> bool:
        match node:
            case ast.Import() | ast.ImportFrom():
                text = ast.unparse(node)
                is_torch = re.search(r"^from torch\b|^import (.*, )?torch\b", text)
                return bool(is_torch) and (not is_optional or builds_extension)
            case ast.If() if ast.unparse(node.test).endswith("TYPE_CHECKING"):
                return False
            case ast.Try() if node.handlers:
                is_optional |= not any(switches.gives_up(each.body) for each in node.handlers)
            case ast.FunctionDef() if node in module.body:
                if len(re.findall(rf"\b{node.name}\b", all_scripts)) == 1:
                    return False
        return any(needs(child, is_optional) for child in ast.iter_child_nodes(node))

    try:
        module = ast.parse(script)
        builds_extension = "cpp_extension" in ast.unparse(module)
        return needs(module, is_optional=False)
    except (SyntaxError, ValueError, RecursionError):
        return False


def _is_aside(name: str) -> bool:
    return any(map(_ASIDE.fullmatch, name.split("/")[:-1]))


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

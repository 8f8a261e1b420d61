"""What a project's files say about how it builds. None of its code is run."""

import ast
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kiln.errors import InputError
from kiln.sources import declared, tree

_NATIVE = (".cu", ".cuh", ".hip", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp")
_BUILD_SCRIPTS = ("setup.py", "CMakeLists.txt", ".cmake", "meson.build", "Makefile", "build.rs")
_COMPILES_KERNELS = re.compile(
    r"nvcc|hipcc|CUDAExtension|CUDAToolkit|\.(cu|hip)\b|(cuda|hip)_runtime|cudart|amdhip"
    r"|(?i:(project|language|languages|find_package|dependency)\s*\([^)]*\b(cuda|hip)\b)"
)
_VENDORED = ("third_party/", "3rdparty/", "vendor/", "external/", "extern/", "build/")
# What a setup.py often imports without declaring it.
_BUILD_TOOLS = {"pybind11", "nanobind", "numpy", "cython", "ninja", "psutil"}
# Each file, and what it must hold to count.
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
class Survey:
    name: str
    backends: list[str]
    uses_cmake: bool
    # Whether it compiles against torch, and the release that it insists on.
    needs_torch: bool
    torch_pin: str | None
    build_tools: list[str]
    dependencies: list[Requirement]
    requirements_file: str | None
    tests: str | None
    # The files beside it that tell pytest what to run.
    test_settings: list[str]


def survey(folder: Path) -> Survey:
    read = declared.in_folder(folder)
    setup, text = read("setup.py"), read("pyproject.toml")
    if setup is None and text is None:
        raise InputError(
            f"{folder} has neither a pyproject.toml nor a setup.py",
            "Run this in a Python project, or name one with --source.",
        )
    try:
        project = dict(tomllib.loads(text or "").get("project", {}))
    except (ValueError, TypeError) as error:
        raise InputError(f"pyproject.toml cannot be read: {error}", "Fix it.") from None
    imports, arguments = _read_setup(setup or "")
    to_build = _parsed(declared.requirements(read, declared.PYPROJECT, "the project"))
    listed = project.get("dependencies", arguments.get("install_requires"))
    is_dynamic = listed is None and (not project or "dependencies" in project.get("dynamic", ()))
    # A source release records what its build back end worked out.
    if is_dynamic and (recorded := _recorded(read)):
        listed, is_dynamic = recorded, False
    to_run = _parsed(listed if isinstance(listed, list | tuple) else ())
    pins = (
        s.version
        for r in (*to_build, *to_run)
        if r.name == "torch"
        for s in r.specifier
        if s.operator == "=="
    )
    cmake, building = read("CMakeLists.txt"), {each.name for each in to_build}
    return Survey(
        name=str(project.get("name") or arguments.get("name") or folder.name),
        backends=_backends(folder),
        uses_cmake=cmake is not None,
        needs_torch="torch" in imports | building
        or bool(re.search(r"find_package\(\s*Torch", cmake or "")),
        torch_pin=next((pin for pin in pins if "*" not in pin), None),
        build_tools=sorted(imports & _BUILD_TOOLS - building),
        dependencies=to_run,
        requirements_file="requirements.txt" if is_dynamic and read("requirements.txt") else None,
        tests=next((name for name in ("tests", "test") if (folder / name).is_dir()), None),
        test_settings=[
            n for n, mark in _PYTEST.items() if read(n) is not None and mark in (read(n) or "")
        ],
    )


def _recorded(read: declared.Read) -> list[str]:
    return declared.requirements(lambda _: read("PKG-INFO"), declared.METADATA, "the project")


def _backends(folder: Path) -> list[str]:
    found, read = set(), declared.in_folder(folder)
    files = tree.scan(folder, folder, _VENDORED, ()).files
    scripts = (read(name) or "" for name in files if name.endswith(_BUILD_SCRIPTS))
    # A build that names no GPU compiler only ships a package's kernels, to compile at run time.
    compiles = any(map(_COMPILES_KERNELS.search, scripts))
    for name in files:
        if not name.endswith(_NATIVE) or not (folder / name).is_file():
            continue
        if compiles or not any(f"{parent}/__init__.py" in files for parent in Path(name).parents):
            content = (folder / name).read_bytes()
            is_hip = name.endswith(".hip") or b"hip/hip_runtime" in content
            found |= {"rocm"} if is_hip else set()
            if b"cuda_runtime" in content or (name.endswith(".cu") and not is_hip):
                found.add("cuda")
    return sorted(found) or ["cpu"]


def _read_setup(text: str) -> tuple[set[str], dict[str, Any]]:
    """The modules that it imports, and those of setup()'s arguments that are written out."""
    imports: set[str] = set()
    arguments: dict[str, Any] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                imports |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imports.add(node.module or "")
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup"):
                for keyword in node.keywords:
                    with suppress(ValueError, TypeError):
                        arguments[keyword.arg or ""] = ast.literal_eval(keyword.value)
    return {name.partition(".")[0].lower() for name in imports}, arguments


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

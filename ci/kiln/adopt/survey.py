"""What a project's files say about how it builds. None of its code is run."""

import ast
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from kiln.adopt import extras, native, verbatim
from kiln.errors import InputError
from kiln.sources import declared

# What a setup.py often imports without declaring it.
_BUILD_TOOLS = {"pybind11", "nanobind", "numpy", "cython", "ninja", "psutil"}
# What a build back end asks for once it runs. A build locks anything else that it asks for.
_ASKS = {"meson-python": ["patchelf"]}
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
    gpu: native.GpuCode = field(default_factory=native.GpuCode)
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
    imports, arguments = _read_setup(setup or "")
    try:
        tables = tomllib.loads(text or "")
        project = dict(tables.get("project", {}))
        pythons = project.get("requires-python", arguments.get("python_requires", ""))
        requires_python = SpecifierSet(str(pythons))
    except (ValueError, TypeError) as error:
        described = "pyproject.toml" if text else "setup.py"
        raise InputError(f"{described} cannot be read: {error}", "Fix it.") from None
    to_build = _parsed(declared.requirements(read, declared.PYPROJECT, "the project"))
    listed = project.get("dependencies", arguments.get("install_requires"))
    is_dynamic = listed is None and (not project or "dependencies" in project.get("dynamic", ()))
    is_computed = is_dynamic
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
    sources, early = native.Sources.of(folder), arguments.get("setup_requires")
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
        torch_pin=next((pin for pin in pins if "*" not in pin), None),
        build_tools=sorted(tools - building - {"torch"}),
        dependencies=to_run,
        requirements_file="requirements.txt" if is_dynamic and read("requirements.txt") else None,
        tests=next((name for name in ("tests", "test") if (folder / name).is_dir()), None),
        test_settings=[
            n for n, mark in _PYTEST.items() if read(n) is not None and mark in (read(n) or "")
        ],
        gpu=sources.gpu_code(),
        crates=sources.manifests() if uses_rust else [],
        verbatim=verbatim.patterns(sources, imports | building),
        test_packages=extras.for_tests(own_name, optional, tables.get("dependency-groups")),
        requires_python=requires_python,
        dynamic_dependencies=is_computed and (bool(project) or "install_requires" in (setup or "")),
        hidden_sources=sources.hidden() if read("PKG-INFO") else [],
    )


def _recorded(read: declared.Read) -> list[str]:
    return declared.requirements(lambda _: read("PKG-INFO"), declared.METADATA, "the project")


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

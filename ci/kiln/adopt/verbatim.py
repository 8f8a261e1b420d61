"""Chooses the Python files that a project's build only copies. In doubt, a file is not one."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from kiln.adopt.native import Sources, is_own
from kiln.sources import declared

# These compile or rewrite Python files.
_READERS = {"cython", "mypy", "mypyc", "nuitka", "pythran"}
_PLACES = {".", "src", "python", "lib", "py_src"}
_NO_PACKAGES = {"tests", "test", "benchmarks", "examples", "docs", "tools", "scripts"}
# A build that loads a file by its path may load anything through that file.
_LOADS = re.compile(r"spec_from_file_location|runpy|\bexec\(")


def patterns(sources: Sources, tools: Collection[str]) -> list[str]:
    """`tools` holds what the build requires, and the modules that its setup.py imports."""
    read = declared.in_folder(sources.folder)
    scripts = [t for n, t in sources.scripts.items() if is_own(n) and "meson.build" not in n]
    text = "\n".join([*scripts, read("pyproject.toml") or "", read("setup.cfg") or ""])
    if _READERS & {*tools} or _LOADS.search(text):
        return []
    found = []
    for package in sorted(p.parent for p in map(PurePosixPath, sources.files) if _is_top(p)):
        name = package.name
        if name in tools or re.search(rf"(-m|import|from)\W+{name}\b", text):
            continue
        own = [n for n in sources.files if n.startswith(f"{package}/") and n.endswith(".py")]
        kept = sorted(each for each in own if _is_read(PurePosixPath(each), package, text))
        if len(kept) < len(own):
            found += [f"/{package}/**/*.py", *(f"!/{each}" for each in kept)]
    return found


def _is_top(file: PurePosixPath) -> bool:
    package = file.parent
    is_named = package.name.isidentifier() and package.name not in _NO_PACKAGES
    is_placed = str(package.parent) in _PLACES and not package.name.startswith("setup")
    return file.name == "__init__.py" and is_named and is_placed


def _is_read(file: PurePosixPath, package: PurePosixPath, scripts: str) -> bool:
    """Back ends look for a version in a package's own files, and scripts name what they read."""
    if file.name == "__init__.py":
        return file.parent == package or str(file) in scripts
    module = re.escape(str(file.relative_to(package.parent).with_suffix("")).replace("/", "."))
    is_version = re.search("version|about", file.stem) and file.parent == package
    return bool(is_version or re.search(rf"\b{re.escape(file.name)}|attr.*{module}\.", scripts))

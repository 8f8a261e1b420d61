"""Keeps every released name working, from the table in `moved`.

Kiln's own code uses today's names alone, and an old one costs nothing until it is asked for.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from kiln.compat import aliases, moved


class _OldModule(SourceFileLoader):
    """Has no file: it loads a module that has moved, or a package whose modules all have."""

    def exec_module(self, module: ModuleType) -> None:
        if new := moved.MODULES.get(module.__name__.removeprefix("kiln.")):
            sys.modules[module.__name__] = import_module(f"kiln.{new}")
        else:
            aliases.add(module)


class _WithAliases(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        aliases.add(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top != "kiln":
            return None
        if rest in moved.MODULES or rest in moved.PACKAGES:
            return ModuleSpec(name, _OldModule(name, ""), is_package=rest in moved.PACKAGES)
        has_aliases = rest in moved.NAMES or rest in moved.WORDS
        if has_aliases and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithAliases(name, spec.origin)
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())

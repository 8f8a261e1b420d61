"""Imported by every Python of a step, so that folders are listed in one order on every disk.

A setup.py that globs its sources would otherwise link them in the order of the builder's disk.
"""

import os
from collections.abc import Iterator
from typing import Any

_listdir, _scandir = os.listdir, os.scandir


class _Entries(Iterator[Any]):
    def __init__(self, path: Any = None) -> None:
        with _scandir(path) as entries:
            self._rest = iter(sorted(entries, key=lambda entry: entry.name))

    def __next__(self) -> Any:
        return next(self._rest)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._rest = iter(())


class _Names:
    """Not a function, as Python 3.10's pathlib would bind one as a method."""

    def __call__(self, path: Any = None) -> list[Any]:
        return sorted(_listdir(path))


for _name, _ordered in (("listdir", _Names()), ("scandir", _Entries)):
    setattr(os, _name, _ordered)
    os.supports_fd.add(_ordered)

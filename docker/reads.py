"""Finds the verbatim files that a build reads, as opposed to copying them into its wheel.

The kernel sets a file's atime when anything reads it. Every Python of the step imports this module,
which lets the known copiers open a placeholder without that trace, and keeps a link to each copy
that they make. Any other program or function counts as a reader, so doubt costs only time.
"""

import builtins
import io
import os
import sys
from typing import Any

# A link to every placeholder and to every copy of one.
_LINKS = "/build/placeholders"
# How a placeholder starts: see kiln/wheels/rewrite.py.
_START = b'raise RuntimeError("kiln: this file is verbatim, so the build cannot read it: '
_LARGEST = 8192
# An atime before the year 2001 was set by kiln or a copier, and not by a read.
_UNREAD = 10**9
# How the name of each copier's module ends, and its function that opens the files.
_COPIERS = {
    "shutil": "copyfile",
    "zipfile": "write",
    "distutils.file_util": "_copy_file_contents",
    "wheelfile": "write",
    "hatchling.builders.wheel": "add_file",
    "flit_core.wheel": "_add_file",
    "poetry.core.masonry.builders.wheel": "_add_file",
    "pdm.backend.wheel": "_add_file_to_zip",
}
_HELPERS = ("pathlib", "genericpath")
_open = io.open


def _copier_function() -> tuple[str | None, str]:
    """The function that copies in the calling module, if any, and the function that is calling."""
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_HELPERS):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    name = next((n for n in _COPIERS if module == n or module.endswith((f".{n}", f"_{n}"))), "")
    return _COPIERS.get(name), frame.f_code.co_name


def _unseen(path: Any, flags: int) -> int:
    return os.open(path, flags | os.O_NOATIME)


def _content(path: Any) -> bytes:
    """A placeholder's content, or nothing for any other file."""
    try:
        if not len(_START) < os.stat(path)[6] < _LARGEST:
            return b""
        with _open(path, "rb", opener=_unseen) as stream:
            content = stream.read()
    except (OSError, TypeError, ValueError):
        return b""
    return content if content.startswith(_START) else b""


def _link(path: Any, content: bytes) -> None:
    """Link a placeholder. The link's name identifies it, as the build may overwrite the file."""
    name = f"{_LINKS}/{_identity(content)}-{os.urandom(8).hex()}"
    try:
        os.link(path, name)
        os.utime(name, ns=(0, os.stat(name).st_mtime_ns))
    except OSError:
        _mark(content)


def _mark(content: bytes) -> None:
    """Record a placeholder as read, by creating a file, whose atime is the present."""
    _open(f"{_LINKS}/{_identity(content)}-read", "wb").close()


def _identity(content: bytes) -> str:
    import hashlib

    return hashlib.sha256(content).hexdigest()


class _Open:
    """Not a function, as Python 3.10's pathlib would bind one as a method."""

    def __init__(self) -> None:
        # For each call of a copier, the placeholder that it has opened.
        self._copying: dict[int, bytes] = {}

    def __call__(self, file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        copier, caller = _copier_function()
        if copier != caller:
            return _open(file, mode, *more, **options)
        call = id(sys._getframe(1))
        if "r" in mode:
            self._copying[call] = content = _content(file)
            options |= {"opener": _unseen} if content else {}
            return _open(file, mode, *more, **options)
        stream = _open(file, mode, *more, **options)
        if content := self._copying.pop(call, b""):
            _link(file, content)
        return stream


def _size(status: os.stat_result) -> int:
    """st_size, which counts as a read: a build that uses the size depends on the content."""
    size = int(status[6])
    if len(_START) < size < _LARGEST and status[3] > 1 and not _copier_function()[0]:
        for entry in os.scandir(_LINKS):
            if entry.inode() == status[1]:
                os.utime(entry.path, ns=(_UNREAD * 10**9, status.st_mtime_ns))
    return size


def watch(root: str) -> dict[str, str]:
    """Start watching the placeholders below `root`. Pass the result to `found`."""
    import shutil
    import sysconfig

    os.mkdir(_LINKS)
    names = {}
    for path in (f"{folder}/{name}" for folder, _, files in os.walk(root) for name in files):
        if not os.path.islink(path) and (content := _content(path)):
            names[_identity(content)] = os.path.relpath(path, root)
            _link(path, content)
    if names:
        site = sysconfig.get_path("purelib")
        shutil.copyfile(__file__, f"{site}/_kiln_reads.py")
        with _open(f"{site}/kiln-reads.pth", "w") as hook:
            hook.write("import _kiln_reads; _kiln_reads.install()\n")
    return names


def install() -> None:
    watching = _Open()
    for module in (builtins, io):
        setattr(module, "open", watching)  # noqa: B010
    setattr(os.stat_result, "st_size", property(_size))  # noqa: B010


def found(names: dict[str, str]) -> list[str]:
    """The verbatim files that were read. On a disk that keeps no atime, that is all of them."""
    if not names:
        return []
    with _open(trial := f"{_LINKS}/trial", "w+") as stream:
        stream.write("trial")
        stream.seek(0)
        os.utime(trial, (0, 1))
        stream.read()
    links = {each.name for each in os.scandir(_LINKS) if each.stat().st_atime >= _UNREAD}
    read = {name.partition("-")[0] for name in links}
    return sorted(name for key, name in names.items() if key in read or "trial" not in read)

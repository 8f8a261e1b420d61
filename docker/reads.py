"""Finds the verbatim files that a build reads, as opposed to copying them into its wheel.

The kernel sets a file's atime when anything reads it. Every Python of the step imports this module,
which lets the known copiers open a placeholder without that trace, and keeps a link to each copy
that they make. Any other program or function counts as a reader, so doubt costs only time.

The engine's version may be a placeholder too. Build back ends may write it into the metadata and
into a version file, which is then watched like a verbatim file. So may a setup.py of which
version_flow.py proves that it does no more. Any other use counts as a read.
"""

import builtins
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

# A link to every placeholder and to every copy of one.
_LINKS = "/build/placeholders"
# This file exists once a back end that is watched has asked for the version.
_TOLD = f"{_LINKS}/told"
# Has the path of a setup.py that only passes its version on, and then each line that asks for it.
_PASSING = f"{_LINKS}/passing"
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

# What `found` calls the version, and how its placeholder starts: see kiln/wheels/stamp.py.
_VERSION, _VERSION_START = "/version", "730194658."
_VARIABLES = ("KILN_VERSION", "SETUPTOOLS_SCM_PRETEND_VERSION")
# The ways to the version that no Python can watch, as a source would name them.
_UNWATCHED = "KILN_VERSION|PRETEND_VERSION|SKBUILD_PROJECT_VERSION|egg_version|PKG-INFO"
_GENERATED = r"scikit-build\.generate|^ *generate *= *\["
_NOT_RUN = (".git*", "*.md", "*.rst", "Dockerfile*", "MANIFEST.in", "SOURCES.txt")
_SCM = ("setuptools_scm", "vcs_versioning")
_BACK_ENDS = ("setuptools", "distutils", "wheel", "hatchling", "hatch_vcs", "scikit_build_core")
# These modules, and these functions of a back end, only hand the version to their caller.
_RELAYS = (*_SCM, "os", "collections", "_collections_abc", "functools", "contextlib")
_GETTERS = ("version", "get_version", "get_fullname", "tagged_version", "wheel_dist_name")
# The classes in which a back end keeps the version, by module.
_KEEPERS = {
    "distutils.dist": "DistributionMetadata",
    "setuptools._distutils.dist": "DistributionMetadata",
    "hatchling.metadata.core": "ProjectMetadata",
}


def _copier_function() -> tuple[str | None, Any]:
    """The function that copies in the calling module, if any, and the frame that is calling."""
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_HELPERS):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    name = next((n for n in _COPIERS if module == n or module.endswith((f".{n}", f"_{n}"))), "")
    return _COPIERS.get(name), frame


def _unseen(path: Any, flags: int) -> int:
    return os.open(path, flags | os.O_NOATIME)


def _content(path: Any) -> bytes:
    """A placeholder's content, or nothing for any other file."""
    try:
        if (status := os.stat(path))[6] >= _LARGEST:
            return b""
        with _open(path, "rb", opener=_unseen) as stream:
            content = stream.read()
    except (OSError, TypeError, ValueError):
        return b""
    if status[3] > 1 and _VERSION_START.encode() in content:
        return _VERSION.encode()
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
        if copier != caller.f_code.co_name:
            stream = _open(file, mode, *more, **options)
            if "r" not in mode and _is_new_version_file(file, caller):
                _link(file, _VERSION.encode())
            return stream
        call = id(sys._getframe(1))
        if "r" in mode:
            self._copying[call] = content = _content(file)
            options |= {"opener": _unseen} if content else {}
            return _open(file, mode, *more, **options)
        stream = _open(file, mode, *more, **options)
        if content := self._copying.pop(call, b""):
            _link(file, content)
        return stream


def _is_new_version_file(file: Any, writer: Any) -> bool:
    if not _has_version_placeholder() or ".egg-info" in str(file):
        return False
    is_back_end = str(writer.f_globals.get("__name__")).startswith((*_SCM, "hatchling.version"))
    return bool(is_back_end or _passing_lines(writer)) and os.stat(file)[3] == 1


def _passing_lines(frame: Any) -> list[str]:
    """The lines on which the frame's script may ask for the version."""
    script = str(frame.f_globals.get("__file__"))
    if not (script.endswith("setup.py") and os.path.exists(_PASSING)):
        return []
    with _open(_PASSING) as stream:
        path, *lines = stream.read().split("\0")
    return lines if os.path.realpath(script) == path else []


def _has_version_placeholder() -> bool:
    return os.environb.get(_VARIABLES[0].encode(), b"").startswith(_VERSION_START.encode())


def _note_version_read() -> None:
    """End the build at once, unless it is a back end that wants the version."""
    frame = sys._getframe(2)
    while True:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        top = module.partition(".")[0]
        is_relay = top in (*_RELAYS, __name__) or (top in _BACK_ENDS and function in _GETTERS)
        if not (is_relay and frame.f_back):
            break
        frame = frame.f_back
    # Only a back end that is loaded by now gets its metadata watched.
    if str(frame.f_lineno) in _passing_lines(frame) and sys.modules.keys() & _KEEPERS.keys():
        return
    # `setup.py --version` and `hatchling version` print it for another program.
    if top not in _BACK_ENDS or function == "handle_display_options" or ".cli" in module:
        _mark(_VERSION.encode())
        os._exit(1)


class _WatchedVersion:
    """Stands for the attribute `version` of a back end's metadata, which may be a property."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __get__(self, holder: Any, kind: Any = None) -> Any:
        if holder is None:
            return self
        _note_version_read()
        return self._own.__get__(holder, kind) if self._own else vars(holder).get("version")

    def __set__(self, holder: Any, value: Any) -> None:
        vars(holder)["version"] = value


class _WatchedVariables(type(os.environ)):  # type: ignore[misc]
    """The class of `os.environ`. A copy of all variables, as for a new process, is no read."""

    # Each name as the very object that a listing yields, which no other code can spell.
    _listed = tuple(name.encode().decode() for name in _VARIABLES)

    def __iter__(self) -> Iterator[str]:
        for name in super().__iter__():
            yield self._listed[_VARIABLES.index(name)] if name in _VARIABLES else name

    def __getitem__(self, name: str) -> Any:
        if name in _VARIABLES and not any(name is each for each in self._listed):
            _note_version_read()
            _open(_TOLD, "wb").close()
            for module, keeper in _KEEPERS.items():
                kind = getattr(sys.modules.get(module), keeper, None)
                if kind and not isinstance(own := vars(kind).get("version"), _WatchedVersion):
                    kind.version = _WatchedVersion(own)
        return super().__getitem__(name)


def _watch_version(sources: str, project: str) -> None:
    """Mark the version as read if a source names a way to it that cannot be watched."""
    import subprocess

    import version_flow

    search = ["grep", "-rlIZE", f"{_UNWATCHED}|{_GENERATED}", "--exclude-dir=.git*"]
    search += [f"--exclude={pattern}" for pattern in _NOT_RUN]
    done = subprocess.run([*search, sources], stdout=subprocess.PIPE)
    named = set(os.fsdecode(done.stdout).split("\0")) - {""}
    if os.path.isfile(script := os.path.realpath(f"{project}/setup.py")):
        with _open(script, "rb") as stream:
            lines = version_flow.lines_that_ask(stream.read(), _VARIABLES, _UNWATCHED)
        if lines is not None:
            named.discard(script)
            with _open(_PASSING, "w") as stream:
                stream.write("\0".join([script, *map(str, lines)]))
    if named or done.returncode > 1:
        _mark(_VERSION.encode())


def _size(status: os.stat_result) -> int:
    """st_size, which counts as a read: a build that uses the size depends on the content."""
    size = int(status[6])
    if len(_START) < size < _LARGEST and status[3] > 1 and not _copier_function()[0]:
        for entry in os.scandir(_LINKS):
            if entry.inode() == status[1]:
                os.utime(entry.path, ns=(_UNREAD * 10**9, status.st_mtime_ns))
    return size


def watch(root: str, project: str) -> dict[str, str]:
    """Start watching the placeholders below `root`. Pass the result to `found`."""
    import shutil
    import sysconfig

    os.mkdir(_LINKS)
    names = {}
    # This reads every source, so it comes before the placeholders' times are set.
    if _has_version_placeholder():
        names[_identity(_VERSION.encode())] = _VERSION
        _watch_version(os.path.dirname(root), project)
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
    if _has_version_placeholder():
        os.environ.__class__ = _WatchedVariables


def found(names: dict[str, str]) -> list[str]:
    """The placeholders that were read. On a disk that keeps no atime, that is all of them."""
    if not names:
        return []
    # A Python outside this environment, as under build isolation, is not watched.
    wheels = "".join(os.listdir(os.environ["KILN_OUT"])) if _VERSION in names.values() else ""
    if _VERSION_START in wheels and not os.path.exists(_TOLD):
        _mark(_VERSION.encode())
    with _open(trial := f"{_LINKS}/trial", "w+") as stream:
        stream.write("trial")
        stream.seek(0)
        os.utime(trial, (0, 1))
        stream.read()
    links = {each.name for each in os.scandir(_LINKS) if each.stat().st_atime >= _UNREAD}
    read = {name.partition("-")[0] for name in links}
    return sorted(name for key, name in names.items() if key in read or "trial" not in read)

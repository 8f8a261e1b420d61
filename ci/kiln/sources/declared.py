"""Reads the Python requirements that a source declares, without running any of its code."""

import posixpath
import re
import tarfile
import tomllib
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kiln.errors import InputError

PYPROJECT, METADATA = "pyproject.toml", "METADATA"
# Stands for a requirement's URL, which a lock does not hold.
DIRECT = "direct:"

_LARGEST = 1 << 20
_MOST_INCLUDES = 8
_LISTS = (".toml", ".txt", ".in", f".dist-info/{METADATA}")

# A path -> the text of that file, if there is one.
Read = Callable[[str], str | None]


def requirements(read: Read, file: str, subject: object) -> list[str]:
    """Returns the build requirements of a pyproject.toml, or those of a METADATA or text file."""
    try:
        if posixpath.basename(file) == PYPROJECT:
            lines = tomllib.loads(read(file) or "").get("build-system", {}).get("requires", [])
        elif file == METADATA:
            headers = (read(file) or "").replace("\r\n", "\n").partition("\n\n")[0]
            found = re.findall(r"(?mi)^Requires-Dist:(.*)", headers)
            lines = [line for line in found if not re.search(r"\bextra\s*==", line)]
        else:
            lines = list(_lines(read, file, 0))
        return sorted({_normal(line.strip()) for line in lines})
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"the requirements in {file} of {subject} cannot be read: {error}",
            "Fix that file, or choose another version of the source.",
        ) from None


def dependencies(read: Read, file: str, subject: object) -> list[str]:
    """Returns a pyproject.toml's `project.dependencies`."""
    try:
        lines = tomllib.loads(read(file) or "").get("project", {}).get("dependencies", [])
        return sorted(map(_normal, lines))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"the dependencies in {file} of {subject} cannot be read: {error}", "Fix that file."
        ) from None


def in_folder(folder: Path) -> Read:
    def read(name: str) -> str | None:
        file = folder / name
        return _text(file.read_bytes()) if file.is_file() else None

    return read


def in_archive(archive: Path, name: str) -> Read:
    """Reads an archive's lists of requirements.

    Paths start in its top folder if it has just one, and in a wheel's .dist-info.
    """
    try:
        files = dict(_members(archive))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{name} cannot be unpacked: {str(error).splitlines()[0]}", "Choose another release."
        ) from None
    if name.endswith(".whl"):
        folders = {m[1] for path in files if (m := re.match(r"([^/]*\.dist-info)/", path))}
    else:
        folders = {path.partition("/")[0] for path in files if path.strip(".")}
    top = f"{min(folders)}/" if len(folders) == 1 and any("/" in path for path in files) else ""
    return lambda path: _text(files[top + path]) if top + path in files else None


def file_in_archive(archive: Path, file: str) -> str | None:
    """Reads one file of any kind, at the archive's top or in its top folder."""

    def is_wanted(name: str) -> bool:
        return Path(file).parts in (Path(name).parts, Path(name).parts[1:])

    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            contents = list(map(zipped.read, filter(is_wanted, zipped.namelist())))
    else:
        with tarfile.open(archive) as tar:
            found = (
                tar.extractfile(each) for each in tar if each.isfile() and is_wanted(each.name)
            )
            contents = [stream.read() for stream in found if stream]
    return _text(b"".join(contents)) if contents else None


def _members(archive: Path) -> Iterator[tuple[str, bytes]]:
    """Yields every path, with the content of the files that may list requirements."""
    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.namelist():
                with zipped.open(entry) as stream:
                    yield entry, stream.read(_LARGEST) if entry.endswith(_LISTS) else b""
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            content = member.isfile() and member.name.endswith(_LISTS) and tar.extractfile(member)
            yield member.name.removeprefix("./"), content.read(_LARGEST) if content else b""


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig", errors="replace")


def _lines(read: Read, file: str, depth: int) -> Iterator[str]:
    if (text := read(file)) is None:
        raise ValueError(f"there is no {file}")
    if depth > _MOST_INCLUDES:
        raise ValueError(f"{file} includes itself")
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        line = re.sub(r"(^|\s)(#|--hash).*", "", line).strip()
        if found := re.fullmatch(r"(?:-r|--requirement)[\s=]*(\S+)", line):
            included = posixpath.normpath(posixpath.join(posixpath.dirname(file), found[1]))
            yield from _lines(read, included, depth + 1)
        # pip's other options name indices, which are this machine's to choose.
        elif line and not line.startswith("-"):
            yield line


def _normal(line: str) -> str:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        raise ValueError(f"{re.sub('://.*', '://...', line)!r} is no requirement") from None
    requirement.name = canonicalize_name(requirement.name)
    requirement.url = requirement.url and DIRECT
    return str(requirement)

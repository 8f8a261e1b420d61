"""Hashes, atomic writes, and the error for a full disk."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kiln.errors import KilnError, first_leaf

# 1980-01-01, the earliest time that a zip file can hold. It is the time inside every build.
EPOCH = 315532800
# From this size on, a file is worth the trouble of not copying or hashing it again.
LARGE = 1 << 20


class HashingWriter:
    """A stream that hashes what is written through it. It cannot seek."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._hash, self._size = write, hashlib.sha256(), 0

    def write(self, data: bytes) -> int:
        self._hash.update(data)
        self._write(data)
        self._size += len(data)
        return len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        pass

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()


def sha256_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def sha256_json(value: object) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()


def disk_full(error: BaseException, place: Path | None = None) -> KilnError | None:
    """The error to report if this one is a full disk. `place` is what was being written to."""
    if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return None
    # A copy names its source first, and a write to an open file names nothing.
    target = error.filename2 or error.filename or place
    subject = f"there is no room for {target}" if target else "a disk is full"
    return KilnError(f"{subject}: {error.strerror}", "Free some space there, and run this again.")


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Turn a full disk in the block into an error that names this place."""
    try:
        yield
    except Exception as raised:
        if error := disk_full(first_leaf(raised), place):
            raise error from raised
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing_to(path):
            yield temporary
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def own_folder(*names: str, inside: Path = Path()) -> Path:
    """A folder of kiln's in a project. It is no source, and git ignores it."""
    write_text(inside / ".kiln" / ".gitignore", "*\n")
    return Path(inside, ".kiln", *names)


def write_private(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, from its first byte on."""
    with replacing(path) as temporary:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(content)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file that nobody will change, or copy it where a link is not possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copy2(source, target)


def is_executable(path: Path) -> bool:
    """The owner's executable bit. Like git and wheels, kiln keeps nothing else of a mode."""
    return bool(path.stat().st_mode & 0o100)


def set_executable(path: Path, executable: bool) -> None:
    if is_executable(path) != executable:
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2 if executable else mode & ~0o111)


def link_files(source: Path, target: Path) -> Path:
    """Link or copy every file below one folder to another, and return that."""
    for file in filter(Path.is_file, source.rglob("*")):
        link_or_copy(file, target / file.relative_to(source))
    return target

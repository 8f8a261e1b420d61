"""Stores a wheel as its difference from another entry's wheel, which has the same libraries."""

import uuid
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from pydantic import BaseModel

from kiln.files import HashingWriter
from kiln.store.protocol import Entry, Record
from kiln.wheels.rewrite import data_offset

_FILE = "wheel.delta"
_SMALLEST_MEMBER, _LEAST_SAVED = 1 << 16, 8 << 20


class Delta(BaseModel):
    # The key and the files of the entry that it refers to.
    base: str
    base_files: dict[str, str]
    # Those of the entry that it stands for.
    files: dict[str, str]
    size: int
    # So many bytes of the delta's own file, and then the start and size of a part of the base.
    parts: list[tuple[int, int, int]]

    @classmethod
    def of(cls, record: Record) -> "Delta | None":
        return cls.model_validate(record.report["delta"]) if "delta" in record.report else None

    def whole(self, record: Record) -> Record:
        report = {name: value for name, value in record.report.items() if name != "delta"}
        return record.model_copy(update={"files": self.files, "size": self.size, "report": report})

    def apply(self, stored: Entry, base: Entry, scratch: Path) -> tuple[Entry, dict[str, str]]:
        """The whole entry, and the hash that its wheel came out with."""
        (name,), (other,), folder = self.files, base.record.files, scratch / uuid.uuid4().hex
        (folder / name).parent.mkdir(parents=True)
        with (
            (stored.folder / _FILE).open("rb") as own,
            (base.folder / other).open("rb") as shared,
            (folder / name).open("wb") as file,
        ):
            target = HashingWriter(file.write)
            for own_size, start, size in self.parts:
                _copy(own, own_size, target)
                shared.seek(start)
                _copy(shared, size, target)
        return Entry(self.whole(stored.record), folder), {name: target.sha256}


def against(entry: Entry, key: str, base: Entry, scratch: Path) -> Entry | None:
    """An entry to store in place of `entry`, if that saves enough."""
    (name,), (other,) = entry.record.files, base.record.files
    ours, theirs = _members(entry.folder / name), _members(base.folder / other)
    shared = sorted((ours[m], theirs[m], m[-1]) for m in ours.keys() & theirs.keys())
    if sum(size for *_, size in shared) < _LEAST_SAVED:
        return None
    (folder := scratch / uuid.uuid4().hex).mkdir()
    parts = []
    with (entry.folder / name).open("rb") as wheel, (folder / _FILE).open("wb") as file:
        target = HashingWriter(file.write)
        for here, there, size in (*shared, (entry.record.size, 0, 0)):
            parts.append((here - wheel.tell(), there, size))
            _copy(wheel, here - wheel.tell(), target)
            wheel.seek(here + size)
    record = entry.record
    delta = Delta(
        base=key, base_files=base.record.files, files=record.files, size=record.size, parts=parts
    )
    record = record.model_copy(update={"report": record.report | {"delta": delta.model_dump()}})
    return Entry(record.of(folder, {_FILE: target.sha256}), folder)


def _members(wheel: Path) -> dict[tuple[str, int, int], int]:
    with ZipFile(wheel) as archive:
        large = [each for each in archive.infolist() if each.compress_size >= _SMALLEST_MEMBER]
        return {(m.filename, m.CRC, m.compress_size): data_offset(archive, m) for m in large}


def _copy(source: IO[bytes], size: int, target: HashingWriter) -> None:
    for start in range(0, size, 1 << 20):
        target.write(source.read(min(1 << 20, size - start)))

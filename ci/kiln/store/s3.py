"""A store in S3: v1/KEY holds each file under its hash, and then entry.json, which commits them."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.errors import InputError, ServiceError
from kiln.s3 import client, transfers
from kiln.s3.location import S3Location
from kiln.s3.transfers import ConditionalWriter
from kiln.store.protocol import LAYOUT, RECORD, DamagedEntryError, Entry, Record

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import ObjectTypeDef

_DELETES_AT_ONCE = 4
_WRITABLE = "writable"


class S3Store:
    def __init__(self, place: S3Location) -> None:
        self._place = place
        self._bucket = place.bucket
        self._top = f"{place.prefix}{LAYOUT}/"
        self._client = client.open_client(place)
        self._writer = ConditionalWriter(self._client, place, f"{self._top}notes/{_WRITABLE}")

    @property
    def location(self) -> str:
        return str(self._place)

    def check_writable(self) -> None:
        if self._place.anonymous:
            raise InputError(
                f"the store {self.location} is anonymous, so it cannot be written to",
                "Name it with --read-store.",
            )
        self.write_note(_WRITABLE, b"")
        self._writer.probe("IfNoneMatch")

    def record(self, key: str) -> Record | None:
        content = self._read(f"{key}/{RECORD}")
        return None if content is None else Record.parse(content, self.location, key)

    def fetch(self, key: str, record: Record, scratch: Path) -> Entry:
        folder = scratch / uuid.uuid4().hex
        blobs = {folder / name: f"{self._top}{key}/{sha}" for name, sha in record.files.items()}
        try:
            with client.translating(self._place):
                transfers.download(self._client, self._bucket, blobs)
        except transfers.MissingObjectError as error:
            name = next(name for name in record.files if blobs[folder / name] == error.key)
            raise DamagedEntryError(self.location, key, f"{name} is missing") from error
        record.verify(folder, self.location, key)
        return Entry(record, folder)

    def put(self, key: str, entry: Entry) -> bool:
        # Racing builds write other bytes under other names, so no entry can be a mix.
        top, content = f"{self._top}{key}/", entry.record.dump().encode()
        blobs = {top + sha256: entry.folder / name for name, sha256 in entry.record.files.items()}
        try:
            with client.translating(self._place):
                transfers.upload(self._client, self._bucket, blobs)
        except ServiceError:
            # The winner of a race aborts the uploads of the others.
            with suppress(ServiceError):
                if self._read(f"{key}/{RECORD}") is not None:
                    return False
            raise
        if won := self._writer.write(top + RECORD, content, None, ContentType="application/json"):
            self._sweep(key, entry.record)
        return won

    def discard(self, key: str, is_needed: Callable[[], bool] | None = None) -> bool:
        name = f"{self._top}{key}/{RECORD}"
        blobs = {each["Key"] for each in self._list(f"{key}/")} - {name}
        content = self._read(f"{key}/{RECORD}")
        # The record goes first, so that a reader sees a miss and never half an entry.
        self._delete([name])
        if is_needed and is_needed():
            if content is not None:
                self._writer.write(name, content, None, ContentType="application/json")
            return False
        self._delete(blobs)
        return True

    def keys(self) -> Iterator[str]:
        for key, objects in self._by_key():
            if RECORD in objects:
                yield key

    def leftovers(self, before: datetime, *, delete: bool) -> int:
        size = 0
        for key, objects in self._by_key():
            with suppress(DamagedEntryError):
                record = self.record(key) if RECORD in objects else None
                used = {RECORD, *record.files.values()} if record else set()
                stale = [
                    o for n, o in objects.items() if n not in used and o["LastModified"] < before
                ]
                size += sum(each["Size"] for each in stale)
                if delete:
                    self._delete(each["Key"] for each in stale)
        with client.translating(self._place):
            for begun in transfers.unfinished(self._client, self._bucket, self._top):
                uploaded, last = transfers.progress_of(self._client, self._bucket, begun)
                if last and last < before:
                    size += uploaded
                    if delete:
                        transfers.abort(self._client, self._bucket, begun)
        return size

    def notes(self) -> list[str]:
        return [each["Key"].rpartition("/")[2] for each in self._list("notes/")]

    def read_note(self, name: str) -> bytes | None:
        return self._read(f"notes/{name}")

    def write_note(self, name: str, content: bytes) -> None:
        with client.translating(self._place):
            self._client.put_object(
                Bucket=self._bucket, Key=f"{self._top}notes/{name}", Body=content
            )

    def discard_note(self, name: str) -> None:
        self._delete([f"{self._top}notes/{name}"])

    def _sweep(self, key: str, record: Record) -> None:
        """Once an entry is there, what killed or racing builds uploaded for it is of no use."""
        used = {f"{self._top}{key}/{name}" for name in (RECORD, *record.files.values())}
        with suppress(ServiceError), client.translating(self._place):
            for begun in transfers.unfinished(self._client, self._bucket, f"{self._top}{key}/"):
                transfers.abort(self._client, self._bucket, begun)
            # Without conditions, a racing build's record may yet replace this one.
            if self._writer.is_honoured("IfNoneMatch"):
                self._delete({each["Key"] for each in self._list(f"{key}/")} - used)

    def _read(self, name: str) -> bytes | None:
        found = client.read_object(self._client, self._place, self._top + name)
        return found[0] if found else None

    def _list(self, prefix: str) -> Iterator["ObjectTypeDef"]:
        return client.list_objects(self._client, self._place, self._top + prefix)

    def _by_key(self) -> Iterator[tuple[str, dict[str, "ObjectTypeDef"]]]:
        named = (
            (each["Key"].removeprefix(self._top).partition("/"), each) for each in self._list("")
        )
        for key, group in groupby(named, key=lambda pair: pair[0][0]):
            if re.fullmatch("[0-9a-f]{64}", key):
                yield key, {parts[2]: each for parts, each in group}

    def _delete(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            self._client.delete_object(Bucket=self._bucket, Key=name)

        with client.translating(self._place), ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
            list(pool.map(delete, names))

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

from botocore.exceptions import ClientError

from kiln.errors import InputError
from kiln.store import aws
from kiln.store.location import S3Location
from kiln.store.protocol import LAYOUT, RECORD, DamagedEntryError, Entry, Record

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import ObjectTypeDef

_FILES_AT_ONCE = 4


class S3Store:
    def __init__(self, place: S3Location) -> None:
        self._place = place
        self._bucket = place.bucket
        self._top = f"{place.prefix}{LAYOUT}/"
        self._client = aws.client(place)

    @property
    def location(self) -> str:
        return str(self._place)

    def check_writable(self) -> None:
        if self._place.anonymous:
            raise InputError(
                f"the store {self.location} is anonymous, so it cannot be written to",
                "Name it with --read-store.",
            )
        self.write_note("writable", b"")

    def record(self, key: str) -> Record | None:
        content = self._read(f"{key}/{RECORD}")
        return None if content is None else Record.parse(content, self.location, key)

    def fetch(self, key: str, record: Record, scratch: Path) -> Entry:
        folder = scratch / uuid.uuid4().hex

        def download(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            blob = f"{self._top}{key}/{record.files[name]}"
            try:
                self._client.download_file(
                    self._bucket, blob, str(folder / name), Config=aws.TRANSFER
                )
            except ClientError as error:
                if aws.code_of(error) in aws.MISSING:
                    raise DamagedEntryError(self.location, key, f"{name} is missing") from error
                raise

        self._each(download, record.files)
        record.verify(folder, self.location, key)
        return Entry(record, folder)

    def put(self, key: str, entry: Entry) -> bool:
        # Racing builds write other bytes under other names, so no entry can be a mix.
        paths = {sha256: entry.folder / name for name, sha256 in entry.record.files.items()}

        def upload(sha256: str) -> None:
            blob = f"{self._top}{key}/{sha256}"
            self._client.upload_file(str(paths[sha256]), self._bucket, blob, Config=aws.TRANSFER)

        self._each(upload, paths)
        with aws.translating(self._place):
            try:
                self._client.put_object(
                    Bucket=self._bucket,
                    Key=f"{self._top}{key}/{RECORD}",
                    Body=entry.record.model_dump_json(indent=1),
                    ContentType="application/json",
                    IfNoneMatch="*",
                )
            except ClientError as error:
                if aws.code_of(error) not in aws.LOST_THE_RACE:
                    raise
                return False
        return True

    def discard(self, key: str) -> None:
        # The record goes first, so that a reader sees a miss and never half an entry.
        self._delete([f"{self._top}{key}/{RECORD}"])
        self._delete([each["Key"] for each in self._list(f"{key}/")])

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
        return size

    def notes(self) -> list[str]:
        return [each["Key"].rpartition("/")[2] for each in self._list("notes/")]

    def read_note(self, name: str) -> bytes | None:
        return self._read(f"notes/{name}")

    def write_note(self, name: str, content: bytes) -> None:
        with aws.translating(self._place):
            self._client.put_object(
                Bucket=self._bucket, Key=f"{self._top}notes/{name}", Body=content
            )

    def _read(self, name: str) -> bytes | None:
        found = aws.read(self._client, self._place, self._top + name)
        return found[0] if found else None

    def _list(self, prefix: str) -> Iterator["ObjectTypeDef"]:
        return aws.objects(self._client, self._place, self._top + prefix)

    def _by_key(self) -> Iterator[tuple[str, dict[str, "ObjectTypeDef"]]]:
        named = (
            (each["Key"].removeprefix(self._top).partition("/"), each) for each in self._list("")
        )
        for key, group in groupby(named, key=lambda pair: pair[0][0]):
            if re.fullmatch("[0-9a-f]{64}", key):
                yield key, {parts[2]: each for parts, each in group}

    def _delete(self, names: Iterable[str]) -> None:
        self._each(lambda name: self._client.delete_object(Bucket=self._bucket, Key=name), names)

    def _each(self, action: Callable[[str], object], names: Iterable[str]) -> None:
        with aws.translating(self._place), ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(action, names))

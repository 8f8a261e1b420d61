"""An index in S3."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from botocore.exceptions import ClientError

from kiln.errors import ServiceError
from kiln.masking import without_login
from kiln.release.index.storage import StoredFile, missing
from kiln.s3 import client, transfers
from kiln.s3.location import S3Location
from kiln.s3.transfers import UNKNOWN_CONDITION, UNMET_CONDITION, ConditionalWriter

_PROBE = "_probe/"
_CONDITIONS_PROBE = "_probe.txt"
_HTML = "text/html; charset=utf-8"
_TYPES = {
    ".html": _HTML,
    ".json": "application/json",
    ".metadata": "text/plain; charset=utf-8",
    ".whl": "application/octet-stream",
}


class S3Storage:
    def __init__(self, place: S3Location) -> None:
        self._place = place
        self._client = client.open_client(place)
        self.location = str(place)
        self._writer = ConditionalWriter(self._client, place, place.prefix + _CONDITIONS_PROBE)

    @cached_property
    def url(self) -> str:
        """The bucket's address in its own region, which is the only one where AWS serves it."""
        place = self._place
        s3 = self._client if place.endpoint else client.open_client(client.located(place))
        server = without_login(s3.meta.endpoint_url).removesuffix("/")
        return f"{server}/{place.bucket}/{quote(place.prefix)}"

    @cached_property
    def needs_folder_pages(self) -> bool:
        """Whether the server keeps a key that ends in a slash. Some make a folder of it."""

        def is_kept() -> bool:
            return (held := self.read(_PROBE)) is not None and held.content == b"kiln"

        if is_kept():
            return True
        with client.translating(self._place):
            self._client.put_object(**self._at(_PROBE), Body=b"kiln")
        return is_kept()

    def read(self, name: str) -> StoredFile | None:
        found = client.read_object(self._client, self._place, self._place.prefix + name)
        return StoredFile(*found) if found else None

    def fetch(self, name: str, copy: Path) -> Path:
        try:
            with client.translating(self._place):
                transfers.download(
                    self._client, self._place.bucket, {copy: self._place.prefix + name}
                )
        except transfers.MissingObjectError:
            raise missing(self, name) from None
        return copy

    def swap(self, name: str, content: bytes, seen: StoredFile | None) -> bool:
        headers = {"ContentType": _type_of(name), "CacheControl": "no-store"}
        etag = seen.mark if seen else None
        self._writer.probe("IfMatch" if seen else "IfNoneMatch")
        return self._writer.write(self._place.prefix + name, content, etag, **headers)

    def add(self, name: str, content: Path | bytes) -> None:
        options: dict[str, Any] = {"CacheControl": "max-age=31536000, immutable"}
        options["ContentType"] = _type_of(name)
        if self._holds(name):
            return
        if isinstance(content, Path):
            self._upload(name, content, options)
            return
        with client.translating(self._place):
            self._client.put_object(**self._at(name) | options, Body=content)

    def _upload(self, name: str, file: Path, headers: dict[str, str]) -> None:
        bucket, key = self._place.bucket, self._place.prefix + name
        try:
            with client.translating(self._place):
                transfers.upload(self._client, bucket, {key: file}, **headers)
        except ServiceError:
            # Another publisher may have finished first, and aborted this upload as below.
            if not self._holds(name):
                raise
        if file.stat().st_size >= client.TRANSFER.multipart_threshold:
            with suppress(ServiceError), client.translating(self._place):
                for begun in transfers.unfinished(self._client, bucket, key):
                    transfers.abort(self._client, bucket, begun)

    def _holds(self, name: str) -> bool:
        with client.translating(self._place):
            try:
                self._client.head_object(**self._at(name))
            except ClientError as error:
                if client.code_of(error) not in client.MISSING:
                    raise
                return False
        return True

    def names(self) -> dict[str, float]:
        prefix = self._place.prefix
        return {
            each["Key"].removeprefix(prefix): each["LastModified"].timestamp()
            for each in client.list_objects(self._client, self._place, prefix)
        }

    def delete(self, name: str, seen: StoredFile | None = None) -> None:
        condition: dict[str, Any] = {"IfMatch": seen.mark} if seen else {}
        with client.translating(self._place):
            try:
                self._client.delete_object(**self._at(name) | condition)
            except ClientError as error:
                if seen and client.code_of(error) in UNKNOWN_CONDITION:
                    self._client.delete_object(**self._at(name))
                elif client.code_of(error) not in UNMET_CONDITION:
                    raise

    def _at(self, name: str) -> dict[str, Any]:
        return {"Bucket": self._place.bucket, "Key": self._place.prefix + name}


def _type_of(name: str) -> str:
    if name.endswith("index.json"):
        return "application/vnd.pypi.simple.v1+json"
    return _HTML if name.endswith("/") else _TYPES[PurePosixPath(name).suffix]

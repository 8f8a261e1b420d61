"""An index in S3."""

from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from botocore.exceptions import ClientError

from kiln.release.index.storage import StoredFile
from kiln.store import aws
from kiln.store.location import S3Location

_PROBE = "_probe/"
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
        self._client = aws.client(place)
        self.location = str(place)
        endpoint = self._client.meta.endpoint_url.removesuffix("/")
        self.url = f"{endpoint}/{place.bucket}/{quote(place.prefix)}"

    @cached_property
    def needs_folder_pages(self) -> bool:
        """Some servers make a folder of such a key, and drop its body."""

        def is_kept() -> bool:
            return (held := self.read(_PROBE)) is not None and held.content == b"kiln"

        if is_kept():
            return True
        with aws.translating(self._place):
            self._client.put_object(**self._at(_PROBE), Body=b"kiln")
        return is_kept()

    def read(self, name: str) -> StoredFile | None:
        found = aws.read(self._client, self._place, self._place.prefix + name)
        return StoredFile(*found) if found else None

    def swap(self, name: str, content: bytes, seen: StoredFile | None) -> bool:
        options: dict[str, Any] = {"IfMatch": seen.mark} if seen else {"IfNoneMatch": "*"}
        options |= {"ContentType": _type_of(name), "CacheControl": "no-store"}
        with aws.translating(self._place):
            try:
                self._client.put_object(**self._at(name) | options, Body=content)
            except ClientError as error:
                if aws.code_of(error) not in (*aws.LOST_THE_RACE, *aws.MISSING):
                    raise
                return False
        return True

    def add(self, name: str, content: Path | bytes) -> None:
        options: dict[str, Any] = {"CacheControl": "max-age=31536000, immutable"}
        options["ContentType"] = _type_of(name)
        with aws.translating(self._place):
            try:
                self._client.head_object(**self._at(name))
                return
            except ClientError as error:
                if aws.code_of(error) not in aws.MISSING:
                    raise
            if isinstance(content, bytes):
                self._client.put_object(**self._at(name) | options, Body=content)
            else:
                self._client.upload_file(
                    str(content), **self._at(name), ExtraArgs=options, Config=aws.TRANSFER
                )

    def names(self) -> dict[str, float]:
        prefix = self._place.prefix
        return {
            each["Key"].removeprefix(prefix): each["LastModified"].timestamp()
            for each in aws.objects(self._client, self._place, prefix)
        }

    def delete(self, name: str) -> None:
        with aws.translating(self._place):
            self._client.delete_object(**self._at(name))

    def _at(self, name: str) -> dict[str, Any]:
        return {"Bucket": self._place.bucket, "Key": self._place.prefix + name}


def _type_of(name: str) -> str:
    if name.endswith("index.json"):
        return "application/vnd.pypi.simple.v1+json"
    return _HTML if name.endswith("/") else _TYPES[PurePosixPath(name).suffix]

"""Uploads and downloads in parallel parts, which an interrupt ends, and conditional writes."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyio import from_thread
from botocore.exceptions import ClientError
from s3transfer.futures import TransferFuture
from s3transfer.manager import TransferManager
from s3transfer.subscribers import BaseSubscriber

from kiln.s3 import client
from kiln.s3.location import S3Location

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import MultipartUploadTypeDef


UNKNOWN_CONDITION = ("NotImplemented", "501", "InvalidArgument")
UNMET_CONDITION = (*client.LOST_THE_RACE, *client.MISSING, "412")
# The ETag of no object.
_NEVER = f'"{"0" * 32}"'


class MissingObjectError(Exception):
    def __init__(self, key: str) -> None:
        self.key = key


def upload(s3: "S3Client", bucket: str, files: Mapping[str, Path], **headers: str) -> None:
    with _transferring(s3) as (manager, started):
        for key, path in files.items():
            started.append(end := _End())
            end.future = manager.upload(str(path), bucket, key, headers, [end])
        for end in started:
            end.wait()


def download(s3: "S3Client", bucket: str, files: Mapping[Path, str]) -> None:
    """Downloads to paths. With a stream that cannot seek, s3transfer 0.19 hangs at part 11."""
    with _transferring(s3) as (manager, started):
        for path, key in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            started.append(end := _End())
            end.future = manager.download(bucket, key, str(path), subscribers=[end])
        for end, key in zip(started, files.values(), strict=True):
            try:
                end.wait()
            except ClientError as error:
                if client.code_of(error) in (*client.MISSING, "InvalidObjectState"):
                    raise MissingObjectError(key) from error
                raise


def unfinished(s3: "S3Client", bucket: str, prefix: str) -> list["MultipartUploadTypeDef"]:
    """The multipart uploads that were never completed. A listing of objects omits them."""
    try:
        pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix)
        return [each for page in pages for each in page.get("Uploads", [])]
    except ClientError as error:
        # Listing them takes a permission that the credentials may lack.
        if client.code_of(error) not in ("AccessDenied", "NotImplemented"):
            raise
        return []


def progress_of(
    s3: "S3Client", bucket: str, begun: "MultipartUploadTypeDef"
) -> tuple[int, datetime | None]:
    """The bytes of an unfinished upload, and when it last grew, if the server says."""
    parts = []
    with suppress(ClientError):
        pages = s3.get_paginator("list_parts").paginate(**_naming(bucket, begun))
        parts = [part for page in pages for part in page.get("Parts", [])]
    times = [begun.get("Initiated"), *(part.get("LastModified") for part in parts)]
    return sum(part["Size"] for part in parts), max(filter(None, times), default=None)


def abort(s3: "S3Client", bucket: str, begun: "MultipartUploadTypeDef") -> None:
    with suppress(s3.exceptions.NoSuchUpload):
        s3.abort_multipart_upload(**_naming(bucket, begun))


def _naming(bucket: str, begun: "MultipartUploadTypeDef") -> dict[str, Any]:
    return {"Bucket": bucket, "Key": begun["Key"], "UploadId": begun["UploadId"]}


class _End(BaseSubscriber):
    """Lets a thread wait for one transfer, and still notice that its task was cancelled."""

    future: TransferFuture | None = None

    def __init__(self) -> None:
        self._reached = threading.Event()

    def on_done(self, future: TransferFuture, **_: Any) -> None:
        self._reached.set()

    def wait(self) -> None:
        while not self._reached.wait(0.2):
            # Raises where the task that waits for this thread was cancelled, if there is one.
            with suppress(RuntimeError):
                from_thread.check_cancelled()
        assert self.future is not None
        self.future.result()


@contextmanager
def _transferring(s3: "S3Client") -> Iterator[tuple[TransferManager, list[_End]]]:
    manager, started = TransferManager(s3, client.TRANSFER), list[_End]()
    try:
        yield manager, started
    except BaseException as error:
        for end in started:
            if end.future:
                end.future.cancel()
        # After an interrupt, do not wait for a part that the server has not answered.
        if isinstance(error, Exception):
            manager.shutdown()
        raise
    manager.shutdown()


class ConditionalWriter:
    """Writes an object only if nobody else wrote it first.

    Some servers, such as Google Cloud Storage, ignore the condition. There it reads before and
    after each write instead.
    """

    def __init__(self, s3: "S3Client", place: S3Location, probe_key: str) -> None:
        self._s3, self._place, self._probe_key = s3, place, probe_key
        self._honoured: dict[str, bool] = {}
        self._lock = threading.Lock()

    def write(self, key: str, content: bytes, etag: str | None, **headers: Any) -> bool:
        """Write if the object has that ETag, or with no ETag if it is absent. Says if it wrote."""
        name, value = ("IfNoneMatch", "*") if etag is None else ("IfMatch", etag)
        with client.translating(self._place):
            if self.is_honoured(name):
                return self._put(key, content, **headers, **{name: value})
            held = client.read_object(self._s3, self._place, key)
            if (held[1] if held else None) != etag:
                return False
            self._put(key, content, **headers)
            held = client.read_object(self._s3, self._place, key)
            return held is not None and held[0] == content

    def is_honoured(self, condition: str) -> bool:
        """Until `probe` has found otherwise, the server is trusted."""
        return self._honoured.get(condition, True)

    def probe(self, condition: str) -> None:
        """Find out once whether the server honours a condition, by a write that it must refuse."""
        with self._lock, client.translating(self._place):
            if condition not in self._honoured:
                warned = not all(self._honoured.values())
                self._honoured[condition] = self._refuses(condition)
                if not (self._honoured[condition] or warned):
                    logging.getLogger(__name__).warning(
                        "warning: the server of %s does not honour conditional writes. Kiln reads "
                        "before and after each one instead, but of two writes in the same moment "
                        "one may replace the other.",
                        self._place,
                    )

    def _refuses(self, condition: str) -> bool:
        impossible = {condition: "*" if condition == "IfNoneMatch" else _NEVER}
        try:
            # The first may be the write that creates the object.
            return not all(self._put(self._probe_key, b"", **impossible) for _ in range(2))
        except ClientError as error:
            if client.code_of(error) not in UNKNOWN_CONDITION:
                raise
            return False

    def _put(self, key: str, content: bytes, **options: Any) -> bool:
        try:
            self._s3.put_object(Bucket=self._place.bucket, Key=key, Body=content, **options)
        except ClientError as error:
            if client.code_of(error) not in UNMET_CONDITION:
                raise
            return False
        return True

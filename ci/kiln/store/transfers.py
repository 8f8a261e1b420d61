"""Moves files to and from S3, several parts at a time, and stops when kiln is interrupted."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from anyio import from_thread
from botocore.exceptions import ClientError
from s3transfer.futures import TransferFuture
from s3transfer.manager import TransferManager
from s3transfer.subscribers import BaseSubscriber

from kiln.files import HashingWriter
from kiln.store import aws

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import MultipartUploadTypeDef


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


def download(s3: "S3Client", bucket: str, files: Mapping[Path, str]) -> dict[Path, str]:
    """Returns each file's hash. s3transfer orders the parts for a writer that cannot seek."""
    writers = {path: HashingWriter(partial(_append, path)) for path in files}
    with _transferring(s3) as (manager, started):
        for path, key in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
            started.append(end := _End())
            stream = cast(IO[bytes], writers[path])
            end.future = manager.download(bucket, key, stream, subscribers=[end])
        for end, key in zip(started, files.values(), strict=True):
            try:
                end.wait()
            except ClientError as error:
                if aws.code_of(error) in (*aws.MISSING, "InvalidObjectState"):
                    raise MissingObjectError(key) from error
                raise
    return {path: writer.sha256 for path, writer in writers.items()}


def _append(path: Path, data: bytes) -> None:
    """An entry may have more files than a process can hold open."""
    with path.open("ab") as stream:
        stream.write(data)


def unfinished(s3: "S3Client", bucket: str, prefix: str) -> list["MultipartUploadTypeDef"]:
    """Uploads in parts that were begun and not ended. No listing of objects shows them."""
    try:
        pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix)
        return [each for page in pages for each in page.get("Uploads", [])]
    except ClientError as error:
        # Listing them is a right of its own, which a login need not have.
        if aws.code_of(error) not in ("AccessDenied", "NotImplemented"):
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
    """The end of one transfer."""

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
    manager, started = TransferManager(s3, aws.TRANSFER), list[_End]()
    try:
        yield manager, started
    except BaseException as error:
        for end in started:
            if end.future:
                end.future.cancel()
        # After an interrupt, nothing waits for a part that the server sits on.
        if isinstance(error, Exception):
            manager.shutdown()
        raise
    manager.shutdown()

"""Writes to S3 that hold only if nobody else wrote first, also where the server cannot check."""

import logging
import threading
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from kiln.store import aws
from kiln.store.location import S3Location

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

UNKNOWN_CONDITION = ("NotImplemented", "501", "InvalidArgument")
UNMET_CONDITION = (*aws.LOST_THE_RACE, *aws.MISSING, "412")
# The ETag of no object.
_NEVER = f'"{"0" * 32}"'


class ConditionalWriter:
    """Some servers, such as Google Cloud Storage, take a condition and write whatever it says."""

    def __init__(self, s3: "S3Client", place: S3Location, probe_key: str) -> None:
        self._s3, self._place, self._probe_key = s3, place, probe_key
        self._honoured: dict[str, bool] = {}
        self._lock = threading.Lock()

    def write(self, key: str, content: bytes, etag: str | None, **headers: Any) -> bool:
        """False unless the object has that ETag, or is absent where there is none."""
        name, value = ("IfNoneMatch", "*") if etag is None else ("IfMatch", etag)
        with aws.translating(self._place):
            if self.is_honoured(name):
                return self._put(key, content, **headers, **{name: value})
            held = aws.read(self._s3, self._place, key)
            if (held[1] if held else None) != etag:
                return False
            self._put(key, content, **headers)
            held = aws.read(self._s3, self._place, key)
            return held is not None and held[0] == content

    def is_honoured(self, condition: str) -> bool:
        """Until `probe` has found otherwise, the server is trusted."""
        return self._honoured.get(condition, True)

    def probe(self, condition: str) -> None:
        """Asks the server once, with a write that it must refuse."""
        with self._lock, aws.translating(self._place):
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
            if aws.code_of(error) not in UNKNOWN_CONDITION:
                raise
            return False

    def _put(self, key: str, content: bytes, **options: Any) -> bool:
        try:
            self._s3.put_object(Bucket=self._place.bucket, Key=key, Body=content, **options)
        except ClientError as error:
            if aws.code_of(error) not in UNMET_CONDITION:
                raise
            return False
        return True

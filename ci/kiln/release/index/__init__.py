"""A static wheel index, in a folder or in S3."""

from pathlib import Path

from kiln.release.index.storage import DirectoryStorage, IndexStorage


def open_storage(address: str) -> IndexStorage:
    if "://" not in address:
        return DirectoryStorage(Path(address))
    # These imports load boto3, which is slow.
    from kiln.release.index.s3 import S3Storage
    from kiln.s3.location import S3Location

    return S3Storage(S3Location.parse(address))

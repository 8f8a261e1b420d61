"""sccache's bucket: its variables, and requests that are signed with current credentials."""

import threading
from urllib.parse import quote

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import NoCredentialsError

from kiln.s3 import client
from kiln.s3.location import S3Location

_METHODS = ("GET", "HEAD", "PUT")
_SIGNATURE_SECONDS = 900


class SccacheBucket:
    def __init__(self, location: S3Location) -> None:
        self._place = client.located(location)
        self._client, self._credentials = client.connect(self._place)
        self._lock = threading.Lock()
        self.given: dict[str, str] = {}

    def env(self) -> dict[str, str]:
        """sccache's variables. An empty one would make it exit, so none is."""
        meta = self._client.meta
        env = {
            "SCCACHE_BUCKET": self._place.bucket,
            "SCCACHE_S3_KEY_PREFIX": self._place.prefix,
            "SCCACHE_REGION": meta.region_name,
            "SCCACHE_ENDPOINT": meta.endpoint_url,
            "SCCACHE_S3_USE_SSL": str(meta.endpoint_url.startswith("https:")).lower(),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        if self._place.anonymous:
            env["SCCACHE_S3_NO_CREDENTIALS"] = "true"
        else:
            env |= _variables(self._keys())
        return {name: value for name, value in env.items() if value}

    def sign(self, method: str, key: str) -> str | None:
        """An address that allows this one request, if it is one that sccache may make."""
        is_inside = key.startswith(self._place.prefix) and not {"", ".", ".."} & {*key.split("/")}
        if method not in _METHODS or not is_inside:
            return None
        meta = self._client.meta
        # boto3's own presigned addresses leave the region's endpoint for the global one.
        url = f"{meta.endpoint_url.removesuffix('/')}/{self._place.bucket}/{quote(key)}"
        request = AWSRequest(method, url)
        S3SigV4QueryAuth(self._keys(), "s3", meta.region_name, _SIGNATURE_SECONDS).add_auth(request)
        return request.url

    def _keys(self) -> ReadOnlyCredentials:
        with self._lock, client.translating(self._place):
            if self._credentials is None:
                raise NoCredentialsError
            keys = self._credentials.get_frozen_credentials()
            # A new dictionary, as another thread may be reading the old one.
            self.given = self.given | {value: name for name, value in _variables(keys).items()}
        return keys


def _variables(keys: ReadOnlyCredentials) -> dict[str, str]:
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    return {name: value for name, value in zip(names, keys, strict=False) if value}


def sccache_env(location: S3Location) -> dict[str, str]:
    """The variables that put sccache on S3, with the credentials of this moment."""
    return SccacheBucket(location).env()

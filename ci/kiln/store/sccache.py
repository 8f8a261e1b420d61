"""sccache's place in S3, and its access to that place as credentials are renewed."""

from botocore.exceptions import NoCredentialsError

from kiln.store import aws
from kiln.store.location import S3Location

_OPERATIONS = {"GET": "get_object", "HEAD": "head_object", "PUT": "put_object"}
_SIGNATURE_SECONDS = 900


class SccacheBucket:
    def __init__(self, location: S3Location) -> None:
        self._place = aws.located(location)
        self._client, self._credentials = aws.connect(self._place)
        # Every credential that was handed out, and the name of its variable.
        self.given: dict[str, str] = {}

    @property
    def can_renew(self) -> bool:
        """Nothing can change the variables of a running process."""
        return self._credentials is not None and self._credentials.method != "env"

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
        env |= {"SCCACHE_S3_NO_CREDENTIALS": "true"} if self._place.anonymous else self._login()
        return {name: value for name, value in env.items() if value}

    def sign(self, method: str, key: str) -> str | None:
        """An address that allows this one request, if it is one that sccache may make."""
        is_inside = key.startswith(self._place.prefix) and not {"", ".", ".."} & {*key.split("/")}
        if method not in _OPERATIONS or not is_inside:
            return None
        with aws.translating(self._place):
            place = {"Bucket": self._place.bucket, "Key": key}
            url = self._client.generate_presigned_url(
                _OPERATIONS[method], place, _SIGNATURE_SECONDS
            )
        self._login()
        return url

    def _login(self) -> dict[str, str]:
        with aws.translating(self._place):
            if self._credentials is None:
                raise NoCredentialsError
            keys = self._credentials.get_frozen_credentials()
        login = {
            "AWS_ACCESS_KEY_ID": keys.access_key or "",
            "AWS_SECRET_ACCESS_KEY": keys.secret_key or "",
            "AWS_SESSION_TOKEN": keys.token or "",
        }
        # A new dictionary, as another thread may be reading the old one.
        self.given = self.given | {value: name for name, value in login.items() if value}
        return login


def sccache_env(location: S3Location) -> dict[str, str]:
    """The variables that put sccache on S3, with the credentials of this moment."""
    return SccacheBucket(location).env()

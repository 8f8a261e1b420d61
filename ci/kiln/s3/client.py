"""boto3's clients, credentials and errors, as kiln uses them."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import (
    CredentialProvider,
    CredentialResolver,
    Credentials,
    ReadOnlyCredentials,
)
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConfigParseError,
    ConnectTimeoutError,
    CredentialRetrievalError,
    InvalidRegionError,
    NoCredentialsError,
    PartialCredentialsError,
    ProfileNotFound,
    ReadTimeoutError,
    SSOError,
    TokenRetrievalError,
)
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.session import Session, get_session
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
from urllib3.exceptions import HTTPError

from kiln.errors import InputError, KilnError, ServiceError
from kiln.s3.location import S3Location

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ObjectTypeDef


# How long a request may go without a byte, and how often it is sent.
TIMEOUT_SECONDS, ATTEMPTS = 30.0, 3
_TIMEOUTS = (ConnectTimeoutError, ReadTimeoutError)

# Parts are streamed from and to the disk, so memory does not grow with a file's size.
TRANSFER = TransferConfig(
    multipart_chunksize=16 << 20, max_concurrency=16, num_download_attempts=ATTEMPTS
)
# The first part of a download queues the others, so a full queue could block every worker.
TRANSFER.max_request_queue_size = 1 << 30
MISSING = ("NoSuchKey", "404")
LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict")

_DEFAULT_REGION = "us-east-1"
# Clients share it, because loading S3's API model is most of what a new client costs.
_MODELS = create_loader()
_CREDENTIALS = "Give boto3 credentials, as with AWS_PROFILE, or add ?anonymous to read without."
_BROKEN_ANSWERS = (HTTPError, ResponseParserError, RetriesExceededError, S3DownloadFailedError)

# boto3 renews the credentials of a role, SSO or a process, but reads these files only once.
_FILES = ("shared-credentials-file", "config-file")


def open_client(location: S3Location) -> "S3Client":
    """A client, which follows the bucket to its region if that is not the configured one."""
    return connect(location)[0]


def connect(location: S3Location) -> tuple["S3Client", Credentials | None]:
    """A client, and the credentials that it signs with."""
    with translating(location):
        session = _session(location)
        s3 = _client(session, location, TIMEOUT_SECONDS)
        _TimeoutWatch(s3, str(location))
        return s3, None if location.anonymous else session.get_credentials()


def located(location: S3Location) -> S3Location:
    """The location with a region: its own, or else the bucket's, or else the configured one."""
    if location.region:
        return location
    with translating(location):
        s3 = _client(_session(location), location, TIMEOUT_SECONDS / 6)
    told: list[str] = []

    def note(response_dict: dict[str, dict[str, str]] | None, **_: object) -> None:
        # S3 names the region even in a refusal or a redirect.
        told.append(
            response_dict["headers"].get("x-amz-bucket-region", "") if response_dict else ""
        )

    s3.meta.events.register("response-received.s3", note)
    # The first real request says what is wrong with the server or the login.
    with suppress(BotoCoreError, ClientError):
        s3.head_bucket(Bucket=location.bucket)
    return replace(location, region=next(filter(None, told), s3.meta.region_name))


def _session(location: S3Location) -> boto3.Session:
    core = get_session()
    core.register_component("data_loader", _MODELS)
    # AWS's other tools read this variable, and CI hosts set it. boto3 does not.
    region = location.region or os.environ.get("AWS_REGION") or None
    session = boto3.Session(botocore_session=core, region_name=region)
    _keep_current(core)
    return session


def _client(session: boto3.Session, location: S3Location, seconds: float) -> "S3Client":
    config = Config(
        signature_version=UNSIGNED if location.anonymous else "s3v4",
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        # This one also limits each wait while a request is sent.
        connect_timeout=seconds,
        read_timeout=seconds,
        max_pool_connections=32,
        # Kiln checks its own hashes, and many servers lack AWS's newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.client(
        "s3",
        endpoint_url=location.endpoint,
        region_name=session.region_name or _DEFAULT_REGION,
        config=config,
    )


def read_object(s3: "S3Client", location: S3Location, key: str) -> tuple[bytes, str] | None:
    """An object's content and ETag, if it exists."""
    with translating(location):
        try:
            response = s3.get_object(Bucket=location.bucket, Key=key)
        except ClientError as error:
            if code_of(error) in MISSING:
                return None
            raise
        return response["Body"].read(), response.get("ETag", "")


def list_objects(s3: "S3Client", location: S3Location, prefix: str) -> Iterator["ObjectTypeDef"]:
    with translating(location):
        pages = s3.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=location.bucket, Prefix=prefix):
            yield from page.get("Contents", [])


def code_of(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


@contextmanager
def translating(location: S3Location) -> Iterator[None]:
    """Turn boto3's errors in the block into kiln's."""
    try:
        yield
    except (NoCredentialsError, PartialCredentialsError, ProfileNotFound) as error:
        raise InputError(f"{location}: {error}", _CREDENTIALS) from error
    except (ConfigParseError, InvalidRegionError) as error:
        raise InputError(f"{location}: {error}", "Correct it.") from error
    except (CredentialRetrievalError, SSOError, TokenRetrievalError) as error:
        raise ServiceError(f"{location}: {error}", "Log in to AWS again.") from error
    except (ClientError, BotoCoreError, Boto3Error, *_BROKEN_ANSWERS) as error:
        # A managed upload wraps the server's answer.
        answer = error.__context__ if isinstance(error.__context__, ClientError) else error
        raise _translated(answer, location) from error


def _translated(error: BaseException, location: S3Location) -> KilnError:
    if isinstance(error, RetriesExceededError):
        error = error.last_exception
    cause = f"{location}: {error}"
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code_of(error) == "NoSuchBucket":
            return InputError(cause, "Create the bucket, or correct its name.")
        if status in (401, 403) or code_of(error) in ("ExpiredToken", "InvalidToken"):
            return ServiceError(
                cause,
                "Renew the credentials, and check their rights. Without s3:ListBucket, S3 answers "
                "a miss with this refusal.",
            )
    return ServiceError(cause, "Check the endpoint and your network, then try again.")


def _keep_current(session: Session) -> None:
    """Make a session read its credentials again before each request, so that they never expire."""
    chain = session.get_component("credential_provider")
    session.register_component("credential_provider", CredentialResolver([_Provider(chain)]))


class _Provider(CredentialProvider):
    METHOD = "kiln"

    def __init__(self, chain: CredentialResolver) -> None:
        self._chain = chain

    def load(self) -> Credentials | None:
        if (found := self._chain.load_credentials()) is None:
            return None
        file = self._chain.get_provider(found.method) if found.method in _FILES else None
        return _Current(found, file)


class _Current(Credentials):
    def __init__(self, found: Credentials, file: CredentialProvider | None) -> None:
        super().__init__("", "", method=found.method)
        self._found, self._file = found, file

    def get_frozen_credentials(self) -> ReadOnlyCredentials:
        if self._file:
            # While another program rewrites the file, it may hold nothing or half a login.
            with suppress(BotoCoreError):
                self._found = self._file.load() or self._found
        try:
            return self._found.get_frozen_credentials()
        except RuntimeError as error:
            # This is how boto3 says that renewed credentials have expired too.
            raise CredentialRetrievalError(provider=self.method, error_msg=error) from error


class _TimeoutWatch:
    """Warns of a server that does not answer, and gives up on it once for all requests.

    Otherwise every queued part and every clean-up would wait for its own timeouts.
    """

    def __init__(self, client: "S3Client", location: str) -> None:
        self._server = f"{location}: the S3 server at {client.meta.endpoint_url}"
        self._quiet_until = self._given_up_until = 0.0
        client.meta.events.register("response-received.s3", self._after_attempt)
        client.meta.events.register("after-call-error.s3", self._after_last_attempt)
        client.meta.events.register("before-send.s3", self._before_attempt)

    def _after_attempt(self, exception: Exception | None, **_: object) -> None:
        if not isinstance(exception, _TIMEOUTS):
            return
        is_new = time.monotonic() > self._quiet_until
        self._quiet_until = time.monotonic() + TIMEOUT_SECONDS * ATTEMPTS
        if is_new:
            logging.getLogger(__name__).warning("%s does not answer. Trying again.", self._server)

    def _after_last_attempt(self, exception: Exception, **_: object) -> None:
        if isinstance(exception, _TIMEOUTS):
            self._given_up_until = time.monotonic() + TIMEOUT_SECONDS * 2
            self._before_attempt()

    def _before_attempt(self, **_: object) -> None:
        if time.monotonic() < self._given_up_until:
            raise ServiceError(
                f"{self._server} gave no answer in {ATTEMPTS} tries",
                "Check the endpoint and your network, then try again.",
            )

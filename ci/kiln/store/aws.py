"""boto3's clients, credentials and errors, as kiln uses them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ProfileNotFound
from botocore.loaders import create_loader
from botocore.session import get_session

from kiln.errors import InputError, KilnError, ServiceError
from kiln.store.location import S3Location

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ObjectTypeDef

# Parts are streamed from and to the disk, so memory does not grow with a file's size.
TRANSFER = TransferConfig(multipart_chunksize=16 << 20, max_concurrency=8)
MISSING = ("NoSuchKey", "404")
LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict")

_DEFAULT_REGION = "us-east-1"
# Shared, as reading S3's description is most of what a new client costs.
_MODELS = create_loader()
_CREDENTIALS = "Give boto3 credentials, as with AWS_PROFILE, or add ?anonymous to read without."


def client(location: S3Location) -> "S3Client":
    config = Config(
        signature_version=UNSIGNED if location.anonymous else "s3v4",
        retries={"mode": "standard"},
        connect_timeout=10,
        max_pool_connections=32,
        # Kiln checks its own hashes, and many servers lack AWS's newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    with translating(location):
        core = get_session()
        core.register_component("data_loader", _MODELS)
        session = boto3.Session(botocore_session=core, region_name=location.region)
        return session.client(
            "s3",
            endpoint_url=location.endpoint,
            region_name=session.region_name or _DEFAULT_REGION,
            config=config,
        )


def sccache_env(location: S3Location) -> dict[str, str]:
    """The variables that put sccache on S3. An empty one would make it exit, so none is."""
    with translating(location):
        meta = client(location).meta
        env = {
            "SCCACHE_BUCKET": location.bucket,
            "SCCACHE_S3_KEY_PREFIX": location.prefix,
            "SCCACHE_REGION": meta.region_name,
            "SCCACHE_ENDPOINT": meta.endpoint_url,
            "SCCACHE_S3_USE_SSL": str(meta.endpoint_url.startswith("https:")).lower(),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        if location.anonymous:
            env["SCCACHE_S3_NO_CREDENTIALS"] = "true"
        elif credentials := boto3.Session().get_credentials():
            keys = credentials.get_frozen_credentials()
            env["AWS_ACCESS_KEY_ID"] = keys.access_key or ""
            env["AWS_SECRET_ACCESS_KEY"] = keys.secret_key or ""
            env["AWS_SESSION_TOKEN"] = keys.token or ""
        else:
            raise NoCredentialsError
    return {name: value for name, value in env.items() if value}


def read(s3: "S3Client", location: S3Location, key: str) -> tuple[bytes, str] | None:
    """An object's content and ETag, if it exists."""
    with translating(location):
        try:
            response = s3.get_object(Bucket=location.bucket, Key=key)
        except ClientError as error:
            if code_of(error) in MISSING:
                return None
            raise
        return response["Body"].read(), response.get("ETag", "")


def objects(s3: "S3Client", location: S3Location, prefix: str) -> Iterator["ObjectTypeDef"]:
    with translating(location):
        pages = s3.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=location.bucket, Prefix=prefix):
            yield from page.get("Contents", [])


def code_of(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


@contextmanager
def translating(location: S3Location) -> Iterator[None]:
    try:
        yield
    except (NoCredentialsError, ProfileNotFound) as error:
        raise InputError(f"{location}: {error}", _CREDENTIALS) from error
    except (ClientError, BotoCoreError, Boto3Error) as error:
        # A managed upload wraps the server's answer.
        answer = error.__context__ if isinstance(error.__context__, ClientError) else error
        raise _translated(answer, location) from error


def _translated(error: BaseException, location: S3Location) -> KilnError:
    cause = f"{location}: {error}"
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code_of(error) == "NoSuchBucket":
            return InputError(cause, "Create the bucket, or correct its name.")
        if status in (401, 403) or code_of(error) == "ExpiredToken":
            return ServiceError(
                cause,
                "Renew the credentials, and check their rights. Without s3:ListBucket, S3 answers "
                "a miss with this refusal.",
            )
    return ServiceError(cause, "Check the endpoint and your network, then try again.")

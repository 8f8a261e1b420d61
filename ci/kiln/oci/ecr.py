"""Logins, deletes and public listings for Amazon's registries, which need Amazon's own API."""

import base64
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kiln.errors import InputError, KilnError, ServiceError
from kiln.oci.reference import Login
from kiln.oci.session import KeptError, timeout

_PUBLIC = "public.ecr.aws"
_PRIVATE = re.compile(
    r"([0-9]{12})\.dkr[.-]ecr(?:-fips)?\.([a-z0-9-]+)\.(?:amazonaws\.com(?:\.cn)?|on\.aws)"
)
_REFUSED = ("AccessDenied", "UnrecognizedClient", "ExpiredToken", "RepositoryNotFound")


@dataclass(frozen=True)
class Ecr:
    registry: str
    region: str
    # The AWS account. The public registry's name has none.
    account: str | None

    @classmethod
    def of(cls, registry: str) -> "Ecr | None":
        if found := _PRIVATE.fullmatch(registry):
            return cls(registry, found[2], found[1])
        return cls(registry, "us-east-1", None) if registry == _PUBLIC else None

    def login(self) -> Login | None:
        try:
            with self._client() as client:
                grant = client.get_authorization_token()["authorizationData"]
        except KilnError:
            # The public registry needs no login for pulls.
            if self.account:
                raise
            return None
        return Login.decode((grant[0] if self.account else grant)["authorizationToken"])

    def public_tags(self, repository: str) -> list[str]:
        """The tags of a public repository, where the distribution API may not list them."""
        with self._client() as client:
            pages = client.get_paginator("describe_image_tags").paginate(**self._name(repository))
            return [each["imageTag"] for page in pages for each in page["imageTagDetails"]]

    def delete(self, repository: str, digest: str) -> None:
        with self._client() as client:
            images = [{"imageDigest": digest}]
            answer = client.batch_delete_image(**self._name(repository), imageIds=images)
        # ECR reports a refusal inside a response of status 200.
        for failure in answer.get("failures", []):
            if failure["failureCode"] != "ImageNotFound":
                raise KeptError(f"{self.registry}/{repository}", digest, failure["failureReason"])

    def _name(self, repository: str) -> dict[str, str]:
        if self.account:
            return {"registryId": self.account, "repositoryName": repository}
        # A public name starts with its registry's alias.
        return {"repositoryName": repository.partition("/")[2]}

    @contextmanager
    def _client(self) -> Iterator[Any]:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

        session: Any = boto3.Session
        limits = timeout()
        config = Config(
            retries={"mode": "standard", "total_max_attempts": 4},
            connect_timeout=limits.connect,
            read_timeout=(limits.read or 0) / 2,
        )
        try:
            service = "ecr" if self.account else "ecr-public"
            yield session(region_name=self.region).client(service, config=config)
        except (BotoCoreError, ClientError) as error:
            cause = f"{self.registry}: {error}"
            if isinstance(error, NoCredentialsError) or any(code in cause for code in _REFUSED):
                next_step = "Check the name, and give boto3 credentials with rights to it."
                raise InputError(cause, next_step) from error
            raise ServiceError(cause, "Check your network, then try again.") from error


def private_registries(text: str) -> set[str]:
    return {found[0] for found in _PRIVATE.finditer(text)}


def ecr_login(registry: str, stored: Login | None = None) -> Login | None:
    """The stored login, or for ECR a new one if that is missing or has expired."""
    if (ecr := Ecr.of(registry)) is None or (stored and not _has_expired(stored)):
        return stored
    return ecr.login()


def _has_expired(login: Login) -> bool:
    try:
        return bool(json.loads(base64.b64decode(login.password))["expiration"] < time.time() + 60)
    except (ValueError, KeyError, TypeError):
        return False

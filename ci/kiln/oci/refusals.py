"""What a registry's refusal means, and what the user can do about it."""

from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from kiln.errors import InputError, KilnError, ServiceError
from kiln.oci.reference import Reference
from kiln.oci.retries import BusyError, is_busy

Model = TypeVar("Model", bound=BaseModel)


class DeniedError(InputError):
    """There is no login, or it lacks the right."""


class HiddenError(DeniedError):
    """The repository is private or does not exist, and the registry does not say which."""


class RefusedError(KilnError):
    """The registry will not do this, whoever asks."""

    def __init__(self, cause: str, next_step: str, response: httpx.Response) -> None:
        super().__init__(cause, next_step)
        self.response = response


class ImmutableTagError(KilnError):
    def __init__(self, reference: Reference, held: str) -> None:
        super().__init__(
            f"{reference} is {held}, and the registry does not let that tag change",
            "Use another tag, or exempt this one from the repository's rule on immutable tags.",
        )


class KeptError(KilnError):
    """The registry keeps this one manifest, though it may delete others."""

    def __init__(self, repository: str, digest: str, reason: str) -> None:
        super().__init__(
            f"{repository} kept {digest}: {reason}", "Remove what refers to it, or pin its commit."
        )


def is_denial(response: httpx.Response) -> bool:
    # ECR Public answers an expired token with 400.
    if response.status_code == 400:
        return response.request.method == "HEAD" or '"DENIED"' in response.text
    return response.status_code in (401, 403)


def refusal(reference: Reference, response: httpx.Response) -> KilnError:
    status, method, text = response.status_code, response.request.method, response.text
    cause = f"{reference.name}: the registry answered {status} {text[:300]}".strip()
    if is_denial(response):
        return DeniedError(cause, f"Check the name, and log in: docker login {reference.registry}")
    if is_busy(response):
        busy = BusyError(cause, response)
        if "pull rate limit" in text:
            busy.next_step = "Wait some hours, or run docker login with an account that has more."
        return busy
    if method == "POST" and "NAME_UNKNOWN" in text:
        return InputError(cause, "Create the repository first: this registry makes none on a push.")
    if method == "DELETE":
        return RefusedError(cause, "Allow deletes in the registry's settings.", response)
    return RefusedError(cause, "Check that the repository exists and accepts OCI images.", response)


def parsed(model: type[Model], response: httpx.Response) -> Model:
    """An answer may have been cut short, or be a proxy's own page."""
    try:
        return model.model_validate_json(response.content)
    except ValidationError:
        raise ServiceError(
            f"the answer of {response.url.copy_with(query=None)} cannot be read",
            "Check the address and your proxy settings, then try again.",
        ) from None

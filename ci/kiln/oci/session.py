"""Sends one request to a repository, with its login, timeouts, retry policy and errors.

httpx takes long to import, and a build without a registry needs only this module's errors.
"""

from __future__ import annotations

import logging
import math
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from ssl import SSLError
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

import anyio
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, retry, retry_if_exception

from kiln.errors import InputError, KilnError, ServiceError
from kiln.oci.reference import DOCKER_HUB, REFRESH_TOKEN, Account, Login, Reference

if TYPE_CHECKING:
    import httpx

_TIMEOUT_VARIABLE = "KILN_REGISTRY_TIMEOUT"
FIRST_WAIT = 0.5
_LONGEST_WAIT = 60
_SILENT_TRIES = 2
# The option exists on Linux, but a Python built against an old glibc (conda's) lacks its name.
_NOTSENT_LOWAT: int = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
# The write timeout applies to each piece, so a piece must be small enough for a slow line.
_PIECE = 1 << 18

_log = logging.getLogger(__name__)
# Errors whose retries are used up. An enclosing transfer does not retry them again.
_given_up = WeakSet[BaseException]()
Model = TypeVar("Model", bound=BaseModel)
# Such as ("repository:acme/engine:pull,push",). A blob mount needs a scope for each repository.
_Scopes = tuple[str, ...]


class BusyError(ServiceError):
    """The service answered 429 or 5xx."""

    def __init__(self, cause: str, response: httpx.Response) -> None:
        super().__init__(cause, "Try again later.")
        asked = response.headers.get("Retry-After", "")
        self.seconds = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0


class SilentError(ServiceError):
    """The service accepted the connection, and then neither read nor wrote."""


class DeniedError(InputError):
    """There is no login, or the login lacks the permission."""


class HiddenError(DeniedError):
    """The repository is private or does not exist, and the registry does not say which."""


class RefusedError(KilnError):
    """The registry refuses the request, whatever the login."""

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
    """The registry refuses to delete this manifest, though it may delete others."""

    def __init__(self, repository: str, digest: str, reason: str) -> None:
        super().__init__(
            f"{repository} kept {digest}: {reason}", "Remove what refers to it, or pin its commit."
        )


@dataclass(frozen=True)
class Stream:
    """A body that is never whole in memory, and that can be read again."""

    size: int
    chunks: Callable[[], AsyncGenerator[bytes, None]]


Body = Stream | Path | bytes


class Parts:
    """Cuts a body into parts. A stream is read once, and its latest part is kept for a retry."""

    def __init__(self, body: Body) -> None:
        self.whole = _as_stream(body)
        self._body = body
        self._reading: AsyncGenerator[bytes, None] | None = None
        self._held = bytearray()
        # Where in the body the held bytes start.
        self._start = 0

    async def between(self, start: int, end: int) -> Stream:
        if not isinstance(self._body, Stream):
            return _part(self._body, start, end)
        if self._reading is None or start < self._start:
            await self.aclose()
            self._reading, self._held, self._start = self._body.chunks(), bytearray(), 0
        while True:
            passed = min(start - self._start, len(self._held))
            del self._held[:passed]
            self._start += passed
            if self._start + len(self._held) >= end:
                return _part(self._held, 0, end - start)
            reading, self._reading = self._reading, None
            if (more := await anext(reading, None)) is None:
                raise KilnError("a blob is shorter than its manifest says", "Push the image again.")
            # A stream that has failed is not read any further.
            self._reading = reading
            self._held += more

    async def aclose(self) -> None:
        if self._reading:
            await self._reading.aclose()


@dataclass(frozen=True, eq=False)
class _Grant:
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    login: Login | None = None
    renew_at: float = math.inf


_ANONYMOUS = _Grant()


class _Token(BaseModel):
    token: str | None = None
    access_token: str | None = None
    expires_in: float | None = None


class _Tokens:
    """Answers a registry's challenges, with the login itself or with a token for the scopes."""

    def __init__(self, client: httpx.AsyncClient, reference: Reference, account: Account) -> None:
        self._client = client
        self._reference = reference
        self._account = account
        # The token service's realm and name, once a challenge has named them.
        self._service: dict[str, str] = {}
        self._basic = _ANONYMOUS
        self._grants: dict[_Scopes, _Grant] = {}
        # What challenges have asked for, beside the scopes that kiln expected.
        self._challenged: dict[_Scopes, set[str]] = defaultdict(set)
        self._asking = anyio.Lock()

    @property
    def hides_repositories(self) -> bool:
        """Quay and Docker Hub answer 401 for a repository that does not exist."""
        is_quay = self._service.get("realm", "").endswith("/v2/auth")
        return is_quay or self._reference.registry == DOCKER_HUB

    async def grant(self, scopes: _Scopes) -> _Grant:
        async with self._asking:
            known = self._grants.get(scopes)
            if self._service and not (known and time.monotonic() < known.renew_at):
                self._grants[scopes] = await self._bearer(scopes)
            return self._grants.get(scopes, self._basic)

    async def replace(self, scopes: _Scopes, refused: _Grant, denial: httpx.Response) -> bool:
        """Get another grant. Returns False if another request has done so meanwhile."""
        async with self._asking:
            if self._grants.get(scopes, self._basic) is not refused:
                return False
            if refused.headers:
                await self._account.renew(refused.login)
            challenge = denial.headers.get("WWW-Authenticate", "")
            fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
            is_bearer = challenge.lower().startswith("bearer") and "realm" in fields
            if is_bearer:
                self._service = fields
                self._challenged[scopes].update(fields.get("scope", "").split())
            login = await self._account.login()
            # Harbor answers any refused token with a Basic challenge.
            wants_login = login and challenge and not is_bearer
            if self._service and not wants_login:
                self._grants[scopes] = await self._bearer(scopes)
            elif login:
                self._basic = _Grant({"Authorization": login.header}, login)
                if self._service:
                    self._grants[scopes] = self._basic
            return True

    async def _bearer(self, scopes: _Scopes) -> _Grant:
        asked, login = _merged([*scopes, *self._challenged[scopes]]), await self._account.login()
        response = await self._ask(asked, login)
        if response.is_error and not _is_busy(response) and await self._account.renew(login):
            response = await self._ask(asked, login := await self._account.login())
        if not response.is_success:
            raise refusal(self._reference, response)
        answer = parsed(_Token, response)
        headers = {"Authorization": f"Bearer {answer.token or answer.access_token}"}
        # The token is renewed early, so that no large body is sent only to be refused.
        return _Grant(headers, login, time.monotonic() + 0.8 * (answer.expires_in or 60))

    async def _ask(self, scopes: list[str], login: Login | None) -> httpx.Response:
        import httpx

        realm = self._service["realm"]
        service = {"service": self._service["service"]} if "service" in self._service else {}
        if login and login.username == REFRESH_TOKEN:
            form = {"grant_type": "refresh_token", "refresh_token": login.password}
            form |= {"client_id": "kiln", "scope": " ".join(scopes), **service}
            return await self._client.post(realm, data=form)
        url = httpx.URL(realm).copy_merge_params({"scope": scopes}).copy_merge_params(service)
        return await self._client.get(url, headers={"Authorization": login.header} if login else {})


class RepositorySession:
    def __init__(
        self, client: httpx.AsyncClient, origin: str, reference: Reference, account: Account
    ) -> None:
        import httpx

        self.reference = reference
        self._client = client
        self._url = httpx.URL(f"{origin}/v2/{reference.repository}/")
        self._tokens = _Tokens(client, reference, account)
        self._said_hidden = False

    async def send(
        self,
        method: str,
        path: str | httpx.URL,
        *,
        headers: dict[str, str] | None = None,
        body: Body = b"",
        or_missing: bool = False,
        stream: bool = False,
        committing: int = 0,
    ) -> httpx.Response:
        """Sends a request once. With `stream`, the caller reads and closes a good response."""
        import httpx

        url = self._url.join(path)
        scopes, renewals = self._scopes(method, url), 0
        with reaching(self.reference.registry):
            while True:
                grant = await self._tokens.grant(scopes)
                response = await self._send(method, url, headers or {}, body, grant, committing)
                if not (stream and response.is_success):
                    await response.aread()
                # The first denial may only name the token service, and the second a further scope.
                if not is_denial(response) or renewals == 2:
                    break
                renewals += await self._tokens.replace(scopes, grant, response)
        if response.is_success or (or_missing and response.status_code == 404):
            return response
        error = refusal(self.reference, response)
        is_lookup = or_missing and method in ("GET", "HEAD")
        if not (is_lookup and response.status_code == 401 and self._tokens.hides_repositories):
            raise error
        if grant.login is None:
            raise HiddenError(error.cause, error.next_step)
        if not self._said_hidden:
            self._said_hidden = True
            name = self.reference.name
            _log.warning("warning: %s does not exist yet, or this login may not read it.", name)
        return httpx.Response(404, request=response.request)

    def _scopes(self, method: str, url: httpx.URL) -> _Scopes:
        reads = method in ("GET", "HEAD") and "/blobs/uploads/" not in url.path
        own = f"repository:{self.reference.repository}:{'pull' if reads else 'pull,push'}"
        source = url.params.get("from") if method == "POST" else None
        return (own, f"repository:{source}:pull") if source else (own,)

    async def _send(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        body: Body,
        grant: _Grant,
        committing: int,
    ) -> httpx.Response:
        # An upload may be sent on to another host, which must not see the credentials.
        if url.netloc == self._url.netloc:
            headers = headers | grant.headers
        content = _as_stream(body)
        async with aclosing(content.chunks()) as chunks:
            request = self._client.build_request(
                method,
                url,
                headers=headers | ({"Content-Length": str(content.size)} if content.size else {}),
                # Bytes can be sent again after a redirect.
                content=body if isinstance(body, bytes) and len(body) < 1 << 20 else chunks,
                timeout=timeout(committing=committing),
            )
            return await self._client.send(request, stream=True)


def timeout(*, committing: int = 0) -> httpx.Timeout:
    """The timeouts of one attempt. They count silence, so a slow transfer has no limit.

    `committing` is the size of a blob that the registry checks and stores before it answers.
    """
    import httpx

    text = os.environ.get(_TIMEOUT_VARIABLE) or "120"
    try:
        seconds = float(text) / _SILENT_TRIES
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise InputError(f"{_TIMEOUT_VARIABLE}={text} is no time", "Give seconds, such as 120.")
    read = seconds * (1 + committing // 10**9)
    return httpx.Timeout(connect=min(10, seconds), read=read, write=seconds, pool=None)


@contextmanager
def reaching(registry: str) -> Iterator[None]:
    """Turns connection errors into kiln's own errors."""
    import httpx

    try:
        yield
    except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
        request = error.request
        limit = "read" if isinstance(error, httpx.ReadTimeout) else "write"
        raise SilentError(
            f"the registry {registry} was silent for {request.extensions['timeout'][limit]:g} s "
            f"in {request.method} {request.url.copy_with(query=None)}",
            f"Try again later, or raise {_TIMEOUT_VARIABLE}.",
        ) from error
    except (httpx.RequestError, SSLError) as error:
        raise ServiceError(
            f"the registry {registry} cannot be reached: {str(error) or type(error).__name__}",
            "Check its address and your proxy settings, then try again.",
        ) from error


async def limit_send_queue(request: httpx.Request) -> None:
    """Limits the kernel's send queue. Draining megabytes on a slow line would look like silence."""

    async def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            opened = details["return_value"].get_extra_info("socket")
            with suppress(OSError):
                opened.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, 1 << 18)

    request.extensions["trace"] = trace


def is_denial(response: httpx.Response) -> bool:
    # ECR Public answers an expired token with 400.
    if response.status_code == 400:
        return response.request.method == "HEAD" or '"DENIED"' in response.text
    return response.status_code in (401, 403)


def refusal(reference: Reference, response: httpx.Response) -> KilnError:
    """The error for a registry's unsuccessful response, with the user's next step."""
    status, method, text = response.status_code, response.request.method, response.text
    cause = f"{reference.name}: the registry answered {status} {text[:300]}".strip()
    if is_denial(response):
        return DeniedError(cause, f"Check the name, and log in: docker login {reference.registry}")
    if _is_busy(response):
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
    """Parses a JSON response, which may have been cut short or be a proxy's own page."""
    try:
        return model.model_validate_json(response.content)
    except ValidationError:
        raise ServiceError(
            f"the answer of {response.url.copy_with(query=None)} cannot be read",
            "Check the address and your proxy settings, then try again.",
        ) from None


def _is_busy(response: httpx.Response) -> bool:
    # Distribution rewrites a blob's link in place when the blob is added again. A manifest that
    # arrives just then is refused with both of these codes, and is accepted a moment later.
    if all(code in response.text for code in ("DIGEST_INVALID", "MANIFEST_BLOB_UNKNOWN")):
        return True
    return response.status_code == 429 or response.status_code >= 500


def _error(state: RetryCallState) -> ServiceError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ServiceError)
    return error


def _stop(state: RetryCallState) -> bool:
    error = _error(state)
    # A service that cannot be reached at all is more often a wrong address than an outage.
    tries = {BusyError: 5, SilentError: _SILENT_TRIES}.get(type(error), 3)
    if state.attempt_number >= tries:
        _given_up.add(error)
    return error in _given_up


def _wait(state: RetryCallState) -> float:
    error = _error(state)
    return max(FIRST_WAIT * 2.0 ** (state.attempt_number - 1), getattr(error, "seconds", 0))


def _say(state: RetryCallState) -> None:
    if isinstance(error := _error(state), SilentError) or _wait(state) >= 10:
        _log.warning("warning: %s. Trying again.", error.cause)


retrying = retry(
    retry=retry_if_exception(lambda error: isinstance(error, ServiceError)),
    stop=_stop,
    wait=_wait,
    before_sleep=_say,
    reraise=True,
)


def _as_stream(body: Body) -> Stream:
    if isinstance(body, Stream):
        return body
    return _part(body, 0, body.stat().st_size if isinstance(body, Path) else len(body))


def _part(source: Path | bytes | bytearray, start: int, end: int) -> Stream:
    return Stream(end - start, partial(_pieces, source, start, end))


async def _pieces(
    source: Path | bytes | bytearray, start: int, end: int
) -> AsyncGenerator[bytes, None]:
    if not isinstance(source, Path):
        for at in range(start, end, _PIECE):
            yield bytes(source[at : min(at + _PIECE, end)])
        return
    with source.open("rb") as opened:
        opened.seek(start)
        for at in range(start, end, _PIECE):
            yield await anyio.wrap_file(opened).read(min(_PIECE, end - at))


def _merged(scopes: list[str]) -> list[str]:
    """One scope for each resource, with all of its actions."""
    actions: dict[str, set[str]] = defaultdict(set)
    for scope in scopes:
        resource, _, listed = scope.rpartition(":")
        actions[resource].update(listed.split(","))
    return [f"{name}:{','.join(sorted(each))}".lstrip(":") for name, each in actions.items()]

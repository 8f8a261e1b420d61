"""HTTP to one repository of a registry: logins, tokens, uploads and errors."""

import base64
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
import httpx

from kiln.errors import InputError, KilnError, ServiceError
from kiln.oci.reference import Reference
from kiln.oci.retries import BusyError, is_busy, retrying

_CHUNK = 1 << 20
# The user name under which Docker keeps a refresh token.
REFRESH_TOKEN = "<token>"


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)

    @classmethod
    def decode(cls, encoded: str) -> "Login":
        return cls(*base64.b64decode(encoded).decode().partition(":")[::2])

    @property
    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


Logins = Callable[[str], Login | None]


@dataclass(frozen=True)
class Stream:
    """A body that is never whole in memory, and that can be read again."""

    size: int
    chunks: Callable[[], AsyncGenerator[bytes, None]]


Body = Stream | Path | bytes


class Connection:
    def __init__(
        self, client: httpx.AsyncClient, origin: str, reference: Reference, login: Login | None
    ) -> None:
        self._client = client
        self._reference = reference
        self._url = httpx.URL(f"{origin}/v2/{reference.repository}/")
        self._login = login
        self._authorization: dict[str, str] = {}

    async def _attempt(
        self,
        method: str,
        path: str | httpx.URL,
        *,
        headers: dict[str, str] | None = None,
        body: Body = b"",
        save_as: Path | None = None,
        or_missing: bool = False,
    ) -> httpx.Response:
        """A file as `body` is streamed from the disk, and with `save_as` so is the answer to it."""
        url = self._url.join(path)
        try:
            response = await self._send(method, url, headers or {}, body, save_as)
            if response.status_code == 401:
                await self._authorize(response)
                response = await self._send(method, url, headers or {}, body, save_as)
        except httpx.TransportError as error:
            raise self._unreachable(error) from error
        if not (response.is_success or (or_missing and response.status_code == 404)):
            raise self._refusal(response)
        return response

    request = retrying(_attempt)

    async def has_blob(self, digest: str) -> bool:
        return (await self.request("HEAD", f"blobs/{digest}", or_missing=True)).is_success

    async def add_blob(
        self, digest: str, origin: Reference | None, body: Callable[[], Awaitable[Body]]
    ) -> None:
        """`body` is asked for only if the blob is missing and cannot be mounted from `origin`."""
        if not await self.has_blob(digest):
            await self._upload(digest, origin, body)

    @retrying
    async def _upload(
        self, digest: str, origin: Reference | None, body: Callable[[], Awaitable[Body]]
    ) -> None:
        # An upload that broke off cannot be sent to its address again, so each try opens its own.
        start = httpx.URL("blobs/uploads/")
        if origin and origin.registry == self._reference.registry:
            start = start.copy_with(params={"mount": digest, "from": origin.repository})
        started = await self._attempt("POST", start)
        # A registry that does not mount the blob opens an upload instead.
        if started.status_code != 201:
            await self._attempt(
                "PUT",
                started.url.join(started.headers["Location"]).copy_add_param("digest", digest),
                headers={"Content-Type": "application/octet-stream"},
                body=await body(),
            )

    async def read_blob(self, digest: str) -> AsyncGenerator[bytes, None]:
        url = self._url.join(f"blobs/{digest}")
        try:
            for may_log_in in (True, False):
                async with self._client.stream("GET", url, headers=self._authorization) as response:
                    if response.is_success:
                        async for chunk in response.aiter_bytes(_CHUNK):
                            yield chunk
                        return
                    await response.aread()
                if not (may_log_in and response.status_code == 401):
                    raise self._refusal(response)
                await self._authorize(response)
        except httpx.TransportError as error:
            raise self._unreachable(error) from error

    async def _send(
        self, method: str, url: httpx.URL, headers: dict[str, str], body: Body, save_as: Path | None
    ) -> httpx.Response:
        # An upload may be sent on to another host, which must not see the credentials.
        if url.netloc == self._url.netloc:
            headers = headers | self._authorization
        if isinstance(body, Path):
            body = Stream(body.stat().st_size, partial(_chunks, body))
        async with AsyncExitStack() as stack:
            content: bytes | AsyncGenerator[bytes, None]
            if isinstance(body, Stream):
                headers = headers | {"Content-Length": str(body.size)}
                content = await stack.enter_async_context(aclosing(body.chunks()))
            else:
                content = body
            response = await stack.enter_async_context(
                self._client.stream(method, url, headers=headers, content=content)
            )
            if save_as and response.is_success:
                async with await anyio.open_file(save_as, "wb") as stream:
                    async for chunk in response.aiter_bytes(_CHUNK):
                        await stream.write(chunk)
            else:
                await response.aread()
        return response

    async def _authorize(self, refusal: httpx.Response) -> None:
        challenge, login = refusal.headers.get("WWW-Authenticate", ""), self._login
        basic = {"Authorization": login.header} if login else {}
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            self._authorization = basic
            return
        scope = fields.get("scope", "")
        service = {"service": fields["service"]} if "service" in fields else {}
        if login and login.username == REFRESH_TOKEN:
            form = {"grant_type": "refresh_token", "refresh_token": login.password}
            form |= {"client_id": "kiln", "scope": scope, **service}
            response = await self._client.post(fields["realm"], data=form)
        else:
            # To mount a blob takes two scopes: one for each repository.
            query = {"scope": scope.split(), **{name: [each] for name, each in service.items()}}
            response = await self._client.get(fields["realm"], params=query, headers=basic)
        if not response.is_success:
            raise self._refusal(response)
        grant = response.json()
        token = grant.get("token") or grant.get("access_token")
        self._authorization = {"Authorization": f"Bearer {token}"}

    def _unreachable(self, error: httpx.TransportError) -> ServiceError:
        return ServiceError(
            f"the registry {self._reference.registry} cannot be reached: "
            f"{str(error) or type(error).__name__}",
            "Check its address and your proxy settings, then try again.",
        )

    def _refusal(self, response: httpx.Response) -> KilnError:
        return refusal(self._reference, response)


def refusal(reference: Reference, response: httpx.Response) -> KilnError:
    status = response.status_code
    cause = f"{reference.name}: the registry answered {status} {response.text[:200]}".strip()
    if status in (401, 403):
        return InputError(cause, f"Check the name, and log in: docker login {reference.registry}")
    if is_busy(response):
        return BusyError(cause, response)
    if response.request.method == "DELETE":
        return KilnError(cause, "Allow deletes in the registry's settings.")
    return KilnError(cause, "Check that the repository exists and accepts OCI images.")


async def _chunks(path: Path) -> AsyncGenerator[bytes, None]:
    async with await anyio.open_file(path, "rb") as stream:
        while chunk := await stream.read(_CHUNK):
            yield chunk

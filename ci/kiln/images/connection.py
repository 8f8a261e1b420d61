"""HTTP to one repository of a registry: logins, tokens, retries and errors."""

import base64
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from kiln.errors import InputError, KilnError, ServiceError
from kiln.images.reference import Reference

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Login:
    username: str
    password: str

    @property
    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


Logins = Callable[[str], Login | None]


class Connection:
    def __init__(
        self, client: httpx.AsyncClient, origin: str, reference: Reference, login: Login | None
    ) -> None:
        self._client = client
        self._reference = reference
        self._url = httpx.URL(f"{origin}/v2/{reference.repository}/")
        self._login = login
        self._authorization: dict[str, str] = {}

    @retry(
        retry=retry_if_exception_type(ServiceError),
        stop=stop_after_attempt(3),
        wait=wait_exponential(multiplier=0.5),
        reraise=True,
    )
    async def request(
        self,
        method: str,
        path: str | httpx.URL,
        *,
        headers: dict[str, str] | None = None,
        body: Path | bytes = b"",
        save_as: Path | None = None,
        or_missing: bool = False,
    ) -> httpx.Response:
        """A file as `body` is streamed from the disk, and with `save_as` so is the answer to it."""
        url = self._url.join(path)
        try:
            response = await self._send(method, url, headers or {}, body, save_as)
            if response.status_code == 401:
                await self._authorize(response.headers.get("WWW-Authenticate", ""))
                response = await self._send(method, url, headers or {}, body, save_as)
        except httpx.TransportError as error:
            raise ServiceError(
                f"the registry {self._reference.registry} cannot be reached: "
                f"{str(error) or type(error).__name__}",
                "Check its address and your proxy settings, then try again.",
            ) from error
        if not (response.is_success or (or_missing and response.status_code == 404)):
            raise self._refusal(response)
        return response

    async def _send(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        body: Path | bytes,
        save_as: Path | None,
    ) -> httpx.Response:
        # An upload may be sent on to another host, which must not see the credentials.
        if url.netloc == self._url.netloc:
            headers = headers | self._authorization
        if isinstance(body, Path):
            headers = headers | {"Content-Length": str(body.stat().st_size)}
        content = _chunks(body) if isinstance(body, Path) else body
        async with self._client.stream(method, url, headers=headers, content=content) as response:
            if save_as and response.is_success:
                async with await anyio.open_file(save_as, "wb") as stream:
                    async for chunk in response.aiter_bytes(_CHUNK):
                        await stream.write(chunk)
            else:
                await response.aread()
        return response

    async def _authorize(self, challenge: str) -> None:
        basic = {"Authorization": self._login.header} if self._login else {}
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            self._authorization = basic
            return
        # To mount a blob takes two scopes: one for each repository.
        query = {"scope": fields.get("scope", "").split()}
        if "service" in fields:
            query["service"] = [fields["service"]]
        response = await self._client.get(fields["realm"], params=query, headers=basic)
        if not response.is_success:
            raise self._refusal(response)
        grant = response.json()
        token = grant.get("token") or grant.get("access_token")
        self._authorization = {"Authorization": f"Bearer {token}"}

    def _refusal(self, response: httpx.Response) -> KilnError:
        status = response.status_code
        cause = f"{self._reference.name}: the registry answered {status} {response.text[:200]}"
        cause = cause.strip()
        if status in (401, 403):
            return InputError(
                cause, f"Check the name, and log in: docker login {self._reference.registry}"
            )
        if status == 429 or status >= 500:
            return ServiceError(cause, "Try again later.")
        return KilnError(cause, "Check that the repository exists and accepts OCI images.")


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    async with await anyio.open_file(path, "rb") as stream:
        while chunk := await stream.read(_CHUNK):
            yield chunk

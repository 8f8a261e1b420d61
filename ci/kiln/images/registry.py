"""A client for the part of the OCI distribution API that kiln uses."""

import base64
import re
import ssl
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from kiln.errors import InputError, KilnError, ServiceError
from kiln.images import oci
from kiln.images.reference import DOCKER_HUB, Reference

_MANIFEST_TYPES = ", ".join(
    [
        oci.INDEX,
        oci.MANIFEST,
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    ]
)
_PARALLEL_UPLOADS = 4


@dataclass(frozen=True)
class Login:
    username: str
    password: str

    @property
    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


Logins = Callable[[str], Login | None]


class Repository:
    """One repository of a registry. Use it as an async context manager."""

    def __init__(
        self,
        reference: Reference,
        tls: ssl.SSLContext,
        login: Login | None = None,
        *,
        endpoint: str | None = None,
    ) -> None:
        """`endpoint` is a plain-HTTP address to call instead of the registry's own."""
        self.reference = reference
        host = reference.registry
        if endpoint is None and reference.on_loopback:
            endpoint = host
        if host == DOCKER_HUB:
            host = f"registry-1.{DOCKER_HUB}"
        origin = f"http://{endpoint}" if endpoint else f"https://{host}"
        self._url = httpx.URL(f"{origin}/v2/{reference.repository}/")
        self._login = login
        self._authorization: dict[str, str] = {}
        self._client = httpx.AsyncClient(
            verify=tls,
            trust_env=endpoint is None,
            follow_redirects=True,
            timeout=httpx.Timeout(600, connect=10),
        )

    async def __aenter__(self) -> "Repository":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def resolve(self) -> str | None:
        """The digest that the reference points to, or None if the registry does not have it."""
        name = self.reference.digest or self.reference.tag or "latest"
        response = await self._request(
            "GET", f"manifests/{name}", headers={"Accept": _MANIFEST_TYPES}, or_missing=True
        )
        return None if response.status_code == 404 else oci.digest_of(response.content)

    async def check_push(self) -> None:
        """Prove that a push is allowed, by opening an upload. Registries expire unused ones."""
        await self._request("POST", "blobs/uploads/")

    async def push(self, image: oci.Image) -> Reference:
        """Upload the blobs that are missing, and only then the manifest that moves the tag."""
        blobs: dict[str, Path | bytes] = {layer.digest: layer.path for layer in image.layers}
        blobs[oci.digest_of(image.config_bytes)] = image.config_bytes
        limiter = anyio.CapacityLimiter(_PARALLEL_UPLOADS)
        async with anyio.create_task_group() as tasks:
            for digest, blob in blobs.items():
                tasks.start_soon(self._upload, digest, blob, limiter)
        await self._request(
            "PUT",
            f"manifests/{self.reference.tag or image.digest}",
            headers={"Content-Type": oci.MANIFEST},
            body=image.manifest_bytes,
        )
        return self.reference.at(image.digest)

    async def _upload(self, digest: str, blob: Path | bytes, limit: anyio.CapacityLimiter) -> None:
        async with limit:
            if (await self._request("HEAD", f"blobs/{digest}", or_missing=True)).is_success:
                return
            started = await self._request("POST", "blobs/uploads/")
            target = started.url.join(started.headers["Location"]).copy_add_param("digest", digest)
            await self._request(
                "PUT", target, headers={"Content-Type": "application/octet-stream"}, body=blob
            )

    @retry(
        retry=retry_if_exception_type(ServiceError),
        stop=stop_after_attempt(3),
        wait=wait_exponential(multiplier=0.5),
        reraise=True,
    )
    async def _request(
        self,
        method: str,
        path: str | httpx.URL,
        *,
        headers: dict[str, str] | None = None,
        body: Path | bytes = b"",
        or_missing: bool = False,
    ) -> httpx.Response:
        url = self._url.join(path)
        try:
            response = await self._send(method, url, headers or {}, body)
            if response.status_code == 401:
                await self._authorize(response.headers.get("WWW-Authenticate", ""))
                response = await self._send(method, url, headers or {}, body)
        except httpx.TransportError as error:
            raise ServiceError(
                f"the registry {self.reference.registry} cannot be reached: "
                f"{str(error) or type(error).__name__}",
                "Check its address and your proxy settings, then try again.",
            ) from error
        if not (response.is_success or (or_missing and response.status_code == 404)):
            raise self._refusal(response)
        return response

    async def _send(
        self, method: str, url: httpx.URL, headers: dict[str, str], body: Path | bytes
    ) -> httpx.Response:
        # An upload may be sent on to another host, which must not see the credentials.
        if url.netloc == self._url.netloc:
            headers = headers | self._authorization
        if isinstance(body, Path):
            headers = headers | {"Content-Length": str(body.stat().st_size)}
        content = _chunks(body) if isinstance(body, Path) else body
        return await self._client.request(method, url, headers=headers, content=content)

    async def _authorize(self, challenge: str) -> None:
        basic = {"Authorization": self._login.header} if self._login else {}
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            self._authorization = basic
            return
        query = {name: fields[name] for name in ("service", "scope") if name in fields}
        response = await self._client.get(fields["realm"], params=query, headers=basic)
        if not response.is_success:
            raise self._refusal(response)
        grant = response.json()
        token = grant.get("token") or grant.get("access_token")
        self._authorization = {"Authorization": f"Bearer {token}"}

    def _refusal(self, response: httpx.Response) -> KilnError:
        status = response.status_code
        cause = f"{self.reference.name}: the registry answered {status} {response.text[:200]}"
        cause = cause.strip()
        if status in (401, 403):
            return InputError(
                cause, f"Check the name, and log in: docker login {self.reference.registry}"
            )
        if status == 429 or status >= 500:
            return ServiceError(cause, "Try again later.")
        return KilnError(cause, "Check that the repository exists and accepts OCI images.")


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    async with await anyio.open_file(path, "rb") as stream:
        while chunk := await stream.read(1 << 20):
            yield chunk

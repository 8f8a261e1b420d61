"""A connection to one repository: retried requests, and blob transfers that can resume."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path

import anyio
import httpx

from kiln.errors import ServiceError
from kiln.oci.ecr import Ecr
from kiln.oci.reference import GHCR, Account, Login, Reference
from kiln.oci.session import (
    Body,
    DeniedError,
    Parts,
    RefusedError,
    RepositorySession,
    reaching,
    retrying,
)

_PIECE = 1 << 18
CHUNK = 32 << 20
_BINARY = {"Content-Type": "application/octet-stream"}


class Connection:
    def __init__(
        self,
        client: httpx.AsyncClient,
        origin: str,
        reference: Reference,
        login: Login | Account | None,
    ) -> None:
        self._session = RepositorySession(
            client, origin, reference, Account.of(reference.registry, login)
        )

    @retrying
    async def request(
        self,
        method: str,
        path: str | httpx.URL,
        *,
        headers: dict[str, str] | None = None,
        body: Body = b"",
        save_as: Path | None = None,
        or_missing: bool = False,
    ) -> httpx.Response:
        """Sends a request with retries. A file `body` and a `save_as` response are streamed."""
        response = await self._session.send(
            method, path, headers=headers, body=body, or_missing=or_missing, stream=bool(save_as)
        )
        if save_as and response.is_success:
            with reaching(self._session.reference.registry):
                async with aclosing(response), await anyio.open_file(save_as, "wb") as file:
                    async for piece in response.aiter_bytes():
                        await file.write(piece)
        return response

    async def has_blob(self, digest: str) -> bool:
        return (await self.request("HEAD", f"blobs/{digest}", or_missing=True)).is_success

    async def add_blob(
        self, digest: str, origin: Reference | None, body: Callable[[], Awaitable[Body]]
    ) -> None:
        """Adds a blob. `body` is called only if it is missing and no mount from `origin` works."""
        if not await self.has_blob(digest):
            await _Upload(self._session, digest, origin, body).run()

    async def read_blob(self, digest: str) -> AsyncGenerator[bytes, None]:
        async with aclosing(_Download(self._session, digest)) as download:
            while piece := await download.read():
                yield piece


class _Download:
    """Reads a blob, and after a break resumes at the byte that it had reached."""

    def __init__(self, session: RepositorySession, digest: str) -> None:
        self._session = session
        self._digest = digest
        self._open: tuple[httpx.Response, AsyncIterator[bytes]] | None = None
        # The number of bytes returned so far, and the open response's position in the blob.
        self._offset = self._position = 0

    @retrying
    async def read(self) -> bytes:
        """The next piece, or no bytes at the end. Each piece has its own retries."""
        try:
            pieces = self._open[1] if self._open else await self._request()
            with reaching(self._session.reference.registry):
                async for piece in pieces:
                    self._position += len(piece)
                    if (new := self._position - self._offset) > 0:
                        self._offset = self._position
                        return piece[-new:]
        except ServiceError:
            await self.aclose()
            raise
        return b""

    async def _request(self) -> AsyncIterator[bytes]:
        headers = {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={self._offset}-"} if self._offset else {}
        path = f"blobs/{self._digest}"
        response = await self._session.send("GET", path, headers=headers, stream=True)
        # A registry without range requests sends the whole blob again.
        self._position = self._offset if response.status_code == 206 else 0
        self._open = response, response.aiter_bytes(_PIECE)
        return self._open[1]

    async def aclose(self) -> None:
        if self._open:
            response, self._open = self._open[0], None
            await response.aclose()


class _Upload:
    """Uploads a blob. A large one goes in chunks, and after a break resumes at the last chunk."""

    def __init__(
        self,
        session: RepositorySession,
        digest: str,
        origin: Reference | None,
        body: Callable[[], Awaitable[Body]],
    ) -> None:
        self._session = session
        self._digest = digest
        self._body = body
        registry = session.reference.registry
        self._mount_from = origin.repository if origin and origin.registry == registry else None
        self._chunk = chunk_size(session.reference)
        self._parts: Parts | None = None
        self._done = False
        # The open upload, the bytes that it is known to hold, and the end of the last chunk sent.
        self._location: httpx.URL | None = None
        self._offset = self._sent = 0
        # Whether the last request broke off, and whether any has since this upload was opened.
        self._is_broken = self._was_resumed = False

    async def run(self) -> None:
        try:
            while not self._done:
                await self._get_beyond(self._offset)
        finally:
            if self._parts:
                await self._parts.aclose()

    @retrying
    async def _get_beyond(self, offset: int) -> None:
        """Uploads past `offset`. Progress resets the retry counter."""
        while not self._done and self._offset <= offset:
            try:
                if self._is_broken:
                    await self._recover()
                elif self._location is None:
                    await self._open()
                else:
                    await self._send(self._location)
            except ServiceError:
                self._is_broken = True
                raise

    async def _open(self) -> None:
        start = httpx.URL("blobs/uploads/")
        if self._mount_from:
            mount = start.copy_with(params={"mount": self._digest, "from": self._mount_from})
            try:
                opened = await self._session.send("POST", mount)
            except (DeniedError, RefusedError):
                self._mount_from = None
                return
            self._mount_from = None
            self._done = opened.status_code == 201
        else:
            opened = await self._session.send("POST", start)
        # A registry that does not mount the blob opens an upload instead.
        if not self._done:
            if "Location" not in opened.headers:
                name = self._session.reference.name
                raise ServiceError(f"{name} opened no upload", "Check that this is a registry.")
            self._follow(opened)
            least = opened.headers.get("OCI-Chunk-Min-Length", "")
            if self._chunk and least.isdecimal():
                self._chunk = max(self._chunk, int(least))

    async def _send(self, location: httpx.URL) -> None:
        parts = self._parts = self._parts or Parts(await self._body())
        size = parts.whole.size
        if self._chunk is None or size <= self._chunk:
            await self._close(location, parts.whole, size)
            return
        start, end = self._offset, min(self._offset + self._chunk, size)
        part = await parts.between(start, end)
        unanswered, self._sent = self._sent, end
        try:
            if start == size:
                await self._close(location, b"", size)
                return
            headers = _BINARY | {"Content-Range": f"{start}-{end - 1}"}
            self._follow(await self._session.send("PATCH", location, headers=headers, body=part))
            self._offset = end
        except RefusedError:
            if unanswered > start:
                # The chunk may have arrived, with only the response lost. The digest check will
                # tell.
                self._offset = self._sent = unanswered
                return
            if not self._was_resumed:
                # No request broke off, so the refusal means that this registry takes no chunks.
                self._chunk = None
            self._start_again()

    async def _close(self, location: httpx.URL, body: Body, size: int) -> None:
        url = location.copy_add_param("digest", self._digest)
        await self._session.send("PUT", url, headers=_BINARY, body=body, committing=size)
        self._done = True

    async def _recover(self) -> None:
        """Find out how much has arrived."""
        held = await self._session.send("HEAD", f"blobs/{self._digest}", or_missing=True)
        self._done = held.is_success
        if self._location is None or not self._offset:
            self._start_again()
        elif not self._done:
            self._was_resumed = True
            # Some registries do not report an upload's status. Then the chunk is sent again.
            with suppress(DeniedError, RefusedError):
                self._take(await self._session.send("GET", self._location, or_missing=True))
        self._is_broken = False

    def _take(self, status: httpx.Response) -> None:
        if "BLOB_UPLOAD_" in status.text:
            self._start_again()
            return
        self._follow(status)
        # ECR's count lags. Quay's has "bytes=" and is one too high, but Quay skips what it has.
        found = re.fullmatch(r"0-(\d+)", status.headers.get("Range", ""))
        if found and self._offset < int(found[1]) + 1 <= self._sent:
            self._offset = self._sent = int(found[1]) + 1

    def _follow(self, answer: httpx.Response) -> None:
        if "Location" in answer.headers:
            self._location = answer.url.join(answer.headers["Location"])

    def _start_again(self) -> None:
        self._location, self._offset, self._sent, self._was_resumed = None, 0, 0, False


def chunk_size(reference: Reference) -> int | None:
    """The size of an upload's chunks, or None if the registry needs a blob in one request."""
    if reference.is_googles:
        return None
    # The most that GHCR and ECR take at once.
    if reference.registry == GHCR:
        return 4 << 20
    return 10 << 20 if Ecr.of(reference.registry) else CHUNK

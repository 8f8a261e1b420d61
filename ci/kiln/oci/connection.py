"""HTTP to one repository of a registry: requests that are retried, and blobs."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

import anyio
import httpx

from kiln.oci.bodies import Body
from kiln.oci.downloads import Download
from kiln.oci.logins import Account, Login
from kiln.oci.reference import Reference
from kiln.oci.retries import reaching, retrying
from kiln.oci.session import Session
from kiln.oci.uploads import Upload


class Connection:
    def __init__(
        self,
        client: httpx.AsyncClient,
        origin: str,
        reference: Reference,
        login: Login | Account | None,
    ) -> None:
        self._session = Session(client, origin, reference, Account.of(reference.registry, login))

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
        """A file as `body` is streamed from the disk, and with `save_as` so is the answer to it."""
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
        """`body` is asked for only if the blob is missing and cannot be mounted from `origin`."""
        if not await self.has_blob(digest):
            await Upload(self._session, digest, origin, body).run()

    async def read_blob(self, digest: str) -> AsyncGenerator[bytes, None]:
        async with aclosing(Download(self._session, digest)) as download:
            while piece := await download.read():
                yield piece

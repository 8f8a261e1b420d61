"""Reads a blob, and after a break goes on from the byte that it had reached."""

from collections.abc import AsyncIterator

import httpx

from kiln.errors import ServiceError
from kiln.oci.retries import reaching, retrying
from kiln.oci.session import Session

_PIECE = 1 << 18


class Download:
    def __init__(self, session: Session, digest: str) -> None:
        self._session = session
        self._digest = digest
        self._open: tuple[httpx.Response, AsyncIterator[bytes]] | None = None
        # The bytes that were handed out, and where in the blob the open answer stands.
        self._offset = self._position = 0

    @retrying
    async def read(self) -> bytes:
        """The next piece, or none at the end. Each piece has its own tries."""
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
        # A registry that knows no ranges sends it all again.
        self._position = self._offset if response.status_code == 206 else 0
        self._open = response, response.aiter_bytes(_PIECE)
        return self._open[1]

    async def aclose(self) -> None:
        if self._open:
            response, self._open = self._open[0], None
            await response.aclose()

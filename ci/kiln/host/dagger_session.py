"""A connection to a Dagger engine from the command line, through the SDK."""

import os
import tempfile
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from pathlib import Path

import anyio
import dagger

from kiln.builders.protocol import Need, Task
from kiln.errors import ServiceError
from kiln.host import engines
from kiln.oci.image import Image
from kiln.oci.registry import Registries
from kiln.oci.server import Pulls


@dataclass
class HostSession:
    log: Path
    _client: dagger.Client | None = None
    # Further variables for the session's own process.
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def client(self) -> dagger.Client:
        assert self._client is not None, "the session is not open"
        return self._client

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """The outermost of nested calls holds the session."""
        if self._client:
            yield
            return
        if (cli := engines.dagger_cli()) is None:
            raise ServiceError("the dagger command is not installed", engines.NO_DAGGER)
        # Without this, the SDK would download a CLI of its own.
        os.environ["_EXPERIMENTAL_DAGGER_CLI_BIN"] = cli
        stack = AsyncExitStack()
        try:
            log = stack.enter_context(self.log.open("a"))
            try:
                # With its retries, the SDK would wait for ever for a session that cannot start.
                connection = dagger.Connection(dagger.Config(log_output=log, retry=None))
                with engines.process_variables(self.env):
                    self._client = await stack.enter_async_context(connection)
            except dagger.DaggerError as error:
                raise ServiceError(
                    "no Dagger engine answers", f"See why in {self.log}, or use --builder bake."
                ) from error
            yield
        finally:
            self._client = None
            # Ending the session is what stops its containers, so a Ctrl-C must not cut it short.
            with anyio.CancelScope(shield=True):
                await stack.aclose()

    def directory(self, path: Path) -> dagger.Directory:
        return self.client.host().directory(str(path))

    def file(self, path: Path) -> dagger.File:
        return self.client.host().file(str(path))

    async def needed(self, need: Need, task: Task) -> dagger.Directory:
        # Dagger sends only what has changed at a path.
        is_there = need.folder and need.folder.is_dir()
        return self.directory(
            need.folder if need.folder and is_there else task.large_needs / need.step
        )

    @asynccontextmanager
    async def serving(
        self, image: Image, registries: Registries, work: Path
    ) -> AsyncIterator[tuple[dagger.Service, int]]:
        folder = Path(tempfile.mkdtemp(dir=work))
        (await registries.download(image, work)).write_layout(folder)

        class Layout(Pulls):
            def blob(self, sha256: str) -> Path:
                return folder / "blobs/sha256" / sha256

        with ThreadingHTTPServer(("127.0.0.1", 0), Layout) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield self.loopback("127.0.0.1", server.server_port), server.server_port
            finally:
                server.shutdown()

    def loopback(self, host: str, port: int) -> dagger.Service:
        forward = dagger.PortForward(backend=port, frontend=port)
        return self.client.host().service([forward], host=host)

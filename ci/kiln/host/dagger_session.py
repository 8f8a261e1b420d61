"""A connection to a Dagger engine from the command line, through the SDK."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import dagger

from kiln.errors import ServiceError
from kiln.host import engines


@contextmanager
def _inherited(env: Mapping[str, str]) -> Iterator[None]:
    """The SDK starts the session with this process's variables, and takes no others."""
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            del os.environ[name]
        os.environ.update(before)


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
                with _inherited(self.env):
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

    def loopback(self, host: str, port: int) -> dagger.Service:
        forward = dagger.PortForward(backend=port, frontend=port)
        return self.client.host().service([forward], host=host)

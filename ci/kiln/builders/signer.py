"""Signs a running step's requests to sccache's bucket, with the credentials of that moment.

A build secret is read once, and the project's build could read it too. The only way into a running
BuildKit container is an SSH agent's socket, so this is an agent: it is asked to sign a method and a
key, and its signature is a presigned address. docker/sccache_server.py is the other end.
"""

import json
import struct
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer
from urllib.parse import urlsplit

from requests.utils import should_bypass_proxies

from kiln.builders.protocol import ContainerError
from kiln.errors import KilnError
from kiln.oci.reference import is_loopback
from kiln.report.failure import StepFailure
from kiln.settings import SccacheAccess, Settings
from kiln.tasks import in_thread

MOUNT = "kiln-signer"
_FAILURE, _SIGN_REQUEST, _SIGN_RESPONSE = b"\x05", b"\x0d", b"\x0e"
_LONGEST_MESSAGE = 1 << 16
_LONGEST_SOCKET_PATH = 100
_NO_FILTER = (
    "it used the builder's own sccache and not --sccache. Under emulation, or before Linux 5.5, "
    "an offline step cannot give the network to sccache alone"
)


@dataclass(frozen=True)
class StepAccess:
    """What a step gets for sccache: variables, and either credentials among them or a socket."""

    env: dict[str, str]
    socket: Path | None = None
    # A warning that the step adds to its report.
    warning: str = ""


async def run_with_access(
    settings: Settings, folder: Path | None, log: Path, run: Callable[[StepAccess], Awaitable[None]]
) -> None:
    """Run a step. If it cannot stay offline beside a remote sccache, run it again without that."""
    try:
        async with step_access(settings, folder) as access:
            await run(access)
    except ContainerError:
        failure = StepFailure.read(log)
        if not (failure and failure.kind == "no_filter"):
            raise
        await run(StepAccess({}, warning=_NO_FILTER))


@asynccontextmanager
async def step_access(settings: Settings, folder: Path | None) -> AsyncIterator[StepAccess]:
    """Serve the socket in `folder`. Without a folder, the step gets the current credentials."""
    access = settings.sccache_access
    env = await in_thread(access.env) if access else dict(settings.sccache)
    env |= _proxy_for(settings, env.get("SCCACHE_ENDPOINT", ""))
    if not (folder and access and access.given):
        yield StepAccess(env)
        return
    with serving(access, folder) as socket:
        public = {name: value for name, value in env.items() if name not in access.given.values()}
        yield StepAccess(public | {"KILN_SIGNED": "true"}, socket)


@contextmanager
def serving(access: SccacheAccess, folder: Path) -> Iterator[Path]:
    """Run the agent for the block, and yield its socket."""
    with ExitStack() as stack:
        if len(bytes(folder / MOUNT)) > _LONGEST_SOCKET_PATH:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=MOUNT)))
        stack.callback((socket := folder / MOUNT).unlink)
        agent = stack.enter_context(_Agent(socket, access))
        threading.Thread(target=agent.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(agent.shutdown)
        yield socket


class _Agent(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, socket: Path, access: SccacheAccess) -> None:
        super().__init__(str(socket), _Handler)
        socket.chmod(0o600)
        self.access = access

    def handle_error(self, *_: object) -> None:
        """Ignore the connections that a container drops when it ends."""


class _Handler(StreamRequestHandler):
    server: _Agent

    def handle(self) -> None:
        while size := int.from_bytes(self.rfile.read(4)):
            if size > _LONGEST_MESSAGE:
                return
            self.wfile.write(_sized(self._answer(self.rfile.read(size))))

    def _answer(self, message: bytes) -> bytes:
        if not message.startswith(_SIGN_REQUEST):
            return _FAILURE
        # The agent's key, the data to sign and four bytes of flags follow the type.
        data = message[1 + 4 + int.from_bytes(message[1:5]) + 4 : -4]
        try:
            asked = json.loads(data)
            url = self.server.access.sign(str(asked["method"]), str(asked["key"]))
            answer = {"url": url} if url else {"error": "not a request for sccache"}
        except (ValueError, LookupError, TypeError):
            return _FAILURE
        except KilnError:
            answer = {"error": "kiln could not renew the credentials"}
        return _SIGN_RESPONSE + _sized(_sized(b"kiln") + _sized(json.dumps(answer).encode()))


def _proxy_for(settings: Settings, url: str) -> dict[str, str]:
    """The proxy variable that this URL needs, if any. An offline step has none of its own."""
    address = urlsplit(url)
    if (name := f"{address.scheme}_proxy") not in settings.env:
        return {}
    is_direct = is_loopback(address.hostname or "")
    is_direct |= should_bypass_proxies(url, settings.env.get("no_proxy", ""))
    return {} if is_direct else {name: settings.env[name]}


def _sized(content: bytes) -> bytes:
    return struct.pack("!I", len(content)) + content

"""A TCP relay on the loopback that counts what passes through it."""

import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

_PULL = re.compile(rb"GET /v2/\S+/blobs/(sha256:[0-9a-f]{64}) ")


@dataclass
class Link:
    """Holds what passes to a number of bytes a second."""

    rate: float
    _free: float = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def carry(self, size: int) -> None:
        with self._lock:
            # A thread that woke a little late may catch up.
            self._free = until = max(self._free, time.monotonic() - 0.005) + size / self.rate
        time.sleep(max(0, until - time.monotonic()))


@dataclass
class Meter:
    address: str
    sent: int = 0
    received: int = 0
    # The blobs that clients asked a registry for.
    pulled: set[str] = field(default_factory=set)
    # One for each direction. Meters that share these share one link.
    link: "tuple[Link, Link] | None" = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def reset(self) -> None:
        with self._lock:
            self.sent, self.received, self.pulled = 0, 0, set()

    def pump(self, source: socket.socket, target: socket.socket, from_client: bool) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                with self._lock:
                    self.sent += size * from_client
                    self.received += size * (not from_client)
                    if from_client and (pull := _PULL.match(buffer[:size])):
                        self.pulled.add(pull[1].decode())
                if self.link:
                    self.link[from_client].carry(size)
                target.sendall(buffer[:size])
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)


@contextmanager
def metering(port: int) -> Iterator[Meter]:
    """A meter in front of the server on this port."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        meter = Meter(f"127.0.0.1:{listener.getsockname()[1]}")

        def relay(client: socket.socket) -> None:
            with client, socket.create_connection(("127.0.0.1", port)) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                back = threading.Thread(
                    target=meter.pump, args=(server, client, False), daemon=True
                )
                back.start()
                meter.pump(client, server, True)
                back.join()

        def accept() -> None:
            with suppress(OSError):
                while True:
                    threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        try:
            yield meter
        finally:
            listener.shutdown(socket.SHUT_RDWR)

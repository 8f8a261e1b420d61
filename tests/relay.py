"""An HTTP relay on the loopback, which lets a test see and break each request."""

import http.client
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def writes(self):
        return self.method not in ("GET", "HEAD")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        request = Request(self.command, self.path, dict(self.headers), body)
        self.server.requests.append(request)
        status, headers, content = self.server.answer(request) or self.server.forward(request)
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)
        self.close_connection |= self.server.hangs_up

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass


class Relay(ThreadingHTTPServer):
    request_queue_size = 128
    # Whether it closes the connection after each answer, as a server that is killed does.
    hangs_up = False

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.address = target, f"127.0.0.1:{self.server_port}"
        self.requests = []
        # Returns (status, headers, body) to answer in the server's place.
        self.answer = lambda request: None

    def forward(self, request):
        connection = http.client.HTTPConnection(self.target)
        headers = {k: v for k, v in request.headers.items() if k.lower() != "expect"}
        try:
            connection.request(request.method, request.path, request.body, headers)
            response = connection.getresponse()
            return response.status, dict(response.getheaders()), response.read()
        finally:
            connection.close()

    def handle_error(self, *_):
        """A client that a test kills resets its connections."""

    @property
    def writes(self):
        return [request for request in self.requests if request.writes]

    def break_from(self, number, action=lambda: None):
        """Refuse write `number`, counted from 0, and all after it, as if the client had died."""
        count, lock = iter(range(10**6)), threading.Lock()

        def answer(request):
            with lock:
                if not request.writes or next(count) < number:
                    return None
            action()
            return 400, {}, b"<Error><Code>Broken</Code></Error>"

        self.answer = answer

    def mend(self):
        self.answer = lambda request: None


@contextmanager
def relaying(target=None):
    """Without a target, it is a server that gives only the test's answers."""
    with Relay(target) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()

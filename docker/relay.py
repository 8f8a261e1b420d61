"""Stands between sccache and S3, and has kiln sign each request.

So the project's build never sees the credentials, and a step can outlast them. The other end of the
socket is ci/kiln/builders/signer.py, which says why it speaks an SSH agent's protocol.
"""

import json
import re
import secrets
import socket
import ssl
import struct
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

SIGNER = "/run/secrets/kiln-signer"
# Among sccache's variables: says that there are no credentials, and that the socket is there.
SIGNED = "KILN_SIGNED"
_SIGN_REQUEST, _SIGN_RESPONSE = b"\x0d", b"\x0e"
_SECONDS = 60


@contextmanager
def relayed(remote: Mapping[str, str], failures: list[str]) -> Iterator[Mapping[str, str]]:
    """The variables to start sccache with. `failures` gets the reason of each failed write."""
    if SIGNED not in remote:
        yield remote
        return
    with _Relay(remote, failures) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield {
                **remote,
                "SCCACHE_ENDPOINT": f"http://127.0.0.1:{relay.server_port}",
                "SCCACHE_S3_USE_SSL": "false",
                "AWS_ACCESS_KEY_ID": relay.password,
                "AWS_SECRET_ACCESS_KEY": "unused",
                **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
            }
        finally:
            relay.shutdown()


class _Relay(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, remote: Mapping[str, str], failures: list[str]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint, self.failures = urlsplit(remote["SCCACHE_ENDPOINT"]), failures
        # On the host's network, other programs can reach this port.
        self.password = secrets.token_hex()
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context())
        # An offline step has no proxy in its own variables.
        name = f"{self.endpoint.scheme}_proxy"
        proxy = remote.get(name) or remote.get(name.upper())
        proxies = urllib.request.ProxyHandler({self.endpoint.scheme: proxy} if proxy else None)
        self.opener = urllib.request.build_opener(tls, proxies)

    def handle_error(self, *_: object) -> None:
        """sccache drops its connections when it stops."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Relay

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if f"Credential={self.server.password}/" not in self.headers.get("Authorization", ""):
            self.send_error(403)
            return
        status, reason, content = self._forward(body)
        if reason:
            # S3's own message can quote the credentials.
            content = f"<Error><Code>{reason}</Code></Error>".encode()
            if self.command == "PUT":
                self.server.failures.append(reason)
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = relay

    def _forward(self, body: bytes) -> tuple[int, str, bytes]:
        """The status, the reason if it failed, and the content."""
        try:
            key = unquote(urlsplit(self.path).path).split("/", 2)[2]
            answer = _ask({"method": self.command, "key": key})
            if "error" in answer:
                return 403, answer["error"], b""
            # A builder may know a server on the user's loopback by another name.
            signed = urlsplit(answer["url"])
            url = signed._replace(netloc=self.server.endpoint.netloc).geturl()
            headers = {"Host": signed.netloc, "Content-Type": "application/octet-stream"}
            data = body if self.command == "PUT" else None
            request = urllib.request.Request(url, data, headers, method=self.command)
            with self.server.opener.open(request, timeout=_SECONDS) as response:
                return response.status, "", response.read()
        except urllib.error.HTTPError as error:
            code = None
            with suppress(OSError, HTTPException):
                code = re.search(rb"<Code>(\w+)</Code>", error.read())
            return error.code, code[1].decode() if code else f"HTTP {error.code}", b""
        except (OSError, HTTPException, struct.error) as error:
            return 502, str(getattr(error, "reason", error)) or "no answer", b""

    def log_message(self, *_: object) -> None:
        pass


def _ask(question: Mapping[str, str]) -> dict[str, str]:
    message = _SIGN_REQUEST + _sized(_sized(b"kiln")) + _sized(json.dumps(question).encode())
    with socket.socket(socket.AF_UNIX) as signer:
        signer.connect(SIGNER)
        signer.settimeout(_SECONDS)
        signer.sendall(_sized(message + bytes(4)))
        with signer.makefile("rb") as stream:
            answer = stream.read(struct.unpack("!I", stream.read(4))[0])
    if not answer.startswith(_SIGN_RESPONSE):
        raise OSError("kiln did not sign the request")
    # The signature's size, its format with a size, and the size of its content follow the type.
    return dict(json.loads(answer[1 + 4 + len(_sized(b"kiln")) + 4 :]))


def _sized(content: bytes) -> bytes:
    return struct.pack("!I", len(content)) + content

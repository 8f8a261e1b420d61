"""Serves hosted services under their own names, as an HTTPS proxy on the loopback.

The proxy forwards nothing. A client that passes it by has to look up a name, which is refused.
"""

import json
import socket
import ssl
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kiln.oci.reference import is_loopback


@dataclass
class Request:
    method: str
    url: httpx.URL
    headers: httpx.Headers
    body: bytes
    status: int = 0


class Break(Exception):
    """Raised by a hook, it closes the connection without an answer."""


def reply(document, status=200, headers=None):
    headers = {"Content-Type": "application/json", **(headers or {})}
    return status, headers, json.dumps(document).encode()


def loopback_only(lookup):
    def guarded(host, *arguments, **options):
        name = host.decode() if isinstance(host, bytes) else host
        assert is_loopback(name), f"a test tried to reach {name}"
        return lookup(host, *arguments, **options)

    return guarded


def write_certificate(hosts, folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=fake registries")
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    ).add_extension(x509.SubjectAlternativeName(map(x509.DNSName, hosts)), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "ca.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        if self.path.rpartition(":")[0] not in self.server.services:
            self.server.strays.append(self.path)
            self.send_error(502)
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            Handler(inner, self.client_address, self.server)
        self.close_connection = True

    def handle_any(self):
        size = int(self.headers.get("Content-Length") or 0)
        url = httpx.URL(f"https://{self.headers['Host']}{self.path}")
        headers = httpx.Headers(self.headers.items())
        request, network = Request(self.command, url, headers, self.rfile.read(size)), self.server
        with network.lock:
            network.requests.append(request)
            answer = network.before(request) or network.services[url.host](request)
            request.status, headers, content = answer
            network.after(request)
        self.send_response_only(request.status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass


class Network(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, services, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.services, self.lock = services, threading.Lock()
        self.requests, self.strays = [], []
        # `before` may answer in the service's place. Either may raise Break.
        self.before = self.after = lambda request: None
        write_certificate(services, folder)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(folder / "ca.pem", folder / "key.pem")

    def handle_error(self, *where):
        try:
            raise
        except (Break, OSError):
            pass
        except Exception:
            super().handle_error(*where)


@contextmanager
def serving(services, folder, monkeypatch):
    """`services` maps each host's name to the function that answers for it."""
    with Network(services, folder) as network:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{network.server_port}")
            monkeypatch.delenv(name.upper(), raising=False)
        for name in ("no_proxy", "NO_PROXY", "AWS_ENDPOINT_URL"):
            monkeypatch.delenv(name, raising=False)
        for name in ("SSL_CERT_FILE", "KILN_CA_BUNDLE", "AWS_CA_BUNDLE"):
            monkeypatch.setenv(name, str(folder / "ca.pem"))
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only(socket.getaddrinfo))
        threading.Thread(target=network.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield network
        finally:
            network.shutdown()
        assert not network.strays, f"a test tried to reach {network.strays}"

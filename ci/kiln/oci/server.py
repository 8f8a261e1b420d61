"""A read-only registry that serves a folder of blobs, each named by its hash.

This module imports only the standard library, because it also runs in a container of its own.
"""

import re
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

_PATH = re.compile(r"/v2/[a-z]+/(manifests|blobs)/(sha256:([0-9a-f]{64}))")


class Pulls(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def blob(self, sha256: str) -> Path | None:
        raise NotImplementedError

    def do_GET(self) -> None:
        found = _PATH.fullmatch(self.path.partition("?")[0])
        if found and (file := self.blob(found[3])):
            kind = "application/vnd.oci.image.manifest.v1+json" if found[1] == "manifests" else ""
            self.send_file(file, {"Content-Type": kind, "Docker-Content-Digest": found[2]})
        else:
            self.answer(200 if self.path == "/v2/" else 404)

    def do_HEAD(self) -> None:
        self.do_GET()

    def send_file(self, file: Path, headers: dict[str, str]) -> None:
        try:
            stream = file.open("rb")
        except FileNotFoundError:
            return self.answer(404)
        with stream:
            self._start(200, stream.seek(0, 2), headers)
            if self.command != "HEAD" and stream.tell():
                stream.seek(0)
                self.connection.sendfile(stream)
        return None

    def answer(self, status: int, body: bytes = b"") -> None:
        self._start(status, len(body), {})
        self.wfile.write(body if self.command != "HEAD" else b"")

    def _start(self, status: int, size: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(size), **headers}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, because a line for each request would fill the trace."""

"""Runs in a container that has the module's cache volume, which a function cannot mount itself.

It keeps files below /files/, for callers with the token. It serves those in blobs/ as a registry.
"""

import hashlib
import hmac
import json
import os
import re
import tempfile
import threading
import time
from contextlib import suppress
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kiln.oci.server import Pulls
else:
    from server import Pulls

ROOT = Path("/volume")
FOLDERS = ("blobs", "entries", "notes", "partial", "pins", "warnings")
KEPT_DAYS = 14
_NAME = re.compile(rf"/files/((?:{'|'.join(FOLDERS)})/(?:\w[\w.+-]*)?)")


class FileHandler(Pulls):
    def blob(self, sha256: str) -> Path:
        return _used(ROOT / "blobs" / sha256)

    def do_GET(self) -> None:
        if self.path.startswith("/v2/"):
            super().do_GET()
        elif (path := self._file()) and path.is_dir():
            self.answer(200, json.dumps(sorted(each.name for each in path.iterdir())).encode())
        elif path:
            self.send_file(_used(path), {})

    def do_PUT(self) -> None:
        if path := self._file():
            with tempfile.NamedTemporaryFile(dir=ROOT / "partial") as file:
                left, digest = int(self.headers["Content-Length"]), hashlib.sha256()
                while left and (piece := self.rfile.read(min(left, 1 << 20))):
                    left -= file.write(piece)
                    digest.update(piece)
                file.flush()
                is_wrong = path.parent.name == "blobs" and path.name != digest.hexdigest()
                self.answer(400 if left or is_wrong else _place(Path(file.name), path))

    def do_DELETE(self) -> None:
        if path := self._file():
            path.unlink(missing_ok=True)
            self.answer(200)

    def _file(self) -> Path | None:
        found = _NAME.fullmatch(self.path)
        if found and hmac.compare_digest(self.headers.get("Token", ""), os.environ["TOKEN"]):
            return ROOT / found[1]
        self.close_connection = True
        self.answer(403)
        return None


def _place(file: Path, path: Path) -> int:
    """An entry is written once. Any other file is replaced."""
    file.chmod(0o644)
    (ready := file.with_suffix(".ready")).hardlink_to(file)
    try:
        path.hardlink_to(ready) if path.parent.name == "entries" else ready.replace(path)
    except FileExistsError:
        return 412
    finally:
        ready.unlink(missing_ok=True)
    return 200


def _used(path: Path) -> Path:
    with suppress(FileNotFoundError):
        os.utime(path)
    return path


def _collect() -> None:
    """Once a day, after the call has had time to say what it uses. Pins stay."""
    mark, now = ROOT / "collected", time.time()
    if not mark.exists() or mark.stat().st_mtime < now - 86400:
        time.sleep(20)
        for path in (p for name in FOLDERS if name != "pins" for p in (ROOT / name).iterdir()):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < now - KEPT_DAYS * 86400:
                    path.unlink()
        mark.touch()


if __name__ == "__main__":
    for name in FOLDERS:
        (ROOT / name).mkdir(exist_ok=True)
    threading.Thread(target=_collect, daemon=True).start()
    # The container's own network, which only the Dagger engine is on.
    ThreadingHTTPServer(("", 80), FileHandler).serve_forever()

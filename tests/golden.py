"""Holds keys and bytes to tests/fixtures/golden.json: neither may change by accident.

KILN_UPDATE_GOLDEN=1 records new keys, with their bytes. It never records new bytes for an old key.
"""

import hashlib
import json
import os
import zipfile

from support import ROOT

FILE = ROOT / "tests/fixtures/golden.json"


def check(name, key, sha256=None, version=None, detail="", file=FILE):
    """`version` is the one in cache_versions.py that stands for the code which made the bytes."""
    known = json.loads(file.read_text()) if file.exists() else {}
    then, now = known.get(name, {}), {"key": key, **({"sha256": sha256} if sha256 else {})}
    if then == now:
        return
    if then.get("key") == key:
        raise AssertionError(
            f'The bytes of "{name}" changed, but its key did not, so a store would serve the old '
            f"bytes. Undo the change, or raise {version} in ci/kiln/plan/cache_versions.py and "
            f"run `make golden`.\n{detail}"
        )
    if not os.environ.get("KILN_UPDATE_GOLDEN"):
        raise AssertionError(
            f'The key of "{name}" changed, so every user builds it again after upgrading. If its '
            "bytes can change too, run `make golden`, and say so in CHANGELOG.md. If they "
            "cannot, keep the change out of the key."
        )
    file.write_text(json.dumps(known | {name: now}, indent=1, sort_keys=True) + "\n")


def listing(wheel):
    """All of a wheel but its compressed bytes, which are the work of some zlib."""
    with zipfile.ZipFile(wheel) as archive:
        members = [
            [m.filename, m.date_time, m.external_attr, m.compress_type, digest(archive.read(m))]
            for m in archive.infolist()
        ]
    return json.dumps([wheel.name, members]).encode()


def digest(content):
    return hashlib.sha256(content).hexdigest()

"""Which revision of kiln this is. Its files say so even where there is no git, as under Dagger."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

from kiln import process, resources
from kiln.files import sha256_json
from kiln.stack.lock import Commit, Sha256

# The folders of kiln's repository that every installed kiln has.
FOLDERS = ("ci/kiln", "ci/stacks", "docker", "bake")
WATCHED = (*FOLDERS, "pyproject.toml", "requirements")


class KilnRevision(BaseModel):
    # The hash of kiln's own files, by which a revision is found in a history.
    files: Sha256
    # Known in a checkout, and in a wheel that was built from one.
    commit: Commit | None = None
    dirty: bool | None = None

    def __str__(self) -> str:
        if self.commit and not self.dirty:
            return f"commit {self.commit[:12]}"
        changed = f"commit {self.commit[:12]} with uncommitted changes, " if self.commit else ""
        return f"{changed}files {self.files[:12]}"


# Release 0.1.0, whose receipts name no revision.
UNNAMED = KilnRevision(
    files="6ee68d8b958abd824bce0ff21622f02a6a98122cb2899a0d7bc6e0c2b00d9403",
    commit="ad4ea184a5494ea78f51bd75faae98c2d1cc96ae",
    dirty=False,
)


@cache
def current() -> KilnRevision:
    folders = {name: resources.ROOT / name for name in FOLDERS} | {"ci/kiln": resources.PACKAGE}
    return KilnRevision(files=_hash_folders(folders), **_commit_of(resources.ROOT))


def hash_checkout(root: Path) -> str:
    return _hash_folders({name: root / name for name in FOLDERS})


def hash_files(blobs: Mapping[str, str]) -> str:
    """`blobs` maps paths in the repository to git's ids, so that a commit needs no checkout."""
    return sha256_json({path: blob for path, blob in blobs.items() if _counts(PurePath(path))})


def _counts(path: PurePath) -> bool:
    """Not what Python, an editor or a file manager leaves, nor a wheel's copy of the others."""
    stray = any(part[0] in ".#" or part == "__pycache__" or part[-1] == "~" for part in path.parts)
    return not stray and not path.is_relative_to("ci/kiln/data")


def _hash_folders(folders: Mapping[str, Path]) -> str:
    blobs = {}
    for name, folder in folders.items():
        for file in folder.rglob("*"):
            if _counts(path := PurePath(name, file.relative_to(folder))) and file.is_file():
                content = file.read_bytes()
                blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
                blobs[path.as_posix()] = blob.hexdigest()
    return hash_files(blobs)


def _commit_of(root: Path) -> dict[str, Any]:
    if (root / ".git").exists():
        git = ["git", "--no-optional-locks", f"--git-dir={root / '.git'}", f"--work-tree={root}"]
        head = process.run([*git, "rev-parse", "--verify", "HEAD"], timeout=60)
        status = process.run([*git, "status", "--short", "--", *WATCHED], cwd=root, timeout=60)
        known = head.ok and status.ok
        return {"commit": head.output.strip(), "dirty": bool(status.output)} if known else {}
    # ci/hatch_build.py writes it.
    written = root / "revision.json"
    return dict(json.loads(written.read_bytes())) if written.exists() else {}

"""The model of receipt.json, which says what was built from what, and by which kiln."""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kiln import process, resources
from kiln.binaries.elf import printable
from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.masking import without_logins
from kiln.plan.revision import ResolvedStack
from kiln.stack.lock import Commit, Lock, Sha256

# The folders of kiln's repository that every installed kiln has.
FOLDERS = ("ci/kiln", "ci/stacks", "docker", "bake")
WATCHED = (*FOLDERS, "pyproject.toml", "requirements")

RECEIPT = "receipt.json"


class KilnRevision(BaseModel):
    """A revision of kiln. Its files identify it even where there is no git, as under Dagger."""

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


class StepReceipt(BaseModel):
    name: str
    key: str
    # The hash in the wheel's version, if that is not `key`.
    content_key: Sha256 | None = None
    needs: list[str]
    # Whether this build found the step in the store.
    cached: bool
    # If not, why it ran.
    reasons: list[str] = []
    # What the key is the hash of.
    inputs: dict[str, Any]
    # The source, or the image that the step starts from.
    source: str | None = None
    # The remaining fields describe the build that made the output, which may be an earlier one.
    builder: str | None = None
    seconds: float | None = None
    # The digest of the toolchain image if an image store kept it, else that of its packages.
    toolchain: str | None = None
    # "off", or why it was on.
    network: str | None = None
    jobs: int | None = None
    warnings: list[str] = []
    outputs: dict[str, str] = {}
    sccache: dict[str, dict[str, int]] = {}
    # How many HIP files were "split" by GPU target, and how many were compiled "whole".
    hip: dict[str, int] = {}
    # The compiles that ran without the compiler cache, counted by reason.
    uncached: dict[str, int] | None = None
    python_packages: list[str] = []
    system_packages: list[str] = []


class WheelReceipt(BaseModel):
    step: str
    filename: str
    name: str
    version: str
    sha256: str
    size: int
    # The newest symbol versions that its libraries need, as in {"GLIBC": "2.34"}.
    abi: dict[str, str] = {}


class LayerReceipt(BaseModel):
    digest: str
    size: int
    content: str
    media_type: str = ""


class ImageReceipt(BaseModel):
    digest: str
    layers: list[LayerReceipt]
    # Whether it, or the image on top of it, was started and passed its check.
    checked: bool = False
    # Its place in the image store, its name in the local Docker, and where it was pushed to.
    stored: str | None = None
    loaded: str | None = None
    pushed: str | None = None
    staged: str | None = None
    # The configuration of the system image, on which the others are assembled, and of an image
    # with `after_wheels`.
    config: dict[str, Any] | None = None


class ToolchainReceipt(BaseModel):
    name: str
    backend: str
    python: str
    image: str
    runtime_image: str
    # Each as a stack would write it, the most basic first. The last is the variant's own.
    definitions: list[dict[str, Any]]


class Receipt(BaseModel):
    format: Literal[1] = 1
    kiln: str
    stack: str
    variant: str
    platform: str
    # Every platform that the stack declares for this variant, and whether it is the default.
    platforms: list[str] = []
    is_default: bool = False
    gpu_archs: list[str]
    target: str
    builder: str
    # The checkout's commit and state, if there is a checkout.
    commit: str | None = None
    dirty: bool | None = None
    release: bool = False
    lock: Lock
    steps: list[StepReceipt]
    # The components that were left out, and why.
    skipped: dict[str, str] = {}
    wheels: list[WheelReceipt]
    # Step -> GPU target -> the pieces of code for it in that step's wheel.
    gpu_code: dict[str, dict[str, int]]
    images: dict[str, ImageReceipt]
    # The resolved stack, under its name in the stored format.
    blueprint: ResolvedStack | None = None
    # Release 0.1.0 wrote neither of these.
    toolchain: ToolchainReceipt | None = None
    kiln_revision: KilnRevision | None = None
    # Like `gpu_code`, for each library of the step. Release 0.1.0 lacks it too.
    gpu_libraries: dict[str, dict[str, dict[str, int]]] | None = None
    # Every Python that the variant lists. This build is for `toolchain.python`.
    pythons: list[str] = []
    # The values of the stack's `args`. The blueprint has them in their places.
    args: dict[str, str] = {}

    def without_logins(self) -> "Receipt":
        """Returns a copy without the logins that a stack's sources and commands can hold."""
        return parse(self.text().encode(), RECEIPT)

    def text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


# Release 0.1.0, whose receipts name no revision.
UNNAMED_REVISION = KilnRevision(
    files="6ee68d8b958abd824bce0ff21622f02a6a98122cb2899a0d7bc6e0c2b00d9403",
    commit="ad4ea184a5494ea78f51bd75faae98c2d1cc96ae",
    dirty=False,
)


def parse(content: bytes, where: str) -> Receipt:
    try:
        document = json.loads(content)
        if isinstance(document, dict) and document.get("format", 1) != 1:
            raise InputError(f"{where} has a format that this kiln cannot read", "Upgrade kiln.")
        return Receipt.model_validate(_without_logins(document))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join(filter(None, [" > ".join(map(str, problem["loc"])), problem["msg"]]))
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(
        f"{where} is not a receipt: {printable(cause)}", f"Name a {RECEIPT} that kiln wrote."
    )


def read(path: Path) -> Receipt:
    """Reads a receipt from its file, or from the output folder that holds it."""
    file = path / RECEIPT if path.is_dir() else path
    try:
        return parse(file.read_bytes(), str(file))
    except OSError as error:
        raise InputError(
            f"{file} cannot be read: {error.strerror}",
            "Name a receipt, or a build's output folder.",
        ) from None


@cache
def current_revision() -> KilnRevision:
    folders = {name: resources.ROOT / name for name in FOLDERS} | {"ci/kiln": resources.PACKAGE}
    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(_commit_of, resources.ROOT)
        return KilnRevision(files=_hash_folders(folders), **commit.result())


def hash_checkout(root: Path) -> str:
    return _hash_folders({name: root / name for name in FOLDERS})


def hash_files(blobs: Mapping[str, str]) -> str:
    """Hashes kiln's files. `blobs` maps their paths to git's ids, so a commit needs no checkout."""
    return sha256_json(
        {path: blob for path, blob in blobs.items() if _is_kiln_file(PurePath(path))}
    )


def _is_kiln_file(path: PurePath) -> bool:
    """Leaves out what Python, editors and file managers write, and a wheel's copy of the data."""
    stray = any(part[0] in ".#" or part == "__pycache__" or part[-1] == "~" for part in path.parts)
    return not stray and not path.is_relative_to("ci/kiln/data")


def _hash_folders(folders: Mapping[str, Path]) -> str:
    blobs = {}
    for name, folder in folders.items():
        for parent, below, files in os.walk(folder):
            inside = PurePath(name, os.path.relpath(parent, folder))
            below[:] = [each for each in below if _is_kiln_file(inside / each)]
            for file in filter(Path.is_file, (Path(parent, each) for each in files)):
                content, path = file.read_bytes(), f"{inside}/{file.name}"
                blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
                blobs[path] = blob.hexdigest()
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


def _without_logins(document: Any) -> Any:
    """Skips the lock, which cleans its own keys, and the images, whose digests must still hold."""
    if not isinstance(document, dict):
        return document
    return {k: v if k in ("lock", "images") else without_logins(v) for k, v in document.items()}

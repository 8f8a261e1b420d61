"""receipt.json: what was built from what."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kiln.binaries.region import printable
from kiln.errors import InputError
from kiln.masking import without_logins
from kiln.own_revision import KilnRevision
from kiln.plan.resolved_stack import ResolvedStack
from kiln.stack.lock import Lock, Sha256

RECEIPT = "receipt.json"


class StepReceipt(BaseModel):
    name: str
    key: str
    # Of a wheel whose version holds another hash than `key`: that hash.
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
    # From here on, of the build that made the output, which may be an earlier one.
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
    # Of the system image, on which the others are assembled.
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
    # Of its variant: every platform that the stack declares, and whether it is the default.
    platforms: list[str] = []
    is_default: bool = False
    gpu_archs: list[str]
    target: str
    builder: str
    # Of the checkout, where there is one.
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
    # All that its variant lists. This build is for the toolchain's.
    pythons: list[str] = []

    def without_logins(self) -> "Receipt":
        """A stack's sources, commands and variables can hold addresses with logins."""
        return parse(self.text().encode(), RECEIPT)

    def text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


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


def _without_logins(document: Any) -> Any:
    """The lock cleans its own keys. An image's configuration must stay what its digest names."""
    if not isinstance(document, dict):
        return document
    return {k: v if k in ("lock", "images") else without_logins(v) for k, v in document.items()}


def read(path: Path) -> Receipt:
    """`path` may also be the output folder that holds the receipt."""
    file = path / RECEIPT if path.is_dir() else path
    try:
        return parse(file.read_bytes(), str(file))
    except OSError as error:
        raise InputError(
            f"{file} cannot be read: {error.strerror}",
            "Name a receipt, or a build's output folder.",
        ) from None

"""Finds the receipt and the image of an earlier build, and the revision of kiln that made it."""

import copy
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

from kiln.binaries.elf import printable
from kiln.errors import InputError
from kiln.oci import attachments
from kiln.oci.image import Image
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.receipt import (
    RECEIPT,
    UNNAMED_REVISION,
    KilnRevision,
    Receipt,
    current_revision,
    parse,
    read,
)
from kiln.stack.loaded import shipped_definition


@dataclass(frozen=True)
class Original:
    """An earlier build, to reproduce or to compare with."""

    name: str
    receipt: Receipt
    # The step of the image that was named, or else the build's target.
    target: str
    # The image's address by digest, or the folder of the receipt's file: whichever was named.
    address: Reference | None = None
    folder: Path | None = None

    async def image(self, registries: Registries) -> Image | None:
        """The image that the user named. The addresses inside a receipt are untrusted."""
        return await registries.read(self.address) if self.address else None


async def find(text: str, registries: Registries, platform: str | None = None) -> Original:
    path = Path(text, RECEIPT) if Path(text).is_dir() else Path(text)
    if path.is_file():
        return of_file(path, platform)
    if text.startswith((".", "/")) or text.endswith(".json") or Path(text).is_dir():
        raise InputError(f"there is no file {path}", "Name a receipt, its folder or an image.")
    return await of_image(text, registries, platform)


def of_file(path: Path, platform: str | None = None) -> Original:
    receipt = read(path)
    if platform not in (None, receipt.platform):
        raise InputError(f"{path} is not for {platform}", "Leave out --platform.")
    return Original(str(path), receipt, receipt.target, folder=path.parent)


async def of_image(text: str, registries: Registries, platform: str | None = None) -> Original:
    named = Reference.to_read(text, "the image")
    children = (await registries.fetch_as_index(named)).children
    images = {c.runs_on: c.digest for c in children if c.runs_on.startswith("linux/")}
    platform = platform or ("linux/amd64" if len(images) != 1 else min(images))
    if platform not in images:
        raise InputError(
            f"{named} has no image for {platform}",
            f"Choose --platform from: {printable(', '.join(images))}.",
        )
    address = named.at(images[platform])
    if (content := await attachments.read_file(registries, address, "receipt")) is None:
        raise InputError(
            f"{named} has no receipt attached",
            f"Name the {RECEIPT} of its build instead. A copy by another tool leaves it behind.",
        )
    receipt = parse(content, f"the receipt of {named}")
    steps = [name for name, image in receipt.images.items() if image.digest == address.digest]
    if not steps:
        raise InputError(
            f"the receipt that is attached to {named} is another image's", "Do not rely on it."
        )
    return Original(str(named), receipt, steps[-1], address)


def revision_of(receipt: Receipt) -> KilnRevision:
    return receipt.kiln_revision or UNNAMED_REVISION


def other_kiln(receipt: Receipt) -> str | None:
    """A message for the user if another revision of kiln made the receipt, or else None."""
    theirs, ours = revision_of(receipt), current_revision()
    if theirs.files == ours.files:
        return None
    guessed = "" if receipt.kiln_revision else "it names none, so it is of release 0.1.0, "
    return f"another revision of kiln made the receipt: {guessed}{theirs}. This is {ours}"


def with_its_toolchain(stack: dict[str, Any], receipt: Receipt) -> dict[str, Any]:
    """The stack, with the receipt's toolchain written out if the shipped one has since changed."""
    chain = receipt.toolchain.definitions if receipt.toolchain else []
    named = [(below, each["extends"]) for below, each in pairwise(chain) if "extends" in each]
    if all(below == shipped_definition(str(name)) for below, name in named):
        return stack
    nameless = [{key: each[key] for key in each if key != "extends"} for each in chain]
    stack = copy.deepcopy(stack)
    variants = stack.get("variants")
    # The loader refuses a malformed stack later.
    if isinstance(variants, dict) and isinstance(variant := variants.get(receipt.variant), dict):
        # Only the stack says where a toolchain's `early_files` are among its checkouts.
        if isinstance(own := variant.get("toolchain"), dict) and "parent" not in own:
            nameless[-1] = {key: own[key] for key in own if key != "extends"}
        variant["toolchain"] = reduce(lambda below, each: each | {"parent": below}, nameless)
    return stack

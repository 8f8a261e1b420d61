"""Compares staged images with the newest release, by the receipts that lie beside both."""

from kiln import receipt
from kiln.oci import attachments
from kiln.oci.manifests import Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.release import kernel_loss
from kiln.release.channel import Channel
from kiln.release.images.history import alias_of
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.release.kernel_loss import Counts


async def require_kernels(registries: Registries, layout: Layout, staged: Manifest) -> None:
    """An image that another tool built has no receipt, and is not compared."""
    if layout.dropped_kernels.everything:
        return
    for slot in (slot for slot in layout.slots if slot.kind == "runtime"):
        released = await registries.fetch(slot.at(alias_of(layout, Channel.release)))
        old, new = Origin.of(released), Origin.of(staged)
        if not (released and old and new and old.version < new.version):
            continue
        before = await _receipts(registries, slot.repository, released)
        after = await _receipts(registries, layout.staging, staged)
        for platform in sorted(before.keys() & after.keys()):
            counts = _comparable(before[platform], after[platform])
            kernel_loss.check(*counts, f"{layout.variant} {old.version}", layout.dropped_kernels)
        if slot.platform is None:
            return


def _comparable(old: receipt.Receipt, new: receipt.Receipt) -> tuple[Counts, Counts]:
    """By library where both receipts have that, and otherwise by step."""
    if old.gpu_libraries is None or new.gpu_libraries is None:
        return old.gpu_code, new.gpu_code
    return _by_library(old), _by_library(new)


def _by_library(of: receipt.Receipt) -> Counts:
    return {path: n for held in (of.gpu_libraries or {}).values() for path, n in held.items()}


async def _receipts(
    registries: Registries, repository: Reference, index: Manifest
) -> dict[str, receipt.Receipt]:
    found = {}
    for image in (repository.at(child.digest) for child in index.children):
        if content := await attachments.read_file(registries, image, "receipt"):
            parsed = receipt.parse(content, f"the receipt of {image}")
            found[parsed.platform] = parsed
    return found

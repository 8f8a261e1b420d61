"""Compares staged images with the newest release, by the receipts that lie beside both."""

from collections.abc import Mapping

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
            pair = before[platform], after[platform]
            is_fine = all(each.gpu_libraries is not None for each in pair)
            counts = (_by_library(each) if is_fine else each.gpu_code for each in pair)
            name = f"{layout.variant} {old.version}"
            kernel_loss.check(next(counts), next(counts), name, layout.dropped_kernels)
        if slot.platform is None:
            return


def _by_library(of: receipt.Receipt) -> Mapping[str, Mapping[str, int]]:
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

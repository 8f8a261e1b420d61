"""Writes tags, or on a dry run does not, and says which."""

from dataclasses import dataclass, field

from kiln.oci.manifests import Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries


@dataclass
class Report:
    dry_run: bool
    # Name -> digest.
    written: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    async def write(self, registries: Registries, target: Reference, manifest: Manifest) -> None:
        if not self.dry_run:
            await registries.put(target, manifest)
        self.written[str(target)] = manifest.digest

    def __str__(self) -> str:
        verb = "would write" if self.dry_run else "wrote"
        lines = [f"{verb} {name}@{digest}" for name, digest in self.written.items()]
        return "".join(f"{line}\n" for line in (*(lines or ["Nothing to write."]), *self.notes))

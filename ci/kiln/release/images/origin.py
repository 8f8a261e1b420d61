"""What a staged or public index says of the build that it came from."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from kiln.errors import InputError
from kiln.oci.manifests import Manifest

_FORMAT = "kiln.format"
_KEYS = (
    "org.opencontainers.image.version",
    "org.opencontainers.image.created",
    "org.opencontainers.image.revision",
    "kiln.variant",
)


@dataclass(frozen=True, order=True)
class Origin:
    """Builds are in the order of their versions, and within one, of when they were staged."""

    version: Version
    staged: str
    commit: str
    variant: str

    @classmethod
    def of(cls, manifest: Manifest | None) -> "Origin | None":
        """None for an image that kiln did not stage."""
        if manifest is None or _FORMAT not in manifest.annotations:
            return None
        if manifest.annotations[_FORMAT] != "1":
            raise InputError(f"a newer kiln wrote {manifest.digest}", "Upgrade kiln.")
        try:
            version, *rest = (manifest.annotations[key] for key in _KEYS)
            return cls(Version(version), *rest)
        except (KeyError, InvalidVersion):
            return None

    @property
    def annotations(self) -> dict[str, str]:
        values = (str(self.version), self.staged, self.commit, self.variant)
        return {_FORMAT: "1", **dict(zip(_KEYS, values, strict=True))}

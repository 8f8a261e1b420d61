"""Any image's manifest or index, kept as the bytes that its digest is of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from kiln.files import canonical_json
from kiln.oci.image import INDEX, MANIFEST, digest_of

INDEX_TYPES = (INDEX, "application/vnd.docker.distribution.manifest.list.v2+json")
TYPES = (*INDEX_TYPES, MANIFEST, "application/vnd.docker.distribution.manifest.v2+json")
# BuildKit marks an attestation with the digest of the image that it is about.
_ATTESTS = "vnd.docker.reference.digest"


class Descriptor(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    mediaType: str
    digest: Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]
    size: int
    platform: dict[str, Any] | None = None
    annotations: dict[str, str] | None = None

    @property
    def runs_on(self) -> str:
        return "/".join(str((self.platform or {}).get(key)) for key in ("os", "architecture"))


class _Document(BaseModel):
    mediaType: str = ""
    manifests: list[Descriptor] = []
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    annotations: dict[str, str] | None = None


@dataclass(frozen=True)
class Manifest:
    content: bytes
    media_type: str
    # An index has children. An image has blobs, of which its config is the first.
    children: tuple[Descriptor, ...]
    blobs: tuple[Descriptor, ...]
    annotations: Mapping[str, str]

    @classmethod
    def parse(cls, content: bytes, served_as: str) -> "Manifest":
        """Anything else raises ValueError."""
        found = _Document.model_validate_json(content)
        blobs = tuple(filter(None, (found.config, *(found.layers or ()))))
        media_type = found.mediaType or served_as
        return cls(content, media_type, tuple(found.manifests), blobs, found.annotations or {})

    @classmethod
    def index(cls, children: Iterable[Descriptor], annotations: Mapping[str, str]) -> "Manifest":
        entries = [child.model_dump(exclude_none=True) for child in children]
        document = {"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}
        return cls.parse(canonical_json(document | {"annotations": dict(annotations)}), INDEX)

    @property
    def digest(self) -> str:
        return digest_of(self.content)

    def described(self, config: Mapping[str, Any]) -> Descriptor:
        """This image as an index lists it."""
        platform = {key: config[key] for key in ("architecture", "os", "variant") if key in config}
        return Descriptor(
            mediaType=self.media_type, digest=self.digest, size=len(self.content), platform=platform
        )

    def children_for(self, platform: str) -> tuple[Descriptor, ...]:
        """That platform's images, and the attestations about them."""
        images = {child.digest for child in self.children if child.runs_on == platform}
        return tuple(
            child
            for child in self.children
            if child.digest in images or (child.annotations or {}).get(_ATTESTS) in images
        )

"""Images in a registry, each tagged v1-STEP-KEY. One repository is written, and others are read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.oci.image import Image
from kiln.oci.reference import Reference
from kiln.oci.registry import DamagedImageError, Registries
from kiln.oci.session import HiddenError, ImmutableTagError
from kiln.store.protocol import LAYOUT


@dataclass(frozen=True)
class ImageStore:
    registries: Registries
    own: Reference | None = None
    others: Sequence[Reference] = ()

    @classmethod
    def open(
        cls, registries: Registries, own: str | None, others: Sequence[str] | None
    ) -> "ImageStore":
        read = [Reference.of_repository(text, "--read-image-store") for text in others or ()]
        return cls(registries, Reference.of_repository(own, "--image-store") if own else None, read)

    async def check_writable(self) -> None:
        if self.own:
            await self.registries.check_push(self.own)

    async def get(self, kind: str, key: str, warn: Callable[[str], None]) -> Image | None:
        """The first undamaged image for a key. No layer is downloaded. An outage raises."""
        for repository in self._repositories:
            try:
                if image := await self.registries.read(_tagged(repository, kind, key)):
                    return image
            except DamagedImageError as error:
                warn(f"{error.cause}. {error.next_step}")
            except HiddenError:
                warn(f"{repository} does not exist yet, or cannot be read without a login.")
        return None

    async def find(self, kind: str, key: str, image: Image) -> Reference | None:
        """Where exactly this image is kept under this key."""
        for repository in self._repositories:
            with suppress(HiddenError):
                for place in _places(repository, kind, key, image):
                    digest = await self.registries.resolve(place)
                    if digest == image.digest:
                        return place
                    if digest is None:
                        break
        return None

    async def put(self, kind: str, key: str, image: Image, work: Path) -> Image:
        """Keep an image, if there is a repository to write to. A tag that exists never moves."""
        if self.own is None:
            return image
        first, second = _places(self.own, kind, key, image)
        held = await self.registries.resolve(first)
        place = first if held in (None, image.digest) else second
        try:
            await self.registries.push(place, image, work)
        except ImmutableTagError:
            # Another build took the tag while the layers went up.
            await self.registries.push(place := second, image, work)
        return image.held_by(place)

    @property
    def _repositories(self) -> list[Reference]:
        return [self.own, *self.others] if self.own else [*self.others]


def _tagged(repository: Reference, kind: str, key: str) -> Reference:
    return replace(repository, tag=f"{LAYOUT}-{kind}-{key}")


def _places(repository: Reference, kind: str, key: str, image: Image) -> tuple[Reference, ...]:
    """The key's tag, and the one for an image that differs from the first to have that key."""
    own = image.digest.removeprefix("sha256:")[:16]
    return _tagged(repository, kind, key), _tagged(repository, kind, f"{key}-{own}")

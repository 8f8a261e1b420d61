"""What a channel has been given so far, read from the public tags themselves."""

from contextlib import suppress
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from kiln.oci.catalogue import Catalogue
from kiln.release.channel import Channel
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.tasks import each


@dataclass(frozen=True, order=True)
class Promoted:
    version: Version
    # It tells nightlies of one version apart. Releases go by their version alone.
    staged: str
    name: str

    @classmethod
    def of(cls, origin: Origin, layout: Layout, channel: Channel) -> "Promoted":
        if channel is Channel.release:
            return cls.release(origin.version, layout)
        name = layout.names.commit.replace("{commit}", origin.commit)
        return cls(origin.version, origin.staged, name)

    @classmethod
    def release(cls, version: Version, layout: Layout) -> "Promoted":
        return cls(version, "", layout.names.version.replace("{version}", str(version)))


def alias_of(layout: Layout, channel: Channel) -> str:
    return layout.names.latest if channel is Channel.release else layout.names.nightly


async def history(catalogue: Catalogue, layout: Layout, channel: Channel) -> list[Promoted]:
    """All that the aliases could point to, oldest first."""
    slot = layout.slots[0]
    tags = await catalogue.tags(slot.repository)
    if channel is Channel.nightly:
        named = [slot.repository.tagged(t) for t in tags if slot.commit_in(layout.names, t)]
        origins = map(Origin.of, await each(catalogue.registries.fetch, named))
        found = [
            Promoted.of(origin, layout, channel)
            for origin in origins
            if origin and origin.variant == layout.variant
        ]
    else:
        # The tag alone says the version, so releases from before kiln count too.
        found = []
        for text in filter(None, (slot.find(layout.names.version, tag) for tag in tags)):
            with suppress(InvalidVersion):
                if not (version := Version(text)).is_prerelease:
                    found.append(Promoted.release(version, layout))
    return sorted({entry for entry in found if slot.at(entry.name).tag in tags})

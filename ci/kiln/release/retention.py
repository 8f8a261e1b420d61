"""Which nightlies are old."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kiln.release.channel import is_among
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import Release


@dataclass(frozen=True)
class Retention:
    keep: int
    pinned: Collection[str] = ()

    def old(self, oldest_first: Sequence[str], unfinished: Collection[str] = ()) -> list[str]:
        """An unfinished nightly takes no kept one's place."""
        counted = [index for index, each in enumerate(oldest_first) if each not in unfinished]
        before = counted[-self.keep] if len(counted) >= self.keep else 0
        return [each for each in oldest_first[:before] if not is_among(each, self.pinned)]


# By variant.
Retentions = Callable[[str], Retention]


def retention_of(
    loaded: LoadedStack | None, keep: int | None, pins: Sequence[str], variant: str
) -> Retention:
    """What the stack says of a variant, unless `keep` is given."""
    spec = loaded.stack.release if loaded else Release()
    if loaded and variant in loaded.stack.variants:
        spec = loaded.select(variant, None).stack.release
    return Retention(keep or spec.keep, (*spec.pinned, *pins))

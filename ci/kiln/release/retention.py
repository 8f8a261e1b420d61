"""Which nightlies are old."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kiln.release.channel import is_among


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

"""The error for a size budget, which names what takes the room."""

from collections import Counter
from collections.abc import Mapping

from kiln.binaries.region import printable
from kiln.errors import KilnError
from kiln.report.units import size

_SHOWN = 5


def over_budget(
    subject: str, found: int, key: str, budget: int, paths: Mapping[str, int]
) -> KilnError:
    folders = Counter[str]()
    for path, count in paths.items():
        folders[f"{path.rpartition('/')[0]}/"] += count
    lines = [f"{subject} is {size(found)}, over the {size(budget)} of checks.{key}"]
    for title, sizes in (("files", Counter(paths)), ("folders, by their own files", folders)):
        lines.append(f"  Its biggest {title}:")
        lines += [f"  {size(n):>10}  {printable(path)}" for path, n in sizes.most_common(_SHOWN)]
    return KilnError("\n".join(lines), f"Make it smaller, or raise checks.{key}.")

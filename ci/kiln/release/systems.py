"""Which well-known systems a set of wheels will not install on, for want of a newer glibc."""

import re
from collections.abc import Iterable

from packaging.utils import parse_wheel_filename

# Each system's glibc is 2.N.
_GLIBC = {
    "RHEL 8": 28,
    "Ubuntu 20.04": 31,
    "Debian 11": 31,
    "RHEL 9": 34,
    "Amazon Linux 2023": 34,
    "Ubuntu 22.04": 35,
    "Debian 12": 36,
    "RHEL 10": 39,
    "Ubuntu 24.04": 39,
    "Debian 13": 41,
}


def limits(filenames: Iterable[str]) -> list[str]:
    """A sentence for the wheel that needs the newest glibc, and for each that does not say."""
    needed, found = dict[str, int](), []
    for name in sorted(filenames):
        platforms = {tag.platform for tag in parse_wheel_filename(name)[3]}
        if minors := re.findall(r"manylinux_2_(\d+)_", " ".join(platforms)):
            needed[name] = min(map(int, minors))
        elif all(each.startswith("linux") for each in platforms):
            found.append(
                f"{name} has no manylinux tag: it installs on any Linux, and may not load."
            )
    newest = max(needed, key=needed.__getitem__, default="")
    if too_old := [system for system, minor in _GLIBC.items() if minor < needed.get(newest, 0)]:
        found.append(
            f"{newest} needs glibc 2.{needed[newest]}, and will not install on "
            f"{', '.join(too_old)}. The manylinux toolchains build for glibc 2.28."
        )
    return found

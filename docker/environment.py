"""What a step's record says of the container that it ran in."""

import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def describe() -> dict[str, object]:
    python = {f"{each.name}=={each.version}" for each in metadata.distributions()}
    python.discard("kiln-tracked-files==0")
    query = ["dpkg-query", "--show", "--showformat=${Package}=${Version} "]
    system = subprocess.check_output(query, text=True).split() if shutil.which(query[0]) else []
    return {
        "python_packages": sorted(python),
        "system_packages": sorted(system),
        "online": is_online(),
    }


def is_online() -> bool:
    """Whether any route leads elsewhere than to the loopback."""
    devices = set()
    for table, header, column in (("route", 1, 0), ("ipv6_route", 0, -1)):
        with suppress(OSError):
            rows = Path("/proc/net", table).read_text().splitlines()[header:]
            devices |= {row.split()[column] for row in rows}
    return bool(devices - {"lo"})

"""What a step's record says of the container that it ran in."""

import shutil
import subprocess
from importlib import metadata

import offline


def describe() -> dict[str, object]:
    python = {f"{each.name}=={each.version}" for each in metadata.distributions()}
    python.discard("kiln-tracked-files==0")
    query = ["dpkg-query", "--show", "--showformat=${Package}=${Version} "]
    system = subprocess.check_output(query, text=True).split() if shutil.which(query[0]) else []
    return {
        "python_packages": sorted(python),
        "system_packages": sorted(system),
        "online": offline.is_online(),
    }

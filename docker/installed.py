"""Runs in a finished image, and prints its Python packages as one line of JSON."""

import csv
import json
import os
import platform
import sys
import sysconfig
import warnings
from importlib import metadata
from pathlib import Path

# Docker mixes stderr into the output.
warnings.simplefilter("ignore")
environment = {
    "implementation_name": sys.implementation.name,
    "implementation_version": platform.python_version(),
    "os_name": os.name,
    "platform_machine": platform.machine(),
    "platform_python_implementation": platform.python_implementation(),
    "platform_system": platform.system(),
    "python_full_version": platform.python_version(),
    "python_version": ".".join(platform.python_version_tuple()[:2]),
    "sys_platform": sys.platform,
}
# lib64 is often a link to lib, and both are on the path.
places = dict.fromkeys(str(Path(place).resolve()) for place in sys.path if place)
packages = [
    {"name": each.name, "version": each.version, "place": place, "requires": each.requires or []}
    for place in places
    for each in metadata.distributions(path=[place])
    if each.read_text("METADATA") or each.read_text("PKG-INFO") or each.read_text("")
]
hashes: dict[str, dict[str, str]] = {}
for each in metadata.distributions(path=[sysconfig.get_path("platlib")]):
    for path, digest, *_ in filter(None, csv.reader((each.read_text("RECORD") or "").splitlines())):
        if digest and not path.endswith(".pyc"):
            hashes.setdefault(path, {})[each.name] = digest
shared = {path: list(owners) for path, owners in hashes.items() if len({*owners.values()}) > 1}
found = {"environment": environment, "packages": packages, "shared_files": shared}
print(f"\nkiln-installed {json.dumps(found)}", flush=True)

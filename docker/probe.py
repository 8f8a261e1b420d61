"""Runs in a finished image, and imports the packages of the wheels named as arguments."""

import sys
from importlib import import_module, metadata
from pathlib import Path


def packages(name: str) -> list[str]:
    paths = [file.parts for file in metadata.files(name) or [] if file.suffix in (".py", ".so")]
    found = sorted(filter(str.isidentifier, {parts[0].partition(".")[0] for parts in paths}))
    # Beside the package of its own name, a wheel may ship tests or examples that do not import.
    return [package for package in found if package.lower() == name.lower()] or found


for wheel in sys.argv[1:]:
    for package in packages(Path(wheel).name.partition("-")[0]):
        import_module(package)
        print(f"imported {package}")

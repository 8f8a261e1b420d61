"""Hashes what a path of the stack names, which is a folder or one file."""

import glob
from collections.abc import Collection
from pathlib import Path

from kiln.sources import tree


def scan_path(path: Path, project: Path, skip: Collection[Path]) -> tree.Tree:
    """For a file, the tree is that of its folder, with that file alone."""
    if path.is_dir():
        return tree.scan(path, project, (), skip)
    return tree.scan(path.parent, project, ["/*", f"!/{glob.escape(path.name)}"], skip)

"""Tells setuptools which files the source's commit holds.

In a checkout, setuptools-scm asks git, and so adds data files to a wheel. A source comes without
.git, so this module stands in as a file finder of setuptools.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

_LISTING = Path("/build/tracked.files")
_NAME = "kiln_tracked_files"
_ASKS_GIT = re.compile(rb"(?i)setuptools[-_.](scm|git\b(?!-))|\bpbr\b")


def offer(root: Path, project: Path, *, is_archive: bool) -> None:
    """Install the finder if the project asks git. pip builds an archive without git too."""
    declared = (project / name for name in ("pyproject.toml", "setup.cfg", "setup.py"))
    if is_archive or not any(_ASKS_GIT.search(f.read_bytes()) for f in declared if f.is_file()):
        return
    with tempfile.TemporaryDirectory() as empty:
        subprocess.run(["git", "init", "--quiet", "--bare", empty], check=True)
        command = ["git", f"--git-dir={empty}", "--work-tree=.", "ls-files", "-z", "--others"]
        command += ["--", ".", ":(exclude,attr:export-ignore)"]
        listed = subprocess.check_output(command, cwd=root)
    _LISTING.write_bytes(b"\0".join(bytes(root) + b"/" + n for n in listed.split(b"\0") if n))
    site = Path(sysconfig.get_path("purelib"))
    shutil.copyfile(__file__, site / f"{_NAME}.py")
    (info := site / f"{_NAME}-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kiln-tracked-files\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[setuptools.file_finders]\nkiln = {_NAME}:find\n")


def withdraw() -> None:
    """Have the finder list nothing from now on, as git does in an unpacked sdist."""
    _LISTING.write_bytes(b"")


def find(folder: str = "") -> list[str]:
    start = Path(folder).resolve()
    files = (Path(os.fsdecode(name)) for name in _LISTING.read_bytes().split(b"\0"))
    inside = (file for file in files if file.is_relative_to(start) and file.is_file())
    return [str(Path(folder, file.relative_to(start))) for file in inside]

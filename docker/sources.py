"""Lays out a step's sources: unpacked, patched, and with one time on every file."""

import glob
import os
import shutil
import stat
import subprocess
import tarfile
import zipfile
from pathlib import Path
from typing import Any

from console import Console, StepError

_MOUNTED, _JOB = Path("/in/source"), Path(__file__).parent
# The layer of a step's crates writes its settings here.
_CARGO = Path("/.cargo")


def lay_out(console: Console, spec: dict[str, Any], build: Path) -> Path:
    """Lay out the sources, set each input's variable, and return the folder to build in."""
    root = build / "src"
    folder = _unpack(spec["source"], root)
    apply = ["git", "apply", *(f"--exclude={glob.escape(name)}" for name in spec["unpatched"])]
    for index, name in enumerate(spec["patches"]):
        try:
            console.run([*apply, str(_JOB / f"{index}.patch")], cwd=str(root))
        except StepError as error:
            raise StepError(f"the patch {name} does not apply: {error}") from error
    for each in spec["inputs"]:
        os.environ[each["name"]] = str(_unpack(each, build / "inputs" / each["name"]))
        if each["named_in"]:
            _require_ref(each["name"], root, *each["named_in"])
    if (_CARGO / "git.lock").exists():
        _lock_git_crates(folder)
    for path in build.rglob("*"):
        os.utime(path, (spec["epoch"], spec["epoch"]), follow_symlinks=False)
    return folder


def _lock_git_crates(folder: Path) -> None:
    """Give each workspace a Cargo.lock. Without one, cargo takes no crate from git offline."""
    for manifest in (_CARGO / "manifests").read_text().splitlines():
        command = ["cargo", "locate-project", "--workspace", "--message-format=plain"]
        command.append(f"--manifest-path={os.path.normpath(folder / manifest)}")
        # The build itself reports a manifest that cargo cannot read.
        root = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        if root and not (lock := Path(root).with_name("Cargo.lock")).exists():
            shutil.copyfile(_CARGO / "git.lock", lock)


def _unpack(source: dict[str, Any], target: Path) -> Path:
    mounted = _MOUNTED / source["name"]
    if source["archive"]:
        unpacked = target.with_name("archive.unpacked")
        _extract(mounted / source["archive"], unpacked)
        entries = list(unpacked.iterdir())
        (entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked).rename(target)
    elif mounted.is_dir():
        shutil.copytree(mounted, target, symlinks=True)
    else:
        target.mkdir(parents=True)
    folder: Path = target / source["subdirectory"]
    if not folder.is_dir():
        raise StepError(f"the source has no subdirectory {source['subdirectory']}")
    return folder


def _extract(archive: Path, folder: Path) -> None:
    """Unpack a tar or zip file. Its content decides which, as a URL need not have a suffix."""
    folder.mkdir(parents=True)
    if tarfile.is_tarfile(archive):
        shutil.unpack_archive(archive, folder, "tar")
        return
    with zipfile.ZipFile(archive) as zipped:
        # zipfile itself drops modes and links.
        for member in zipped.infolist():
            path, mode = Path(zipped.extract(member, folder)), member.external_attr >> 16
            if stat.S_ISLNK(mode):
                path.unlink()
                path.symlink_to(os.fsdecode(zipped.read(member)))
            elif mode & 0o100:
                path.chmod(0o755)


def _require_ref(variable: str, root: Path, file: str, ref: str) -> None:
    if not ((root / file).is_file() and ref.encode() in (root / file).read_bytes()):
        raise StepError(
            f"the input {variable} is at {ref}, which {file} does not name: "
            "give the input the ref that this source asks for"
        )

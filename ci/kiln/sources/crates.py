"""The Rust crates that a source depends on, as "NAME VERSION" -> the hash of its file."""

import re
import shutil
import tarfile
import tempfile
import tomllib
from pathlib import Path, PurePosixPath
from typing import Any

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.files import sha256_json
from kiln.sources import declared, timeouts
from kiln.sources.tree import Tree

# How a Cargo.lock names the default registry, whichever mirror serves it.
DEFAULT_REGISTRY = "registry+https://github.com/rust-lang/crates.io-index"
CRATE = r"[A-Za-z0-9_-]+ [0-9][A-Za-z0-9.+-]*"


def locked(read: declared.Read, manifest: str, subject: object) -> dict[str, str] | None:
    """Returns the crates of the Cargo.lock beside or above the manifest, or None without one."""
    if read(manifest) is None:
        raise InputError(
            f"{subject} has no {manifest}", "Correct `crates`. It names Cargo.toml files."
        )
    for folder in PurePosixPath(manifest).parents:
        if (text := read(file := str(folder / "Cargo.lock"))) is not None:
            return _listed(text, f"{file} of {subject}")
    return None


def in_tree(tree: Tree) -> declared.Read:
    """Reads a tree's own files. An ignored Cargo.lock does not reach the build, so it is absent."""
    read = declared.in_folder(tree.folder)
    return lambda name: read(name) if name in tree.files else None


def dependencies_digest(tree: Tree) -> str:
    """Hashes the Cargo.toml files' dependencies, for a folder that has no Cargo.lock."""
    read, tables = in_tree(tree), list[Any]()
    for name in sorted(n for n in tree.files if PurePosixPath(n).name == "Cargo.toml"):
        try:
            manifest = tomllib.loads(read(name) or "")
        except ValueError as error:
            raise InputError(f"{name} cannot be read: {error}", "Fix it.") from None
        tables.append(repr([item for item in manifest.items() if item[0] != "package"]))
    return sha256_json(tables)[:12]


def resolve(fetched: Path, manifest: str, subject: object, *, is_archive: bool) -> dict[str, str]:
    """Returns the crates of a source's copy. Without a Cargo.lock, the host's cargo chooses."""
    folder = _unpacked(fetched) if is_archive else fetched
    if (found := locked(declared.in_folder(folder), manifest, subject)) is not None:
        return found
    if not shutil.which("cargo"):
        raise InputError(
            f"{subject} has no Cargo.lock, and there is no cargo to choose its crates",
            "Commit a Cargo.lock, or install cargo and lock again.",
        )
    command = ["cargo", "generate-lockfile", f"--manifest-path={folder / manifest}"]
    # Cargo obeys the settings in its working folder, and those can name programs to run.
    with tempfile.TemporaryDirectory() as empty, timeouts.waiting_for("cargo's registry"):
        done = process.run(command, cwd=Path(empty), timeout=timeouts.TOTAL_SECONDS)
    if not done.ok:
        is_outage = done.code == 124 or re.search("network error|download of", done.errors)
        raise (ServiceError if is_outage else InputError)(
            f"cargo cannot choose the crates of {subject}: {done.complaint}",
            "Check that `cargo generate-lockfile` works on this machine.",
        )
    return locked(declared.in_folder(folder), manifest, subject) or {}


def _listed(text: str, where: str) -> dict[str, str]:
    found = {}
    try:
        for package in tomllib.loads(text).get("package", ()):
            crate, source = f"{package['name']} {package['version']}", package.get("source")
            if source not in (None, DEFAULT_REGISTRY):
                raise InputError(
                    f"{where} takes {crate} from git or another registry, which kiln cannot fetch",
                    "Put `network: true` in place of `crates`.",
                )
            if source:
                if not re.fullmatch(CRATE + " [0-9a-f]{64}", f"{crate} {package['checksum']}"):
                    raise ValueError(f"{crate!r} is no crate with a checksum")
                found[crate] = package["checksum"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{where} cannot be read: {error}", "Write it again with `cargo generate-lockfile`."
        ) from None
    return found


def _unpacked(fetched: Path) -> Path:
    (archive,) = fetched.iterdir()
    folder = fetched / "unpacked"
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            if hasattr(tarfile, "data_filter"):
                tar.extractall(folder, filter="data")
            else:
                # Debian 12's Python has no filters. Without links, no file can land outside.
                for member in filter(tarfile.TarInfo.isfile, tar):
                    if not {"", ".."} & {*member.name.split("/")}:
                        tar.extract(member, folder, set_attrs=False)
    else:
        shutil.unpack_archive(archive, folder, "zip")
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder

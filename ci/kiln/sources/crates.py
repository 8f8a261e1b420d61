"""The Rust crates that a source depends on, and the Cargo workspace that it lies in.

A registry's crate is pinned as "NAME VERSION" -> the hash of its file. A crate from git is pinned
as "NAME VERSION git+URL" -> its commit, where the URL may end in a query such as ?tag=v1.
"""

import json
import posixpath
import re
import shutil
import tarfile
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qsl

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.files import sha256_json
from kiln.masking import without_login
from kiln.sources import declared, timeouts
from kiln.sources.kinds import GitSource
from kiln.sources.tree import Tree

# How a Cargo.lock names the default registry, whichever mirror serves it.
DEFAULT_REGISTRY = "registry+https://github.com/rust-lang/crates.io-index"
_RELEASE = r"[A-Za-z0-9_-]+ [0-9][A-Za-z0-9.+-]*"
_GIT = r"git\+(?:https?|ssh|git|file)://[!$-~]+"
CRATE = f"{_RELEASE}(?: {_GIT})?"
# The two folders of a fetched commit: its files, and a link to each crate that cargo takes from it.
REPOSITORY, _LINKS = "repository", "crates"
_DEPENDENCY_TABLES = ("dependencies", "build-dependencies", "dev-dependencies")

_Table = dict[str, Any]


def locked(read: declared.Read, manifest: str, subject: object) -> dict[str, str] | None:
    """Returns the crates of the manifest's workspace, or None if that has no Cargo.lock."""
    if read(manifest) is None:
        raise InputError(
            f"{subject} has no {manifest}", "Correct `crates`. It names Cargo.toml files."
        )
    if lacking := outside(read, manifest):
        raise InputError(
            f"{manifest} needs {lacking}, which lies outside {subject}",
            "Make the top of the workspace the source, and the project its subdirectory:\n"
            "    source: {path: ..}\n    subdirectory: FOLDER",
        )
    for folder in PurePosixPath(workspace_of(read, manifest) or manifest).parents:
        if (text := read(file := str(folder / "Cargo.lock"))) is not None:
            return _listed(text, f"{file} of {subject}")
    return None


def used_by(read: declared.Read, manifest: str) -> set[str]:
    """Returns the names of the crates that one needs. A workspace's Cargo.lock also has others."""
    lock = posixpath.join(posixpath.dirname(workspace_of(read, manifest) or manifest), "Cargo.lock")
    edges: dict[str, list[str]] = {}
    # `locked` reports a file that cannot be read.
    with suppress(KeyError, TypeError, AttributeError):
        for package in _manifest(read, lock)["package"]:
            names = (each.split()[0] for each in package.get("dependencies", ()))
            edges.setdefault(package["name"], []).extend(names)
    found, todo = set[str](), [str(_table(_manifest(read, manifest), "package").get("name"))]
    while todo:
        found.add(name := todo.pop())
        todo += edges.pop(name, ())
    return found


def workspace_of(read: declared.Read, manifest: str) -> str | None:
    """Returns the root manifest of a crate's workspace. It may lie outside the source."""
    own = _manifest(read, manifest)
    if "workspace" in own:
        return manifest
    if isinstance(named := _table(own, "package").get("workspace"), str):
        return _manifest_in(named, manifest)
    for folder in PurePosixPath(manifest).parents[1:]:
        if "workspace" in (above := _manifest(read, root := str(folder / "Cargo.toml"))):
            excluded = _table(above, "workspace").get("exclude", ())
            if not any(PurePosixPath(manifest).is_relative_to(folder / e) for e in excluded):
                return root
    return None


def outside(read: declared.Read, manifest: str) -> str | None:
    """Names what a crate needs from above the source's top: its workspace, or another crate."""
    own, root = _manifest(read, manifest), workspace_of(read, manifest)
    tables = [_table(own, "package"), *_dependency_tables(own)]
    entries = [e for table in tables for e in table.values() if isinstance(e, dict)]
    if root.startswith("../") if root else any(each.get("workspace") for each in entries):
        return "a Cargo workspace"
    paths = (each["path"] for each in entries if isinstance(each.get("path"), str))
    return next(
        (f"the crate {p}" for p in paths if _manifest_in(p, manifest).startswith("../")), None
    )


def from_git(pins: Mapping[str, str]) -> dict[str, GitSource]:
    """Returns the commits that hold these crates, as the `inputs` of their step.

    An input's name is in its path, which sccache hashes. So two commits share no cached object.
    """
    found = {}
    for commit in sorted({pin for crate, pin in pins.items() if is_from_git(crate)}):
        own = sorted(crate.split() for crate, pin in pins.items() if pin == commit)
        url = own[0][2].removeprefix("git+").partition("?")[0]
        releases = tuple(sorted({f"{name} {version}" for name, version, _ in own}))
        name = f"{without_login(url)}@{commit}"
        found[_input_name(commit)] = GitSource(name, url, commit, crates=releases)
    return found


def is_from_git(crate: str) -> bool:
    return " git+" in crate


def git_replacements(pins: Mapping[str, str], inputs: str) -> str:
    """Returns the settings with which cargo takes each crate from git from its input's folder."""
    sources: _Table = {}
    for crate, commit in sorted(pins.items()):
        if is_from_git(crate):
            source, name = crate.split()[2], _input_name(commit)
            url, _, query = source.removeprefix("git+").partition("?")
            sources[source] = {"git": url, **dict(parse_qsl(query)), "replace-with": name}
            sources[name] = {"directory": f"{inputs}/{name}/{_LINKS}"}
    return "".join(f"source.{_toml(name)} = {_toml(each)}\n" for name, each in sources.items())


def git_lock(pins: Mapping[str, str]) -> str:
    """Returns a Cargo.lock of the crates from git. Offline, cargo adds the registry's itself."""
    text = "version = 3\n"
    for crate, commit in sorted(pins.items()):
        if is_from_git(crate):
            name, version, source = crate.split()
            text += f'[[package]]\nname = "{name}"\nversion = "{version}"\n'
            text += f"source = {_toml(f'{source}#{commit}')}\n"
    return text


def link_crates(source: GitSource, target: Path) -> None:
    """Makes a fetched commit a directory source of cargo's, as `cargo vendor` would.

    Each crate stays in its place, as it may read any file of its repository.
    """
    top = target / REPOSITORY
    files = (file for file in top.rglob("Cargo.toml") if not file.is_symlink())
    names = sorted((file.relative_to(top).as_posix() for file in files), key=lambda n: (len(n), n))
    read, found = declared.in_folder(top), dict[str, tuple[str, _Table]]()
    for name in names:
        # A repository may also hold templates, and manifests that are wrong on purpose.
        with suppress(KeyError, TypeError):
            alone = _standalone(read, name)
            release = f"{alone['package']['name']} {alone['package'].get('version', '0.0.0')}"
            found.setdefault(release, (name, alone))
    (target / _LINKS).mkdir()
    for release in source.crates:
        if release not in found:
            raise InputError(
                f"{source} has no crate {release}, though Cargo.lock says so",
                "Write that file again with `cargo generate-lockfile`.",
            )
        name, alone = found[release]
        folder = PurePosixPath(name).parent
        text = "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in alone.items())
        for file, content in {"Cargo.toml": text, ".cargo-checksum.json": '{"files": {}}'}.items():
            (top / folder / file).unlink(missing_ok=True)
            (top / folder / file).write_text(content, encoding="utf-8")
            (top / folder / file).chmod(0o644)
        (target / _LINKS / release.replace(" ", "-")).symlink_to(Path("..", REPOSITORY, folder))
    # A builder's cache keys hold the modes, and the umask is the user's.
    for each in (target, target / _LINKS):
        each.chmod(0o755)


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
            if source == DEFAULT_REGISTRY:
                if not re.fullmatch(_RELEASE + " [0-9a-f]{64}", f"{crate} {package['checksum']}"):
                    raise ValueError(f"{crate!r} is no crate with a checksum")
                found[crate] = package["checksum"]
            elif str(source).startswith("git+"):
                pin = re.fullmatch(f"({_RELEASE} {_GIT})#([0-9a-f]{{40}})", f"{crate} {source}")
                if not pin:
                    raise ValueError(f"{crate!r} is no crate with a git address and a commit")
                found[pin[1]] = pin[2]
            elif source is not None:
                raise InputError(
                    f"{where} takes {crate} from another registry, which kiln cannot fetch",
                    "Put `network: true` in place of `crates`.",
                )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{where} cannot be read: {error}", "Write it again with `cargo generate-lockfile`."
        ) from None
    return found


def _input_name(commit: str) -> str:
    return f"KILN_CRATES_{commit[:16]}"


def _manifest(read: declared.Read, name: str) -> _Table:
    """Cargo itself reports a manifest that cannot be read."""
    with suppress(ValueError):
        return {} if name.startswith(("../", "/")) else tomllib.loads(read(name) or "")
    return {}


def _manifest_in(folder: str, beside: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(beside), folder, "Cargo.toml"))


def _table(parent: _Table, name: str) -> _Table:
    return found if isinstance(found := parent.get(name), dict) else {}


def _dependency_tables(manifest: _Table) -> Iterator[_Table]:
    targets = _table(manifest, "target")
    for holder in (manifest, *(_table(targets, name) for name in targets)):
        yield from (_table(holder, name) for name in _DEPENDENCY_TABLES)


def _standalone(read: declared.Read, name: str) -> _Table:
    """Returns a manifest with all that it inherits from its workspace written out."""
    own = _manifest(read, name)
    shared = _table(_manifest(read, workspace_of(read, name) or name), "workspace")
    own.pop("workspace", None)
    (package := _table(own, "package")).pop("workspace", None)
    package |= {key: shared["package"][key] for key in _inherited(package)}
    own |= {key: shared[key] for key in _inherited(own)}
    for table in _dependency_tables(own):
        for key in _inherited(table):
            base, added = shared["dependencies"][key], table[key]
            base = {"version": base} if isinstance(base, str) else base
            features = [*base.get("features", ()), *added.get("features", ())]
            table[key] = base | {"features": features}
            # A member can turn these two on, but not off.
            table[key] |= {k: True for k in ("optional", "default-features") if added.get(k)}
    return own


def _inherited(table: _Table) -> Iterable[str]:
    return [key for key in table if _table(table, key).get("workspace") is True]


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_toml(key)} = {_toml(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)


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

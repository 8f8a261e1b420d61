"""Looks up the lock's pins for a stack's parts, and records each query."""

import glob
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kiln.files import sha256_json
from kiln.masking import without_login
from kiln.plan import patterns
from kiln.plan.steps import Copy, InstallLayer
from kiln.sources import crates, declared, tree
from kiln.sources.kinds import (
    ArchiveSource,
    FolderSource,
    GitSource,
    LockQuery,
    NoSource,
    PinnedSource,
    ReleaseSource,
)
from kiln.stack import layering
from kiln.stack.document import Node, shown
from kiln.stack.fields import Additions
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import Lock, git_key
from kiln.stack.model import Checkout, Compiled, Source, Sourced
from kiln.wheels.tags import Target

_CONDA_SUBDIRS = {"linux/amd64": "linux-64", "linux/arm64": "linux-aarch64"}


def asked_by_back_end(loaded: LoadedStack, step: str) -> LockQuery:
    """The query for a back end's extra requirements. Only the step's container can answer it."""
    return LockQuery("requirements", f"the build back end of {step} in {loaded.variant}")


def required_by_wheel(loaded: LoadedStack) -> LockQuery:
    """The query for the engine's dynamic dependencies, which may differ by platform and Python."""
    where = f"{loaded.variant} on {loaded.platform}, Python {loaded.toolchain.python}"
    return LockQuery("requirements", f"the wheel of engine in {where}")


def wheel_for(target: Target, files: Iterable[str]) -> str | None:
    """Returns the wheel that a target takes of a lock's entry.

    An entry that serves every target has all the release's wheels. The oldest glibc wins there.
    """
    target = replace(target, glibc=None)
    fitting = (name for name in sorted(files) if target.takes(name, None))
    return max(fitting, key=lambda name: target.rank(name)[0], default=None)


@dataclass
class Pins:
    loaded: LoadedStack
    lock: Lock
    image_overrides: dict[str, str]
    # Each query, and the steps that make it.
    asked: dict[LockQuery, set[str]] = field(default_factory=dict)
    # Whether folders are hashed. Only the queries for crates depend on their files.
    hashing: bool = True
    warnings: list[str] = field(default_factory=list)
    # Each folder is hashed once, however many platforms are planned.
    trees: dict[tuple[Path, tuple[str, ...]], tree.Tree] = field(default_factory=dict)

    def _ask(self, step: str, query: LockQuery) -> Any:
        self.asked.setdefault(query, set()).add(step)
        return self.lock.get(query)

    def image(self, step: str, name: str) -> str:
        """Returns an image by digest. This machine's override wins over the lock, and is never
        locked.
        """
        if name in self.image_overrides or "@" in name:
            return self.image_overrides.get(name, name)
        digest = self._ask(step, LockQuery("images", name))
        return f"{name}@{digest}" if digest else name

    def layer(
        self,
        step: str,
        additions: Additions,
        *,
        bounds: Sequence[str] = (),
        provided: Sequence[str] = (),
        options: Sequence[str] = (),
        complete: bool = True,
    ) -> tuple[InstallLayer, ...]:
        """Returns one layer, or none if it would add nothing.

        The lock is asked only if the list of Python packages is `complete`.
        """
        python, wanted = self.loaded.toolchain.python, additions.python_packages
        text = "\n".join(wanted)
        if wanted and complete:
            query = self.python_query(wanted, bounds, provided, options)
            if (pins := self._ask(step, query)) is not None:
                lines = ([name, *hashes] for name, hashes in sorted(pins.items()))
                text = "".join(" --hash=sha256:".join(line) + "\n" for line in lines)
        packages, conda = additions.packages, self._conda(step, additions)
        # Their installer runs on the image's own Python.
        packages = tuple(sorted({*packages, "python3-venv"})) if conda else packages
        layer = InstallLayer(
            python, packages, text, additions.setup, additions.before_packages, "", conda
        )
        if wanted_files := additions.early_files:
            entries = [(path[-1], node) for path, node in layering.early_files(self.loaded.root)]
            nodes = {name: node for name, node in entries if wanted_files.get(name) == node.value}
            paths = {name: (self.loaded.project / wanted_files[name]).resolve() for name in nodes}
            return (replace(layer, early_files=self.copies("early_files", nodes, paths)),)
        return (layer,) if layer.packages or text or layer.setup or layer.before_packages else ()

    def copies(
        self, key: str, nodes: Mapping[str, Node], paths: Mapping[str, Path]
    ) -> tuple[Copy, ...]:
        """Returns a key's files sorted by target, so that a file wins over the folder around it."""
        found = []
        for target, path in sorted(paths.items()) if self.hashing else ():
            if not path.exists():
                raise nodes[target].error(
                    f"{key} names {shown(path)}, which does not exist",
                    "Write each entry as PATH_IN_IMAGE: PATH, with the second from the stack file.",
                )
            if not (files := tree.scan_path(path, self.loaded.project, ())).files:
                raise nodes[target].error(
                    f"{key} names {shown(path)}, which has no files but those that git ignores",
                    "Commit them, or name each file in an entry of its own.",
                )
            self.warnings += patterns.left_out(key, nodes[target], path, files, {*paths.values()})
            found.append(Copy(target, files, not path.is_dir()))
        return tuple(found)

    def python_query(
        self,
        wanted: Sequence[str],
        bounds: Sequence[str],
        provided: Sequence[str],
        options: Sequence[str],
    ) -> LockQuery:
        python = self.loaded.toolchain.python
        # The key leaves out each option's line, and has one digest for all hashes.
        hashes = sorted(declared.values(options, declared.HASH))
        words = (text.split(" ")[:2] for text in options if not text.startswith(declared.HASH))
        named = {" ".join(pair).removesuffix(" -") for pair in words}
        named |= {f"{declared.HASH} {sha256_json(hashes)[:12]}"} if hashes else set()
        clauses = {
            f"{python}:": wanted,
            "within": bounds,
            "without": provided,
            "with": sorted(named),
        }
        key = " ".join(f"{word} {', '.join(texts)}" for word, texts in clauses.items() if texts)
        return LockQuery(
            "python",
            key,
            (python, *wanted),
            bounds=(*bounds,),
            provided=(*provided,),
            options=(*options,),
            target=self.loaded.target.tag,
        )

    def _conda(self, step: str, additions: Additions) -> str:
        subdir, environments = _CONDA_SUBDIRS[self.loaded.platform], {}
        for name, listed in additions.conda_environments.items():
            specs = [spec.replace("{python}", self.loaded.toolchain.python) for spec in listed]
            query = LockQuery("conda", f"{subdir}: {', '.join(specs)}", (subdir, *specs))
            named = [re.split("[=<>!~]", spec)[0] for spec in specs]
            environments[name] = {"named": named, "files": self._ask(step, query) or specs}
        return json.dumps(environments, sort_keys=True) if environments else ""

    def asked_by_back_end(self, step: str) -> list[str]:
        """Returns what the back end asked for. Most ask for nothing, so the lock may lack this."""
        return self._if_locked(step, asked_by_back_end(self.loaded, step))

    def required_by_wheel(self) -> list[str]:
        return self._if_locked("system", required_by_wheel(self.loaded))

    def _if_locked(self, step: str, query: LockQuery) -> list[str]:
        return list(self._ask(step, query)) if self.lock.get(query) else []

    def crates(self, step: str, source: PinnedSource, manifest: str) -> dict[str, str]:
        """Returns a source's crates, or none while the lock lacks them."""
        if isinstance(source, FolderSource):
            if (found := crates.locked(crates.in_tree(source.tree), manifest, source)) is not None:
                return found
            name = crates.dependencies_digest(source.tree)
        else:
            name = source.filename if isinstance(source, ReleaseSource) else source.pin
        query = LockQuery("crates", f"{name}: {manifest}", (manifest,), source)
        return dict(self._ask(step, query) or {}) if name else {}

    def declared(self, step: str, source: PinnedSource, file: str) -> list[str] | None:
        """Returns the entries of a file of a source, or None while the lock lacks them."""
        if isinstance(source, FolderSource):
            return declared.entries(declared.in_folder(source.tree.folder), file, source)
        if isinstance(source, NoSource):
            return []
        if not source.pin:
            return None
        name = source.filename if isinstance(source, ReleaseSource) else source.pin
        listed = self._ask(step, LockQuery("requirements", f"{name}: {file}", (file,), source))
        return None if listed is None else list(listed)

    def source(
        self, step: str, spec: Sourced, node: Node, patched: Sequence[str] = ()
    ) -> PinnedSource:
        source, node = spec.source, node.find("source")
        if source.git:
            url, name = source.git, git_key(source.release)
            if not re.match(r"[^/]*:", url):
                url = str(self.loaded.path_of(node.find("git")))
            former = git_key(f"{source.git}@{source.former_ref}")
            if source.former_ref and name not in self.lock.git and former in self.lock.git:
                name = former
            commit = self._ask(step, LockQuery("git", name, (url, source.ref or "HEAD")))
            return GitSource(name, url, commit or "", spec.submodules, spec.unchecked)
        if source.url:
            url, name = source.url, without_login(source.release)
            if url.startswith("file:"):
                url = unquote(url.removeprefix("file://"))
            elif not url.startswith(("http:", "https:")):
                url = str(self.loaded.path_of(node.find("url")))
            sha256 = self._ask(step, LockQuery("archives", name, (url,)))
            return ArchiveSource(name, url, sha256 or "")
        if source.path:
            more = spec.checkout if isinstance(spec, Compiled) else Checkout()
            folder = self.loaded.path_of(node.find("path"))
            has_crates = isinstance(spec, Compiled) and bool(spec.crates)
            found = self._tree(folder, source.exclude + more.exclude, always=has_crates)
            verbatim = source.verbatim + more.verbatim
            # A file that a patch changes does not reach the wheel as it is.
            verbatim += tuple(f"!/{glob.escape(name)}" for name in patched if verbatim)
            return FolderSource(source.path, found, verbatim, spec.submodules, spec.unchecked)
        indexes = self.loaded.stack.indexes
        index = (source.index, indexes.get(source.index, "")) if source.index else ()
        if source.sdist:
            files = self._ask(step, LockQuery("sdists", source.release, index)) or {"": ""}
            return ReleaseSource("sdist", source.sdist, min(files), files[min(files)], index)
        if not source.wheel:
            return NoSource()
        return self._wheel(step, source, index, node)

    def _wheel(
        self, step: str, source: Source, index: tuple[str, ...], node: Node
    ) -> ReleaseSource:
        assert source.wheel
        loaded, target = self.loaded, self.loaded.target
        # The wheel is published with the stack's own, so `checks.manylinux` limits it too.
        limit = loaded.stack.checks_of(loaded.variant).manylinux
        if limit and target.glibc:
            target = replace(target, glibc=min(target.glibc, int(limit.partition(".")[2])))
        query = LockQuery("wheels", source.release, index, target=target.tag)
        if not (files := self._ask(step, query)):
            return ReleaseSource("wheel", source.wheel, "", "", index)
        if not (filename := wheel_for(target, files)):
            raise node.error(
                f"{source.wheel} has no wheel for Python {target.python} on {loaded.platform}",
                "Choose another version, or build it from an sdist or git source.",
            )
        return ReleaseSource("wheel", source.wheel, filename, files[filename], index)

    def _tree(self, folder: Path, exclude: Sequence[str], *, always: bool) -> tree.Tree:
        loaded = self.loaded
        if not (self.hashing or always):
            return tree.Tree(folder, {})
        # A comment in the stack must not rebuild the project that it lies in.
        if (key := (folder, tuple(exclude))) not in self.trees:
            self.trees[key] = tree.scan(folder, loaded.project, exclude, loaded.own_files)
        return self.trees[key]

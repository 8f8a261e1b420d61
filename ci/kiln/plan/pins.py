"""Looks up the lock's pins for a stack's parts, and records each query."""

import glob
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging import tags
from packaging.utils import parse_wheel_filename

from kiln.masking import without_login
from kiln.plan.steps import Layer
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
from kiln.stack.document import Node
from kiln.stack.fields import PLATFORMS, Additions
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import Lock, git_key
from kiln.stack.model import Checkout, Compiled, Sourced

_NEWEST_GLIBC = 45
_CONDA_SUBDIRS = {"linux/amd64": "linux-64", "linux/arm64": "linux-aarch64"}


def asked_by_back_end(loaded: LoadedStack, step: str) -> LockQuery:
    """The query for a back end's extra requirements. Only the step's container can answer it."""
    return LockQuery("requirements", f"the build back end of {step} in {loaded.variant}")


def required_by_wheel(loaded: LoadedStack) -> LockQuery:
    """The query for the engine's dynamic dependencies, which may differ by platform and Python."""
    where = f"{loaded.variant} on {loaded.platform}, Python {loaded.toolchain.python}"
    return LockQuery("requirements", f"the wheel of engine in {where}")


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
        complete: bool = True,
    ) -> tuple[Layer, ...]:
        """Returns one layer, or none if it would add nothing.

        The lock is asked only if the list of Python packages is `complete`.
        """
        python, wanted = self.loaded.toolchain.python, additions.python_packages
        text = "\n".join(wanted)
        if wanted and complete:
            clauses = {f"{python}:": wanted, "within": bounds, "without": provided}
            key = " ".join(f"{word} {', '.join(texts)}" for word, texts in clauses.items() if texts)
            query = LockQuery("python", key, (python, *wanted), None, (*bounds,), (*provided,))
            if (pins := self._ask(step, query)) is not None:
                lines = ([name, *hashes] for name, hashes in sorted(pins.items()))
                text = "".join(" --hash=sha256:".join(line) + "\n" for line in lines)
        packages, conda = additions.packages, self._conda(step, additions)
        # Their installer runs on the image's own Python.
        packages = tuple(sorted({*packages, "python3-venv"})) if conda else packages
        layer = Layer(python, packages, text, additions.setup, additions.before_packages, "", conda)
        return (layer,) if layer.packages or text or layer.setup or layer.before_packages else ()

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
        """Returns the requirements in a file of a source, or None while the lock lacks them."""
        if isinstance(source, FolderSource):
            return declared.requirements(declared.in_folder(source.tree.folder), file, source)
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
        if not (files := self._ask(step, LockQuery("wheels", source.release, index))):
            return ReleaseSource("wheel", source.wheel, "", "", index)
        python, platform = self.loaded.toolchain.python, self.loaded.platform
        if not (filename := _best_wheel(list(files), python, platform)):
            raise node.error(
                f"{source.wheel} has no wheel for Python {python} on {platform}",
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


def _best_wheel(filenames: list[str], python: str, platform: str) -> str | None:
    """Prefer native to pure, and the oldest glibc, as the image's is not known while planning."""
    machine = PLATFORMS[platform]
    glibcs = ["1", "2010", "2014", *(f"_2_{minor}" for minor in range(5, _NEWEST_GLIBC + 1))]
    platforms = [*(f"manylinux{glibc}_{machine}" for glibc in glibcs), f"linux_{machine}"]
    version = (3, int(python.partition(".")[2]))
    cpython = f"cp3{version[1]}"
    for tag in (
        *tags.cpython_tags(version, [cpython], platforms),
        *tags.compatible_tags(version, cpython, platforms),
    ):
        for filename in sorted(filenames):
            if tag in parse_wheel_filename(filename)[3]:
                return filename
    return None

"""The engine's version and commit, and the resolved stack that a receipt records.

The version comes from `git describe` or from the user.
"""

import base64
import glob
import re
import shlex
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, Field

from kiln.errors import InputError, KilnError
from kiln.masking import without_login
from kiln.plan import patterns
from kiln.stack import layering
from kiln.stack.fields import GitUrl, Name
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.lock import Commit
from kiln.wheels.pins import OtherPlatformPins

_DESCRIBED = re.compile(r"(?P<tag>.+?)(?:-(?P<distance>[0-9]+)-g(?P<commit>[0-9a-f]+))?(-dirty)?")
_SCM = re.compile(rb"(?i)setuptools.(scm|git)|hatch.vcs|versioneer|versioningit|dunamai|\bpbr\b")

# The folder of the checkouts, beside the stack, and the name of the one that holds the project.
SOURCES = "sources"
PROJECT = "project"
# Keys that mean nothing more once a variant is chosen, and `timeout`, which would be too short for
# a reproduction without sccache.
_SETTLED = ("recipe", "variants", "backends", "platforms", "optional", "patches", "timeout")
_KEPT = ("format", "name", "indexes", "runtime", "checks")

PatchPath = Annotated[str, Field(pattern=r"^patches/[0-9]+/[^/\x00]*[^/\x00.]$")]


@dataclass(frozen=True)
class Clone:
    """A checkout that holds sources of the build."""

    folder: Path
    url: str = ""
    commit: str | None = None
    dirty: bool | None = None


@dataclass(frozen=True)
class Revision:
    # Without one, the engine keeps the version that its project gives it.
    version: str | None = None
    commit: str | None = None
    # What differs from the commit, or None if nobody can tell.
    changes: tuple[str, ...] | None = None
    clones: tuple[Clone, ...] = field(default=(), compare=False)
    # Whether the checkout is shallow, and has no version tag in the history that it holds.
    tags_cut_off: bool = False
    # The top of the checkout, if git refuses to read it as another user's and no version is given.
    distrusted: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "Revision":
        """Read a version, or the output of `git describe --tags --long --dirty`."""
        found = _DESCRIBED.fullmatch(text.strip())
        tag = _public(found["tag"]) if found else None
        if found is None or tag is None:
            raise InputError(
                f'--version "{text}" is not a public version',
                "Write it as 1.2.3, with no + part, or pass what `git describe --tags` prints.",
            )
        version = version_after(tag, int(found["distance"] or 0))
        return cls(version, found["commit"], ("the tree",) if found[4] else ())

    def with_changes(self, names: Sequence[str]) -> "Revision":
        return replace(self, changes=(*(self.changes or ()), *names)) if names else self

    def require_clean(self, what: str = "a release") -> None:
        if self.distrusted:
            cause, advice = _distrust(self.distrusted)
            raise KilnError(f"{what} needs a commit, but {cause}", f"{advice}.")
        if self.changes is None:
            raise KilnError(
                f"{what} needs a commit, and the source is not in a git checkout",
                'Build from one, or pass --version "$(git describe --tags --long --dirty)".',
            )
        if self.changes:
            more = f" and {len(self.changes) - 3} more" if len(self.changes) > 3 else ""
            raise KilnError(
                f"{what} needs a clean tree, but {', '.join(self.changes[:3])}{more} changed",
                "Commit or stash the changes.",
            )


class CheckoutOrigin(BaseModel):
    """Where a checkout came from, as far as the build could tell."""

    url: GitUrl | None = None
    commit: Commit | None = None
    dirty: bool | None = None


class ResolvedStack(BaseModel):
    """What another machine needs, beside the lock, to plan a build again. It names no host path."""

    # A whole stack of one variant, with no `extends`, `recipe` or `when`.
    stack: dict[str, Any]
    # Each patch that it names, in base64.
    patches: dict[PatchPath, str] = {}
    checkouts: dict[Name, CheckoutOrigin] = {}
    # The version that the engine was given.
    version: Annotated[str, Field(pattern=r"^[0-9][0-9a-z.!]*$")] | None = None


NO_REVISION = Revision()


def version_of_ref(ref: str | None) -> str | None:
    """Returns the version of a tag such as v1.2. A commit id is none, even if it is all digits."""
    version = _public(ref) if ref and ("." in ref or ref.startswith("v")) else None
    return str(version) if version else None


def reads_version(loaded: LoadedStack, part: Part) -> bool:
    """Whether a build must be told its version.

    A version that is written in pyproject.toml is replaced in the wheel instead, so that a new
    commit needs no container.
    """
    if not part.spec.source.path:
        return True
    try:
        text = (loaded.source_folder(part) / part.spec.subdirectory / "pyproject.toml").read_text(
            encoding="utf-8"
        )
        return "version" not in tomllib.loads(text)["project"]
    except (OSError, ValueError, KeyError, TypeError):
        return True


def check_history(loaded: LoadedStack, revision: Revision, *, release: bool) -> list[str]:
    """Warns where git cannot give the version, and refuses a release that needs git's version."""
    if revision.distrusted:
        cause, advice = _distrust(revision.distrusted)
        return [f"{cause}, so the build gets no version or commit from it. {advice}"]
    engine = next((part for part in loaded.parts() if part.name == "engine"), None)
    if not (revision.tags_cut_off and engine):
        return []
    cause = "the checkout is shallow and has no version tag, so git cannot give the version"
    advice = "Run `git fetch --unshallow --tags`, or pass --version"
    folder = loaded.source_folder(engine) / engine.spec.subdirectory
    files = filter(Path.is_file, (folder / n for n in ("pyproject.toml", "setup.py", "setup.cfg")))
    asks_git = reads_version(loaded, engine) and any(_SCM.search(f.read_bytes()) for f in files)
    if release and asks_git:
        raise KilnError(cause, f"{advice}.")
    return [f"{cause}. {advice}"]


def _distrust(top: Path) -> tuple[str, str]:
    """Why git does not read a checkout, and what to do about it."""
    command = shlex.join(["git", "config", "--global", "--add", "safe.directory", str(top)])
    return f"git does not read {top}, which another user owns", f"If you trust it, run `{command}`"


def version_after(tag: Version, distance: int) -> str:
    """Returns the version of a commit `distance` after a tag. It sorts before the next tag's."""
    if not distance:
        return str(tag)
    if tag.dev is not None:
        return f"{str(tag).rpartition('.')[0]}.dev{tag.dev + distance}"
    return re.sub("[0-9]+$", lambda last: str(int(last[0]) + 1), str(tag)) + f".dev{distance}"


def resolve_stack(
    loaded: LoadedStack,
    gpu_archs: Sequence[str],
    revision: Revision,
    other_platforms: OtherPlatformPins | None = None,
) -> ResolvedStack:
    whole, parts = loaded.root.plain(), list(loaded.parts())
    variant = whole["variants"][loaded.variant]
    variant |= {"gpu_archs": list(gpu_archs), "platforms": [loaded.platform]}
    variant |= {"pythons": [loaded.toolchain.python]} if loaded.pythons else {}
    stack = {key: whole[key] for key in _KEPT if whole.get(key)}
    stack["variants"] = {loaded.variant: variant}
    if loaded.stack.default_variant == loaded.variant:
        stack["default_variant"] = loaded.variant
    resolver = _Resolver(loaded, revision.clones, ResolvedStack(stack={}, version=revision.version))
    resolved = {part.name: resolver.part(part, {each.name for each in parts}) for part in parts}
    if files := loaded.stack.runtime.files:
        nodes = {target: loaded.root.find("runtime", "files", target) for target in files}
        stack["runtime"] |= {
            "files": {t: resolver.file(loaded.path_of(n)) for t, n in nodes.items()}
        }
    engine, kernels = resolved.pop("engine", None), resolved.pop("kernels", None)
    stack["components"] = resolved
    if engine:
        stack["engine"] = engine | ({"kernels": kernels} if kernels else {})
        # This stack has one platform, so it could not work them out again.
        stack["engine"] |= {"other_platforms": other_platforms} if other_platforms else {}
    for (*keys, target), node in layering.early_files(loaded.root):
        # The resolved stack lacks the tests, the other variants and their components.
        with suppress(KeyError):
            entries = reduce(getitem, keys, stack)
            entries[target] = resolver.file((loaded.project / str(node.value)).resolve())
    return resolver.made.model_copy(update={"stack": stack})


def public_url(remote: str) -> str | None:
    """Returns a remote's address without its login, or None if the remote is a folder."""
    address = re.sub("[?#].*", "", without_login(remote, literal=True))
    is_remote = re.fullmatch(r"[\w.-]+@[\w.-]+:\S+|(?i:https?|git|ssh)://[^\s/]+/\S*", address)
    return address if is_remote else None


class _Resolver:
    def __init__(self, loaded: LoadedStack, clones: Sequence[Clone], made: ResolvedStack) -> None:
        self.loaded = loaded
        self.clones = sorted(clones, key=lambda clone: -len(clone.folder.parts))
        self.made = made
        self.names = {self._clone_of(loaded.project).folder: PROJECT}

    def part(self, part: Part, present: set[str]) -> dict[str, Any]:
        plain = {key: value for key, value in part.node.plain().items() if key not in _SETTLED}
        plain["needs"] = [need for need in part.spec.needs if need in present]
        plain["patches"] = []
        for name, content in patterns.read_patches(part):
            plain["patches"].append(f"patches/{len(self.made.patches)}/{name}")
            self.made.patches[plain["patches"][-1]] = base64.b64encode(content).decode()
        if part.spec.source.wheel:
            plain.pop("inputs", None)
        places = [plain, *(plain.get("inputs") or {}).values()]
        for place, (spec, node) in zip(places, part.sources(), strict=True):
            if spec.source.path:
                folder = self.loaded.path_of(node.find("source", "path"))
                place["source"]["path"] = self._path(folder, part.name)
                if own := self._own_files(folder):
                    # Last, so that no other pattern lets them back in.
                    last = place["checkout"] if place.get("checkout") else place["source"]
                    listed = last.get("exclude") or []
                    last["exclude"] = [*([listed] if isinstance(listed, str) else listed), *own]
        return {k: v for k, v in plain.items() if v or k not in ("needs", "patches")}

    def file(self, path: Path) -> str:
        """Returns the source path of an entry of `runtime.files` or `early_files`."""
        if path.is_dir():
            return self._path(path, "files")
        return f"{self._path(path.parent, 'files')}/{path.name}"

    def _own_files(self, folder: Path) -> list[str]:
        """Patterns for the stack's files, which are never source."""
        inside = (file for file in self.loaded.own_files if file.is_relative_to(folder))
        return sorted(f"/{glob.escape(file.relative_to(folder).as_posix())}" for file in inside)

    def _path(self, folder: Path, user: str) -> str:
        clone = self._clone_of(folder)
        if clone.folder not in self.names:
            taken = user in self.names.values()
            self.names[clone.folder] = f"checkout-{len(self.names)}" if taken else user
        name = self.names[clone.folder]
        self.made.checkouts[name] = CheckoutOrigin(
            url=public_url(clone.url), commit=clone.commit, dirty=clone.dirty
        )
        return Path(SOURCES, name, folder.relative_to(clone.folder)).as_posix()

    def _clone_of(self, folder: Path) -> Clone:
        candidates = (*self.clones, Clone(self.loaded.project), Clone(folder))
        return next(clone for clone in candidates if folder.is_relative_to(clone.folder))


def _public(text: str) -> Version | None:
    try:
        version = Version(text)
    except InvalidVersion:
        return None
    return None if version.local else version

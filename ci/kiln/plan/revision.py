"""The engine's version and commit, from what `git describe` says or the user gives."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kiln.errors import InputError, KilnError
from kiln.stack.loaded import LoadedStack, Part

_DESCRIBED = re.compile(r"(?P<tag>.+?)(?:-(?P<distance>[0-9]+)-g(?P<commit>[0-9a-f]+))?(-dirty)?")
_SCM = re.compile(rb"(?i)setuptools.(scm|git)|hatch.vcs|versioneer|versioningit|dunamai|\bpbr\b")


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


NO_REVISION = Revision()


def version_of_ref(ref: str | None) -> str | None:
    """The version that a tag such as v1.2 stands for. A commit's id is none, even if all digits."""
    version = _public(ref) if ref and ("." in ref or ref.startswith("v")) else None
    return str(version) if version else None


def reads_version(loaded: LoadedStack, part: Part) -> bool:
    """Whether a build must be told its version. One that is written in pyproject.toml is replaced
    in the wheel instead, so that a new commit needs no container."""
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
    """Returns the warnings. A project that takes its version from git cannot be released so."""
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


def _public(text: str) -> Version | None:
    try:
        version = Version(text)
    except InvalidVersion:
        return None
    return None if version.local else version


def version_after(tag: Version, distance: int) -> str:
    """The version of a commit this far after a tag: one that sorts between it and the next."""
    if not distance:
        return str(tag)
    if tag.dev is not None:
        return f"{str(tag).rpartition('.')[0]}.dev{tag.dev + distance}"
    return re.sub("[0-9]+$", lambda last: str(int(last[0]) + 1), str(tag)) + f".dev{distance}"

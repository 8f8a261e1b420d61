"""A view is the record of what one folder of an index shows. Its pages are made from it alone.

The functions here compute what each kind of view becomes when a build is published.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from platform import machine
from typing import Annotated, Any, ClassVar, Literal

from packaging.version import Version
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from kiln.errors import InputError, KilnError
from kiln.release.index.storage import IndexStorage, update
from kiln.stack.fields import PLATFORMS
from kiln.wheels.tags import Target

RECORD = "_kiln.json"
NIGHTLY = "nightly"
ANY = "any"
FILENAME = r"[A-Za-z0-9][A-Za-z0-9_.+!-]*\.whl"

_Hex = Annotated[str, Field(pattern="^[0-9a-f]+$")]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True)
    # Fields that are left out while empty, so that publishing a stored build again changes no byte.
    _optional: ClassVar[tuple[str, ...]] = ("pythons", "generation", "claims", "released", "pruned")

    @model_serializer(mode="wrap")
    def _without_empty(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: value for k, value in dump(self).items() if value or k not in self._optional}


class IndexFile(_Frozen):
    project: Annotated[str, Field(pattern="^[a-z0-9-]+$")]
    version: str
    name: Annotated[str, Field(pattern=f"^{FILENAME}$")]
    # The wheel's folder: the commit for an engine's wheel, and the hash for any other wheel, which
    # all commits share.
    commit: _Hex
    sha256: _Hex
    size: int
    metadata_sha256: _Hex
    requires_python: str | None
    # How many earlier paths of this wheel a prune has retired.
    generation: int = 0

    @property
    def path(self) -> str:
        # The path holds the hash, so racing publishers cannot overwrite each other's bytes.
        folder = self.sha256[:16] + (f"-{self.generation}" if self.generation else "")
        return f"{self.commit}/_files/{folder}/{self.name}"


class IndexBuild(_Frozen):
    """The wheels of one version of one commit, for one variant."""

    commit: _Hex
    # The projects that users ask for, as a rule the engine alone, and their public versions.
    # The stored format calls them "leads".
    top_level: dict[str, str] = Field(alias="leads")
    # The projects that they require by a local version, and the platforms to wait for.
    pinned: tuple[str, ...]
    declared: tuple[str, ...]
    is_default: bool
    platforms: dict[str, tuple[IndexFile, ...]]
    # The Pythons to wait for.
    pythons: tuple[str, ...] = ()

    @property
    def files(self) -> set[IndexFile]:
        return {file for files in self.platforms.values() for file in files}

    @property
    def missing(self) -> list[str]:
        return [platform for platform in self.declared if platform not in self.platforms] + [
            f"Python {python} on {platform}"
            for platform in self.platforms
            for python in self.pythons
            if python not in (target.python for target in self.served(platform))
        ]

    def served(self, platform: str) -> dict[Target, tuple[IndexFile, ...]]:
        """Each Python that can install every project, and its files. This machine's is first."""
        files, found = self.platforms[platform], {}
        here = PLATFORMS.get(platform) or machine().replace("arm64", "aarch64")
        for target in Target.all_on(here, sys.version_info.minor):
            taken = tuple(f for f in files if target.takes(f.name, f.requires_python))
            if {f.project for f in taken} == {f.project for f in files}:
                found[target] = taken
        return found

    def versions_beside(self, other: "IndexBuild") -> list[Version]:
        return [
            Version(self.top_level[name])
            for name in sorted(self.top_level.keys() & other.top_level)
        ]


class View(_Frozen):
    format: Literal[1] = 1
    # The serial grows with each change of the pages.
    serial: int
    # Usually one build. A commit that was built again under a tag has two, and a new view has none.
    builds: tuple[IndexBuild, ...]
    # The files that a page may still list while the view moves.
    earlier: tuple[IndexFile, ...] = ()
    # The commits of this same version that the view has shown before.
    passed: tuple[str, ...] = ()
    # For a commit's view: whether it was published as a nightly, and then got every platform.
    nightly: bool = False
    shipped: bool = False
    # For a commit's view: the wheels that a publisher is uploading, which no prune may delete.
    claims: tuple[IndexFile, ...] = ()
    # For a commit's view: whether its release has begun, and whether a prune is deleting it.
    released: bool = False
    pruned: bool = False

    @property
    def files(self) -> set[IndexFile]:
        return {file for build in self.builds for file in build.files}

    @property
    def paths(self) -> set[str]:
        """The wheels that its pages link to, or are about to."""
        return {file.path for file in (*self.files, *self.earlier, *self.claims)}

    def dump(self) -> bytes:
        return self.model_dump_json(indent=1, by_alias=True).encode()


@dataclass(frozen=True)
class Place:
    # A commit, "nightly", a version, or nothing for the newest release.
    name: str
    variant: str

    @property
    def top(self) -> str:
        return f"{self.name}/" if self.name else ""

    @property
    def folder(self) -> str:
        return f"{self.top}{self.variant}/"

    def read(self, storage: IndexStorage) -> View | None:
        held = storage.read(self.folder + RECORD)
        return self._parse(storage, held.content) if held else None

    def change(self, storage: IndexStorage, change: Callable[[View | None], View]) -> View:
        def changed(content: bytes | None) -> bytes:
            return change(None if content is None else self._parse(storage, content)).dump()

        return self._parse(storage, update(storage, self.folder + RECORD, changed))

    def replace(self, storage: IndexStorage, seen: View, new: View | None) -> None:
        """Writes or deletes the record, unless it has changed since it was `seen`."""
        name = self.folder + RECORD
        if (held := storage.read(name)) and self._parse(storage, held.content) == seen:
            if new:
                storage.swap(name, new.dump(), held)
            else:
                storage.delete(name, held)

    def _parse(self, storage: IndexStorage, content: bytes) -> View:
        try:
            return View.model_validate_json(content)
        except ValidationError:
            raise damaged(storage, self.folder + RECORD) from None


def damaged(storage: IndexStorage, name: str) -> InputError:
    return InputError(
        f"{name} in {storage.location} is damaged, or a newer kiln wrote it",
        "Upgrade kiln, or restore that file.",
    )


def with_build(view: View | None, build: IndexBuild, *, nightly: bool) -> View:
    """A commit's view with a build added. It only grows: by a platform, a Python or a version."""
    if view is None:
        return View(serial=1, builds=(build,), nightly=nightly)
    if known := build_in(view, build):
        check_same(known, build)
        platforms = {
            name: _joined(known.platforms.get(name, ()), build.platforms.get(name, ()))
            for name in sorted({*build.platforms, *known.platforms})
        }
        is_default, declared = (
            build.is_default or known.is_default,
            build.declared or known.declared,
        )
        build = known.model_copy(
            update={"platforms": platforms, "declared": declared, "is_default": is_default}
            | {"pythons": build.pythons or known.pythons}
        )
    others = [each for each in view.builds if each != known]
    names = _hashes(build.files).items()
    return view.model_copy(
        update={
            "serial": view.serial + (build != known),
            "builds": tuple(sorted([*others, build], key=lambda each: str(each.top_level))),
            "nightly": view.nightly or nightly,
            "claims": tuple(file for file in view.claims if (file.name, file.sha256) not in names),
        }
    )


def with_claims(view: View, files: Iterable[IndexFile]) -> View:
    claims = sorted({*view.claims, *files} - view.files, key=lambda file: file.path)
    return view.model_copy(update={"claims": tuple(claims)})


def build_in(view: View, build: IndexBuild) -> IndexBuild | None:
    return next((each for each in view.builds if each.top_level == build.top_level), None)


def as_version(view: View | None, build: IndexBuild) -> View:
    """A version's view after a release. It stays with the first commit that was released as it."""
    if view is not None:
        check_same(view.builds[0], build)
        if view.builds[0].commit != build.commit:
            return view
    return forward(view, build)


def forward(view: View | None, build: IndexBuild) -> View:
    """A channel's view after a build is published to it. It moves only to a newer version.

    Of two commits with one version, the later publication wins, but the view never returns to a
    commit.
    """
    if view is None:
        return View(serial=1, builds=(build,))
    (shown,) = view.builds
    ours, theirs = build.versions_beside(shown), shown.versions_beside(build)
    if ours != theirs:
        moves, passed = ours > theirs, set[str]()
    elif build.commit == shown.commit:
        moves = (
            build.platforms.keys() > shown.platforms.keys()
            or build.files > shown.files
            or build.is_default > shown.is_default
        )
        passed = set(view.passed)
    else:
        moves, passed = build.commit not in view.passed, {*view.passed, shown.commit}
    if not moves:
        return view
    earlier = sorted({*view.earlier, *shown.files} - build.files, key=lambda file: file.path)
    return View(
        serial=view.serial + 1,
        builds=(build,),
        earlier=tuple(earlier),
        passed=tuple(sorted(passed)),
    )


def check_same(published: IndexBuild, build: IndexBuild) -> None:
    differing: set[str] = set()
    for platform in published.platforms.keys() & build.platforms:
        ours, theirs = build.served(platform), published.served(platform)
        for target in ours.keys() & theirs:
            differing |= _differing(ours[target], theirs[target])
    held = _hashes(published.files)
    differing |= {f.name for f in build.files if held.get(f.name, f.sha256) != f.sha256}
    if differing:
        version = " ".join(f"{name} {version}" for name, version in published.top_level.items())
        raise KilnError(
            f"{version} is already published from commit {published.commit[:12]}, with other "
            f"bytes: {', '.join(sorted(differing))}",
            "What is published never changes. Publish a new version, or the first build's wheels.",
        )


def _differing(ours: Sequence[IndexFile], theirs: Sequence[IndexFile]) -> set[str]:
    """The wheels that differ for one Python. A side may also hold other Pythons' pure wheels."""
    a, b = _hashes(ours).items(), _hashes(theirs).items()
    is_same = {f.project for f in ours} == {f.project for f in theirs} and (a <= b or b <= a)
    return set() if is_same else {name for name, _ in a ^ b}


def _joined(known: Sequence[IndexFile], more: Sequence[IndexFile]) -> tuple[IndexFile, ...]:
    return (*known, *(file for file in more if file.name not in _hashes(known)))


def _hashes(files: Iterable[IndexFile]) -> dict[str, str]:
    return {file.name: file.sha256 for file in files}

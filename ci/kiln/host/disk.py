"""`kiln disk`: finds what kiln holds on this machine, says whose it is, and frees it.

A project is a stack's name. A thing is freed only with all of the projects that use it, and not
while one of them is being built.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from docker import DockerClient
from docker.errors import APIError

from kiln import process
from kiln.builders.bakefile import PROJECT_MARK
from kiln.errors import InputError, ServiceError, choices
from kiln.files import EPOCH
from kiln.host import engines
from kiln.host.state import cache_dir, host_dir
from kiln.oci import daemon
from kiln.oci.image import SYSTEM_LABEL
from kiln.report.text import size
from kiln.store import history
from kiln.store.directory import DirectoryStore
from kiln.store.protocol import Record, Uses

# Stands for the projects of a thing that kiln made for none, or before it recorded them.
UNKNOWN = "?"
SHARED = "(shared)"
_NOBODY = frozenset([UNKNOWN])
# Stands for a build that is not kiln's, among those that rest on a layer.
_FOREIGN = "!"

_RUNNING = "a build is running"
_SHA256 = re.compile(r"[0-9a-f]{64}")
_TITLE = "org.opencontainers.image.title"
# How BuildKit describes kiln's records, with or without a project's mark.
_KILNS = re.compile(
    r" sh /kiln/enter\.sh | /kiln/capacity\.py >| \"/cache/logs/\$LOG\" "
    r"|(^local source for |^\[|from=)kiln-\S+--[a-z]+\b"
)
_VOLUME = re.compile(r"kiln-.+-(amd64|arm64)-.+-[0-9a-f]{8}-[0-9a-f]{12}")
_UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}
_IDS_IN_A_CALL = 500


@dataclass(frozen=True)
class Held:
    """One thing on the disk."""

    kind: str
    name: str
    size: int
    projects: frozenset[str]
    # Removes it, and returns why it stayed if it did. The builder's records go in one call instead.
    remove: Callable[[], str | None] | None = None
    # Why it cannot be freed now.
    kept: str | None = None

    @property
    def owner(self) -> str:
        return SHARED if len(self.projects) > 1 or self.projects == _NOBODY else min(self.projects)


@dataclass(frozen=True)
class Total:
    project: str
    kind: str
    count: int
    size: int
    kept: str | None


@dataclass(frozen=True)
class Usage:
    """What `kiln disk` prints: what is held, or else what was freed and what had to stay."""

    rows: Sequence[Total]
    # The bytes that were freed, or that a dry run would free. None for a listing.
    freed: int | None
    # What could not be looked at.
    notes: Sequence[str]

    def __str__(self) -> str:
        lines = []
        for project in dict.fromkeys(row.project for row in self.rows):
            own = [row for row in self.rows if row.project == project]
            lines.append(f"{project:<30} {size(sum(row.size for row in own)):>9}")
            lines += [
                f"  {row.kind:<22}{row.count:>6} {size(row.size):>9}"
                + (f"  stays: {row.kept}" if row.kept else "")
                for row in own
            ]
        return "".join(f"{line}\n" for line in lines)


def usage(
    projects: Collection[str],
    store: str | None,
    builder: str = "",
    *,
    free: bool = False,
    dry_run: bool = False,
) -> Usage:
    """List or free what these projects hold. With none named, that is all that kiln holds."""
    deletes = free and not dry_run
    with engines.no_new_builds() if deletes else nullcontext():
        machine = _Machine(store, builder)
        held = machine.held()
        known = {name for each in held for name in each.projects} - _NOBODY
        for name in {*projects} - known:
            raise InputError(f'kiln holds nothing of "{name}"', choices(name, sorted(known)))
        held = [each for each in held if not projects or each.projects <= {*projects}]
        if deletes:
            held = machine.free(held)
    freed = sum(each.size for each in held if not each.kept) if free else None
    return Usage(_totals(held), freed, machine.notes)


def _totals(held: Iterable[Held]) -> list[Total]:
    """The largest project comes first, and within it the largest kind."""
    groups = defaultdict[tuple[str, str, str | None], list[int]](list)
    whole = defaultdict[str, int](int)
    for each in held:
        groups[each.owner, each.kind, each.kept].append(each.size)
        whole[each.owner] += each.size
    rows = [Total(who, kind, len(s), sum(s), kept) for (who, kind, kept), s in groups.items()]
    return sorted(rows, key=lambda row: (-whole[row.project], row.project, -row.size))


@dataclass
class _BuilderRecord:
    """One record of BuildKit's cache."""

    id: str
    parents: Sequence[str]
    description: str
    size: int
    is_in_use: bool
    is_mount: bool
    children: list["_BuilderRecord"] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> "_BuilderRecord":
        """Read one block of `buildx du --verbose`, which every supported Buildx has."""
        fields = dict(re.findall(r"(?m)^([A-Z][a-zA-Z ]+):[ \t]*(.*(?:\n - .*)*)", text))
        number = re.match(r"([\d.e+]+)(\w+)", fields["Size"])
        # Docker's images hold the bytes of a shared record.
        is_counted = fields.get("Shared") != "true"
        return cls(
            fields["ID"].strip(),
            re.findall(r"\w+", fields.get("Parents") or fields.get("Parent", "")),
            fields.get("Description", ""),
            round(float(number[1]) * _UNITS[number[2]]) if number and is_counted else 0,
            fields.get("Reclaimable") != "true",
            fields.get("Type") == "exec.cachemount",
        )


class _Machine:
    def __init__(self, store: str | None, builder: str) -> None:
        self.notes: list[str] = []
        self._builder, self._buildx = builder, engines.find_buildx()
        folders = [cache_dir() / "store"]
        if store and "://" in store:
            self.notes.append("The store on S3 is not on this disk. `kiln store gc` cleans it up.")
        elif store:
            folders.append(Path(store))
        self._stores = [*map(DirectoryStore, dict.fromkeys(each.resolve() for each in folders))]
        self._running = engines.running_projects()
        # Each project and variant that is known. Names that join the two are told apart by these.
        self._variants = {(n.project, n.variant) for s in self._stores for n in history.latest(s)}
        self._variants |= set(filter(None, map(engines.project_of, cache_dir().glob("logs/*"))))
        # The projects whose entries name each hash, as a source's or an output's.
        self._hashes = defaultdict[str, set[str]](set)
        # The files that are counted. A store's files can be links to downloads and to each other.
        self._inodes = set[tuple[int, int]]()

    def held(self) -> list[Held]:
        found = [each for store in self._stores for each in self._entries(store)]
        found += [*self._caches(), *self._builder_records()]
        if client := engines.find_docker():
            found += [*self._images(client), *self._volumes(client)]
        else:
            self.notes.append("Docker does not answer, so its images and volumes are left out.")
        if engines.dagger_cli():
            self.notes.append("Dagger's cache is left out. Its engine cannot free one project's.")
        return [replace(each, kept=each.kept or self._busy(each.projects)) for each in found]

    def free(self, held: Sequence[Held]) -> list[Held]:
        """Returns the same things, with a reason on those that have stayed after all."""
        after = [replace(e, kept=e.kept or e.remove()) if e.remove else e for e in held]
        if ids := {each.name for each in held if not (each.remove or each.kept)}:
            # BuildKit frees a layer only after those on top of it.
            left = [r.id for r in _children_first(self._records()) if r.id in ids]
            for start in range(0, len(left), _IDS_IN_A_CALL):
                chosen = "|".join(left[start : start + _IDS_IN_A_CALL])
                self._run("prune", "--force", "--all", f"--filter=id={chosen}")
            stayed = {record.id for record in self._records()} & ids
            after = [replace(e, kept="it is in use") if e.name in stayed else e for e in after]
        return after

    def _busy(self, projects: Collection[str]) -> str | None:
        is_busy = self._running & {*projects} or (self._running and UNKNOWN in projects)
        return _RUNNING if is_busy else None

    def _named(self, name: str, pattern: str) -> frozenset[str]:
        """The projects that a name can be of. `pattern` has {} for a project and its variant."""
        return (
            frozenset(
                project
                for project, variant in self._variants
                if re.search(pattern.format(re.escape(f"{project}-{variant}")), name)
            )
            or _NOBODY
        )

    def _size(self, path: Path) -> int:
        total = 0
        inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
        for file in (path, *inside):
            with suppress(OSError):
                status = file.lstat()
                if (inode := (status.st_dev, status.st_ino)) not in self._inodes:
                    self._inodes.add(inode)
                    total += status.st_blocks * 512
        return total

    def _entries(self, store: DirectoryStore) -> Iterator[Held]:
        now = datetime.now(UTC)
        uses, items = Uses(store, now), list(history.items(store))
        owners = history.variants_of(store, items)

        def is_held(key: str) -> bool:
            return uses.last(key, now) > datetime.now(UTC)

        def remove(key: str) -> str | None:
            # A build on another machine may share the folder, and may start in this very moment.
            def is_held_by_now() -> bool:
                uses.read_new([key])
                return is_held(key)

            return None if store.discard(key, is_held_by_now) else _RUNNING

        for item in items:
            projects = frozenset(project for project, _ in owners[item.key]) or _NOBODY
            for sha256 in _hashes_in(item.record):
                self._hashes[sha256] |= projects - _NOBODY
            kept = "a running or killed build holds it" if is_held(item.key) else None
            taken = self._size(store.folder_of(item.key).parent)
            yield Held("store", item.key, taken, projects, partial(remove, item.key), kept)
        for name, project, *_ in history.latest(store):
            taken, forget = len(store.read_note(name) or b""), partial(store.discard_note, name)
            yield Held("store", name, taken, frozenset([project]), forget)
        if taken := store.leftovers(datetime.fromtimestamp(0, UTC), delete=False):
            yield Held("store", "leftovers", taken, _NOBODY, partial(_remove_leftovers, store))

    def _caches(self) -> Iterator[Held]:
        # Any build may begin to use one of these, without a note of that.
        wanted = _RUNNING if self._running else None
        copies = DirectoryStore(cache_dir() / "copies")
        for item in history.items(copies):
            projects = frozenset([item.record.project or UNKNOWN]) if item.record else _NOBODY
            for sha256 in _hashes_in(item.record):
                self._hashes[sha256] |= projects - _NOBODY
            taken = self._size(copies.folder_of(item.key).parent)
            remove = partial(_remove_copy, copies, item.key)
            yield Held("copies of entries", item.key, taken, projects, remove, wanted)
        for path in cache_dir().glob("downloads/*"):
            yield self._folder("downloads", path, frozenset(self._hashes[path.name]), wanted)
        for path in cache_dir().glob("logs/*"):
            noted = engines.project_of(path)
            named = self._named(path.name, r"^\d+-\d+-{}-[^-]+$")
            yield self._folder("logs", path, frozenset(noted[:1]) if noted else named)
        for folder, kind in (("refused", "refused outputs"), ("sources", "copies of sources")):
            for path in cache_dir().glob(f"{folder}/*"):
                yield self._folder(kind, path, self._named(path.name, "^{}$"))
        for path in cache_dir().glob("environments/*"):
            yield self._folder("other kiln revisions", path, _NOBODY)
        for path in cache_dir().glob("work/*"):
            building = frozenset((engines.project_of(path) or ())[:1])
            yield self._folder("work folders", path, building, "its command removes it")
        if (registry := host_dir() / "registry").is_dir():
            yield self._folder("local registry", registry, _NOBODY, "it has what you pushed")

    def _folder(
        self, kind: str, path: Path, projects: frozenset[str], kept: str | None = None
    ) -> Held:
        remove = partial(_remove_path, path)
        return Held(kind, path.name, self._size(path), projects or _NOBODY, remove, kept)

    def _run(self, *words: str) -> str:
        assert self._buildx is not None
        named = [f"--builder={self._builder}"] if self._builder else []
        done = process.run([*self._buildx.command, *words, *named], env=self._buildx.env)
        if not done.ok:
            raise ServiceError(f"Buildx failed: {done.complaint}", "Check its builder.")
        return done.output

    def _records(self) -> list[_BuilderRecord]:
        blocks = re.split(r"(?m)^(?=ID:)", self._run("du", "--verbose"))[1:]
        # The last block ends with the totals, which have the names of its own fields.
        records = [_BuilderRecord.parse(block.partition("\n\n")[0]) for block in blocks]
        by_id = {record.id: record for record in records}
        for record in records:
            for parent in filter(None, map(by_id.get, record.parents)):
                parent.children.append(record)
        return records

    def _builder_records(self) -> Iterator[Held]:
        """A layer belongs to every project that has built something on top of it."""
        if self._buildx is None:
            self.notes.append("Buildx is missing, so the builder's cache is left out.")
            return
        if self._builder:
            engines.require_builder(self._buildx, self._builder)
        try:
            records = _children_first(self._records())
        except ServiceError as error:
            self.notes.append(f"The builder's cache is left out. {error.cause}")
            return
        owners: dict[str, frozenset[str]] = {}
        in_use = set[str]()
        for record in records:
            above = frozenset[str]().union(*(owners[child.id] for child in record.children))
            projects = owners[record.id] = self._own_projects(record, above) | above
            if record.is_in_use or any(child.id in in_use for child in record.children):
                in_use.add(record.id)
            if _FOREIGN not in projects:
                kind = "sccache in the builder" if record.is_mount else "builder's layers"
                kept = "it is in use" if record.id in in_use else None
                yield Held(kind, record.id, record.size, projects, None, kept)

    def _own_projects(self, record: _BuilderRecord, above: frozenset[str]) -> frozenset[str]:
        if marked := PROJECT_MARK.search(record.description):
            return frozenset([marked[1]])
        is_kilns = bool(_KILNS.search(record.description))
        if record.is_mount and is_kilns:
            return self._named(record.description, r'with id "/?kiln-{}-(amd64|arm64)-')
        # A base image's layer and a merge of layers have no description of kiln's.
        if is_kilns or record.description.startswith("pulled from ") or not record.description:
            return above or (_NOBODY if is_kilns else frozenset([_FOREIGN]))
        return frozenset([_FOREIGN])

    def _images(self, client: DockerClient) -> Iterator[Held]:
        used = {container["ImageID"] for container in client.api.containers(all=True)}
        layers: dict[str, dict[tuple[str, ...], int]] = {}
        images: list[Held] = []
        # An image that was built on one of kiln's has its labels, but another date and history.
        for image in daemon.retried(partial(client.api.images, filters={"label": SYSTEM_LABEL})):
            with suppress(APIError):
                identity, project = image["Id"], image["Labels"].get(_TITLE, UNKNOWN)
                found = client.images.get(identity)
                made = found.history()[::-1] if image["Created"] == EPOCH else []
                if not (made and all(each["CreatedBy"].startswith("kiln: ") for each in made)):
                    continue
                diffs = found.attrs["RootFS"]["Layers"]
                layers[identity] = {tuple(diffs[: n + 1]): e["Size"] for n, e in enumerate(made)}
                names = [name for name in image["RepoTags"] or () if name != "<none>:<none>"]
                kept = "a container uses it" if identity in used else _named_by_user(image, project)
                remove = partial(_remove_from_docker, client.api.remove_image, names or [identity])
                images.append(Held("images", identity, 0, frozenset([project]), remove, kept))
        # A layer is counted once, for an image that stays if one has it.
        counted = set[tuple[str, ...]]()
        owners = defaultdict[tuple[str, ...], set[str]](set)
        for each in images:
            for layer in layers[each.name]:
                owners[layer] |= each.projects
        for each in sorted(images, key=lambda each: not each.kept):
            new = {layer: n for layer, n in layers[each.name].items() if layer not in counted}
            counted |= new.keys()
            common = list(takewhile(lambda layer: len(owners[layer]) > 1, new))
            for layer in common:
                projects, taken = frozenset(owners[layer]), new.pop(layer)
                yield Held("images' layers", layer[-1], taken, projects, lambda: None, each.kept)
            yield replace(each, size=sum(new.values()))

    def _volumes(self, client: DockerClient) -> Iterator[Held]:
        listed = client.api.volumes({"name": "kiln-"})["Volumes"] or ()
        if not any(_VOLUME.fullmatch(volume["Name"]) for volume in listed):
            return
        # Only this call has their sizes. It fails if an image is removed meanwhile.
        for volume in daemon.retried(client.df)["Volumes"] or ():
            if _VOLUME.fullmatch(name := volume["Name"]):
                label, use = (volume["Labels"] or {}).get(daemon.PROJECT_LABEL), volume["UsageData"]
                projects = (
                    frozenset([label]) if label else self._named(name, "^kiln-{}-(amd|arm)64-")
                )
                remove = partial(_remove_from_docker, client.api.remove_volume, [name])
                kept = "a shell uses it" if use["RefCount"] > 0 else None
                yield Held(
                    "shell --keep volumes", name, max(0, use["Size"]), projects, remove, kept
                )


def _children_first(records: Iterable[_BuilderRecord]) -> list[_BuilderRecord]:
    ordered: dict[str, _BuilderRecord] = {}

    def add(record: _BuilderRecord) -> None:
        if record.id not in ordered:
            for child in record.children:
                add(child)
            ordered[record.id] = record

    for record in records:
        add(record)
    return list(ordered.values())


def _hashes_in(record: Record | None) -> list[str]:
    return _SHA256.findall(json.dumps([record.inputs, record.files])) if record else []


def _named_by_user(image: Mapping[str, Any], project: str) -> str | None:
    """An image with a name from --tag, `docker tag` or a pull is the user's to remove."""
    names = [*(image["RepoTags"] or ()), *(image["RepoDigests"] or ())]
    repositories = {re.sub(r"(:[^:/]*|@.*)$", "", name) for name in names}
    own = {f"localhost/{project}", daemon.TEMPORARY_REPOSITORY, "<none>"}
    return "it has a name that you gave it" if repositories - own else None


def _remove_from_docker(remove: Callable[[str], object], names: Sequence[str]) -> str | None:
    try:
        for name in names:
            remove(name)
    except APIError as error:
        return None if error.status_code == 404 else "Docker refused to remove it"
    return None


def _remove_copy(copies: DirectoryStore, key: str) -> None:
    copies.discard(key)


def _remove_leftovers(store: DirectoryStore) -> None:
    store.leftovers(datetime.fromtimestamp(0, UTC), delete=True)


def _remove_path(path: Path) -> str | None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
    return "it could not be removed" if os.path.lexists(path) else None

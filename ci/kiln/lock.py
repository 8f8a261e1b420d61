"""Fills the gaps in a lock. A pin moves only when it is told to."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kiln.errors import (
    DependenciesError,
    InputError,
    KilnError,
    MissingRequirementsError,
    ServiceError,
    choices,
    hints,
)
from kiln.masking import without_login
from kiln.plan import changes, upstream
from kiln.plan.changes import with_changes
from kiln.plan.pins import Pins, asked_by_back_end, required_by_wheel, wheel_for
from kiln.plan.planner import Request, all_queries, make_plan
from kiln.plan.steps import Plan
from kiln.sources import declared
from kiln.sources.fetcher import Fetcher
from kiln.sources.kinds import LockQuery, PinnedSource, describe
from kiln.sources.timeouts import NoAnswerError
from kiln.stack.document import shown
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import Lock, git_key, read_locks, read_stack_locks, split_pin
from kiln.wheels.tags import Target

Say = Callable[[str], None]
# In `update`, it stands for every name.
EVERY_PIN = "*"
# The sections whose pins `--update` also takes by their own names.
_NAMED = ("images", "archives")


# Each query, and the steps that make it.
_Queries = Mapping[LockQuery, set[str]]


@dataclass(frozen=True)
class _Update:
    """What `--update` names. A name may be both a step and a Python package."""

    # Steps, images and archives, or `EVERY_PIN`.
    names: frozenset[str] = frozenset()
    packages: frozenset[str] = frozenset()

    @classmethod
    def of(cls, update: Collection[str], queries: _Queries, lock: Lock) -> "_Update":
        names = {step for steps in queries.values() for step in steps}
        names |= {query.key for query in queries if query.section in _NAMED}
        # An edit may just have replaced the entry that has a package.
        packages = {name for pins in lock.python.values() for name in _versions(pins)}
        if all(lock.get(query) is not None for query in queries):
            used = lock.only(queries).python.values()
            packages = {name for pins in used for name in _versions(pins)}
        for name in update:
            if name not in (*names, EVERY_PIN) and canonicalize_name(name) not in packages:
                raise InputError(
                    f'--update: nothing of "{name}" is locked', choices(name, names | packages)
                )
        return cls(frozenset(update), frozenset(packages & {*map(canonicalize_name, update)}))

    def renews(self, query: LockQuery, steps: set[str]) -> bool:
        """Whether the query's whole answer is to be replaced."""
        names = {EVERY_PIN, *steps, *([query.key] if query.section in _NAMED else [])}
        # What a pinned source declares cannot change, and that source may be gone by now.
        return query.section != "requirements" and bool(self.names & names)


class _Filling:
    """Resolves what a lock lacks and what `--update` names, and says which pins moved."""

    def __init__(
        self,
        loaded: LoadedStack,
        lock: Lock,
        fetcher: Fetcher,
        say: Say,
        queries: _Queries,
        update: _Update,
    ) -> None:
        self._loaded, self._lock, self._queries, self._update = loaded, lock, queries, update
        # Several targets resolve one entry, and would repeat each line.
        self._say: Say = cache(say)
        self._fetcher = replace(fetcher, say=self._say)
        self._earlier = read_stack_locks(loaded).updated(lock.only(queries))
        self._own = Lock.read(loaded.lock_file)
        self._moves: dict[LockQuery, list[str]] = {}

    async def run(self, queries: Callable[[], _Queries]) -> None:
        """An answer can raise more queries: a commit has requirements, and those have hashes."""
        lock, file = self._lock, self._loaded.lock_file
        failures: list[KilnError] = []
        tried: set[LockQuery] = set()
        is_silent = False
        while todo := [q for q in self._queries if q not in tried and self._is_due(q)]:
            for query in todo:
                self._say(f"Locking {describe([query])}")
                tried.add(query)
                try:
                    await self._resolve(query)
                except KilnError as error:
                    failures.append(_placed(error, query, self._loaded))
                    # Each further query could wait as long again.
                    if is_silent := isinstance(error, NoAnswerError):
                        break
            # What did resolve is kept, so that a second try has less to do.
            Lock.read(file).updated(lock.only(self._queries)).write(file)
            if is_silent:
                break
            self._queries = queries()
        # An answer can replace its own query, so only those that are still made have moved a pin.
        for line in (line for query in self._queries for line in self._moves.get(query, ())):
            self._say(line)
        if failures:
            raise min(failures, key=lambda error: error.exit_code)

    def report_removed(self, lock: Lock) -> None:
        """Names the Python packages that the stack's lock had, and that `lock` has no more."""
        now = {name for pins in lock.python.values() for name in _versions(pins)}
        for pins in self._own.python.values():
            for name, version in _versions(pins).items():
                if name not in now:
                    self._say(f"Removed {name} {version}")

    def _is_due(self, query: LockQuery) -> bool:
        answer, update = self._lock.get(query), self._update
        if answer is None or update.renews(query, self._queries[query]):
            return True
        return query.section == "python" and not update.packages.isdisjoint(_versions(answer))

    async def _resolve(self, query: LockQuery) -> None:
        moves = self._moves[query] = []
        if query.section != "python":
            old = self._earlier.get(query)
            new: Any = await self._fetcher.resolve(query)
            self._lock.set(query, new)
            if old and query.target:
                taken = wheel_for(Target.parse(query.target), old)
                old = {name: old[name] for name in old if name == taken}
            if old not in (None, new):
                moves.append(f"Moved {describe([query])}: {_difference(old, new)}")
            return
        earlier, updated = self._earlier_pins(query), self._update.packages
        is_renewed = self._update.renews(query, self._queries[query])
        preferred = {} if is_renewed else {n: pin for n, pin in earlier.items() if n not in updated}
        pins: Any = await self._fetcher.resolve(
            replace(query, preferred=preferred, updated=(*sorted(updated),), is_renewed=is_renewed)
        )
        self._lock.set(query, pins)
        for name, version in _versions(pins).items():
            if name not in earlier:
                # A first lock adds everything.
                if self._own.python:
                    moves.append(f"Added {name} {version}")
            elif earlier[name][0] != version:
                moves.append(f"Moved {name} {earlier[name][0]} -> {version}")
            elif earlier[name][1] and {*earlier[name][1]}.isdisjoint(pins[f"{name}=={version}"]):
                moves.append(f"Moved {name} {version} to other files")

    def _earlier_pins(self, query: LockQuery) -> dict[str, tuple[str, list[str]]]:
        """Returns each package's version in the entry that this query most likely replaces.

        That is its own entry, or else the most similar one that nothing asks for any more. Entries
        that ask for one of the same packages fill the gaps. A version's hashes come with it only
        if they were chosen for the same target.
        """
        python, target = f"{query.arguments[0]}:", Target.parse(query.target)
        in_use = {each.key for each in self._queries}

        def likelihood(entry: LockQuery) -> tuple[object, ...]:
            return (
                entry.key == query.key,
                entry.key.startswith(python),
                entry.key not in in_use,
                _similarity(entry.key, query.key),
                entry.target == query.target,
            )

        found = {}
        names = _requested(query.key)
        entries = (
            each
            for each in self._earlier.queries()
            if each.section == "python" and (each.key not in in_use or names & _requested(each.key))
        )
        for entry in sorted(entries, key=likelihood):
            is_same = entry.key.startswith(python) and entry.target in ("", query.target)
            for pin, hashes in self._earlier.get(entry).items():
                if ";" not in pin or target.needs(Requirement(pin)):
                    name, version = split_pin(pin)
                    found[name] = version, hashes if is_same else []
        return found


async def lock_stack(
    loaded: LoadedStack, fetcher: Fetcher, say: Say, update: Collection[str] = ()
) -> Lock:
    """Pins all that any variant needs, moves the pins of `update`, and writes the stack's lock."""
    image_overrides, lock = fetcher.settings.image_overrides, read_locks(loaded)
    selections, before = list(loaded.selections()), lock.model_copy(deep=True)
    said: set[str] = set()

    def queries() -> dict[LockQuery, set[str]]:
        return all_queries(loaded, lock, image_overrides)

    owners = queries()
    filling = _Filling(loaded, lock, fetcher, say, owners, _Update.of(update, owners, lock))

    def warn(findings: Iterable[str]) -> None:
        for line in (each for each in findings if each not in said):
            said.add(line)
            say(f"warning: {line}")

    # Also beforehand, as a pin that cannot be resolved ends the command.
    warn(line for each in selections for line in upstream.findings(each, lock))
    try:
        await filling.run(queries)
    finally:
        warn(line for each in selections for line in upstream.findings(each, lock))
    warn(await _stale_in_new_sources(selections, before, lock, fetcher))
    # Asked with no overrides, so that a digest pinned on another machine is kept.
    lock = lock.only(all_queries(loaded, lock, {}))
    if loaded.used or loaded.given_args:
        # What --use or --build-arg replaces is still the stack's, and keeps its pins.
        lock = Lock.read(loaded.lock_file).updated(lock)
    lock.write(loaded.lock_file)
    filling.report_removed(lock)
    return lock


async def _stale_in_new_sources(
    selections: Iterable[LoadedStack], before: Lock, lock: Lock, fetcher: Fetcher
) -> list[str]:
    """Planning downloads nothing, so a source is held to its inputs when it gets its pin."""
    found: list[str] = []
    opened: dict[PinnedSource, declared.Read] = {}
    async with AsyncExitStack() as stack:
        for each in selections:
            for part in each.parts():
                files = [spec.named_in for spec in part.spec.inputs.values() if spec.named_in]
                if not files or part.spec.source.path or part.spec.source.wheel:
                    continue
                old, new = (
                    Pins(each, pins, {}).source("", part.spec, part.node) for pins in (before, lock)
                )
                if old != new:
                    if new not in opened:
                        opened[new] = await stack.enter_async_context(fetcher.opened(new))
                    inputs = upstream.named_inputs(part, opened[new])
                    found += [named.problem for named in inputs if named.problem]
    return found


async def drift(loaded: LoadedStack, fetcher: Fetcher) -> dict[str, str]:
    """What the lock lacks, and each ref, tag and release that has changed since it was pinned.

    Each line has the name for `--update` that mends it, or an empty one if there is none.
    """
    lock, found = read_locks(loaded), {}
    for query, steps in all_queries(loaded, lock, fetcher.settings.image_overrides).items():
        subject, name = describe([query]), query.key if query.section in _NAMED else min(steps)
        if (pinned := lock.get(query)) is None:
            found[f"{subject} is not pinned"] = ""
        elif query.section not in ("python", "requirements", "conda", "crates"):
            try:
                is_release = query.section in ("sdists", "wheels")
                now = await (fetcher.release_files if is_release else fetcher.resolve)(query)
            except InputError as error:
                found[f"{subject} is gone: {error.cause}"] = ""
                continue
            if isinstance(now, dict):
                changed = [file for file in pinned if now.get(file) != pinned[file]]
                found |= {f"{subject}: {file} has changed or is gone": name for file in changed}
            elif now != pinned:
                found[f"{subject} has moved: {pinned} -> {now}"] = name
    return found


async def locked_plan(
    loaded: LoadedStack, request: Request, fetcher: Fetcher, say: Say, *, frozen: bool = False
) -> Plan:
    """A plan with every pin in place. Those that are missing are resolved, unless `frozen`."""
    plan = await _pinned_plan(loaded, request, fetcher, say, frozen)
    changes.require_whole(plan)
    for source in (each for step in plan.build_steps for each in step.sources.values()):
        await fetcher.require_unchanged(source)
    plan = with_changes(loaded, plan)
    for warning in changes.source_warnings(plan):
        say(f"warning: {warning}")
    return plan


async def replanned(
    loaded: LoadedStack,
    request: Request,
    fetcher: Fetcher,
    say: Say,
    asked: MissingRequirementsError,
) -> Plan | None:
    """Lock what a build back end or a wheel has asked for. There is no plan if nothing is new."""
    is_to_run = isinstance(asked, DependenciesError)
    query = required_by_wheel(loaded) if is_to_run else asked_by_back_end(loaded, asked.step or "")
    known, lock = read_locks(loaded).get(query) or [], Lock.read(loaded.lock_file)
    answer = _unlisted(loaded, asked.requirements) if is_to_run else {*known, *asked.requirements}
    if answer == {*known}:
        return None
    listed = ", ".join(sorted(answer)) or "nothing more"
    say(f'The {"wheel" if is_to_run else "build back end"} of "{asked.step}" asks for {listed}')
    lock.set(query, sorted(answer))
    lock.write(loaded.lock_file)
    return with_changes(loaded, await _pinned_plan(loaded, request, fetcher, say, frozen=False))


def _unlisted(loaded: LoadedStack, requirements: Iterable[str]) -> set[str]:
    """Those of the engine's dependencies that the stack neither lists nor leaves out."""
    engine = loaded.stack.engine
    assert engine is not None
    listed = (*engine.runtime.python_packages, *loaded.stack.runtime.python_packages)
    named = {*engine.without, *(Requirement(text).name for text in listed)}
    return {text for text in requirements if Requirement(text).name not in named}


async def _pinned_plan(
    loaded: LoadedStack, request: Request, fetcher: Fetcher, say: Say, frozen: bool
) -> Plan:
    image_overrides, lock = fetcher.settings.image_overrides, read_locks(loaded)
    plan = make_plan(loaded, lock, request, image_overrides)
    upstream.require_inputs(loaded.seen_by(plan.variant, plan.platform), plan.steps)
    if not plan.unlocked:
        return plan
    if frozen or request.release:
        raise InputError(
            f"{shown(loaded.lock_file)} does not pin {describe(plan.unlocked)}",
            f"Run `{hints().lock()}`, and commit the result.",
        )

    def asked() -> dict[LockQuery, set[str]]:
        return {query: set() for query in (*plan.lock.queries(), *plan.unlocked)}

    def queries() -> dict[LockQuery, set[str]]:
        nonlocal plan
        plan = make_plan(loaded, lock, request, image_overrides)
        return asked()

    await _Filling(loaded, lock, fetcher, say, asked(), _Update()).run(queries)
    return plan


def _versions(pins: Iterable[str]) -> dict[str, str]:
    return dict(map(split_pin, pins))


def _difference(old: Any, new: Any) -> str:
    """Words how an answer changed. Of a mapping, it names the entries that differ."""
    if not isinstance(old, dict):
        return f"{old} -> {new}"
    gone = [name for name in old if new.get(name) != old[name]]
    added = [name for name in new if old.get(name) != new[name]]
    return f"{', '.join(gone) or 'nothing'} -> {', '.join(added) or 'nothing'}"


def _requested(key: str) -> set[str]:
    """Returns the names of the packages that a key of Python packages asks for."""
    return {*re.findall(r"[:,] ([\w.-]+)", re.split(" with(?:in|out)? ", key)[0])}


def _similarity(key: str, other: str) -> float:
    """How alike two keys of Python packages are, from 0 to 1."""
    first, second = ({*re.findall(r"[\w.-]+", each)} for each in (key, other))
    return len(first & second) / len(first | second)


def _placed(error: KilnError, query: LockQuery, loaded: LoadedStack) -> KilnError:
    """Add the line of the wrong source, or a workaround for an image that cannot be pulled."""
    if isinstance(error, ServiceError) and query.section == "images":
        return ServiceError(error.cause, error.next_step + hints().bootstrap())
    if isinstance(error, InputError):
        for part in loaded.parts():
            for spec, node in part.sources():
                if query.key in (git_key(name := spec.source.release), without_login(name)):
                    return node.find("source").error(error.cause, error.next_step)
    return error

"""Fills the gaps in a lock. A pin moves only when it is told to."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AsyncExitStack

from packaging.requirements import Requirement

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
from kiln.plan.pins import Pins, asked_by_back_end, required_by_wheel
from kiln.plan.planner import Request, all_queries, make_plan
from kiln.plan.steps import Plan
from kiln.sources import declared
from kiln.sources.fetcher import Fetcher
from kiln.sources.kinds import LockQuery, PinnedSource, describe
from kiln.sources.timeouts import NoAnswerError
from kiln.stack.document import shown
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import Lock, git_key, read_locks

Say = Callable[[str], None]
# In `update`, it stands for every name.
EVERY_PIN = "*"


async def lock_stack(
    loaded: LoadedStack, fetcher: Fetcher, say: Say, update: Collection[str] = ()
) -> Lock:
    """Pin all that any variant needs, move the pins of `update`, and write the stack's lock."""
    image_overrides, lock = fetcher.settings.image_overrides, read_locks(loaded)
    owners = all_queries(loaded, lock, image_overrides)
    names = {name for query in owners for name in _names(query, owners)}
    update = names if EVERY_PIN in update else update
    for name in update:
        if name not in names:
            raise InputError(f'--update: nothing of "{name}" is locked', choices(name, names))
    # What a pinned source declares cannot change, and that source may be gone by now.
    movable = [query for query in owners if query.section != "requirements"]
    stale = {query for query in movable if _names(query, owners) & {*update}}
    selections = list(loaded.selections())
    before, said = lock.model_copy(deep=True), set[str]()

    def warn(findings: Iterable[str]) -> None:
        for line in (each for each in findings if each not in said):
            said.add(line)
            say(f"warning: {line}")

    # Also beforehand, as a pin that cannot be resolved ends the command.
    warn(line for each in selections for line in upstream.findings(each, lock))
    try:
        await _fill(
            loaded, lock, lambda: all_queries(loaded, lock, image_overrides), fetcher, say, stale
        )
    finally:
        warn(line for each in selections for line in upstream.findings(each, lock))
    warn(await _stale_in_new_sources(selections, before, lock, fetcher))
    # Asked with no overrides, so that a digest pinned on another machine is kept.
    lock = lock.only(all_queries(loaded, lock, {}))
    if loaded.used:
        # The sources that --use replaces are still the stack's, and keep their pins.
        lock = Lock.read(loaded.lock_file).updated(lock)
    lock.write(loaded.lock_file)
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


async def drift(loaded: LoadedStack, fetcher: Fetcher) -> list[str]:
    """What the lock lacks, and each ref, tag and release that has changed since it was pinned."""
    lock, found = read_locks(loaded), []
    for query in all_queries(loaded, lock, fetcher.settings.image_overrides):
        if (pinned := lock.get(query)) is None:
            found.append(f"{describe([query])} is not pinned")
        elif query.section not in ("python", "requirements", "conda", "crates"):
            try:
                now = await fetcher.resolve(query)
            except InputError as error:
                found.append(f"{describe([query])} is gone: {error.cause}")
                continue
            if isinstance(now, dict):
                changed = [name for name in pinned if now.get(name) != pinned[name]]
                found += [f"{describe([query])}: {name} has changed or is gone" for name in changed]
            elif now != pinned:
                found.append(f"{describe([query])} has moved: {pinned} -> {now}")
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

    def queries() -> list[LockQuery]:
        nonlocal plan
        plan = make_plan(loaded, lock, request, image_overrides)
        return [*plan.lock.queries(), *plan.unlocked]

    await _fill(loaded, lock, queries, fetcher, say, set())
    return plan


async def _fill(
    loaded: LoadedStack,
    lock: Lock,
    queries: Callable[[], Iterable[LockQuery]],
    fetcher: Fetcher,
    say: Say,
    stale: set[LockQuery],
) -> None:
    """An answer can raise more questions: a commit has requirements, and those have hashes."""
    failures: dict[LockQuery, KilnError] = {}
    asked, is_silent = list(queries()), False
    while todo := [w for w in asked if w not in failures and (w in stale or lock.get(w) is None)]:
        for query in todo:
            say(f"Locking {describe([query])}")
            stale.discard(query)
            try:
                lock.set(query, await fetcher.resolve(query))
            except KilnError as error:
                failures[query] = _placed(error, query, loaded)
                # Each further question could wait as long again.
                if is_silent := isinstance(error, NoAnswerError):
                    break
        # What did resolve is kept, so that a second try has less to do.
        Lock.read(loaded.lock_file).updated(lock.only(asked)).write(loaded.lock_file)
        if is_silent:
            break
        asked = list(queries())
    if failures:
        raise min(failures.values(), key=lambda error: error.exit_code)


def _names(query: LockQuery, owners: Mapping[LockQuery, set[str]]) -> set[str]:
    """What `--update` knows a pin by: the steps that use it, or an image's name."""
    return owners[query] | ({query.key} if query.section == "images" else set())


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

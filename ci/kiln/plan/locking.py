"""Fills the gaps in a lock. A pin that exists is never moved."""

from collections.abc import Callable, Sequence

from kiln.errors import InputError, KilnError, ServiceError
from kiln.plan.planner import Request, all_wants, make_plan
from kiln.plan.steps import Plan
from kiln.sources.fetcher import Fetcher
from kiln.stack.document import shown
from kiln.stack.load import LoadedStack
from kiln.stack.lock import Lock, Want, describe, read_locks

Say = Callable[[str], None]


async def lock_stack(loaded: LoadedStack, fetcher: Fetcher, say: Say) -> Lock:
    """Pin everything that any variant needs, and write the stack's lock."""
    return await _fill(loaded, all_wants(loaded, fetcher.settings.stand_ins), fetcher, say)


async def locked_plan(
    loaded: LoadedStack, request: Request, fetcher: Fetcher, say: Say, *, frozen: bool = False
) -> Plan:
    """A plan with every pin in place. Those that are missing are resolved, unless `frozen`."""
    stand_ins = fetcher.settings.stand_ins
    plan = make_plan(loaded, read_locks(loaded), request, stand_ins)
    if not plan.unlocked:
        return plan
    if frozen or request.release:
        raise InputError(
            f"{shown(loaded.lock_file)} does not pin {describe(plan.unlocked)}",
            "Run `kiln lock`, and commit the result.",
        )
    return make_plan(loaded, await _fill(loaded, plan.unlocked, fetcher, say), request, stand_ins)


async def _fill(loaded: LoadedStack, wants: Sequence[Want], fetcher: Fetcher, say: Say) -> Lock:
    # Asked with no stand-ins, so that a digest pinned on another machine is kept.
    lock = read_locks(loaded).only(all_wants(loaded, {}))
    failures: list[KilnError] = []
    for want in wants:
        if lock.get(want) is None:
            say(f"Locking {describe([want])}")
            try:
                lock.set(want, await fetcher.resolve(want))
            except KilnError as error:
                failures.append(_placed(error, want, loaded))
    # What did resolve is kept, so that a second try has less to do.
    lock.write(loaded.lock_file)
    if failures:
        raise min(failures, key=lambda error: error.exit_code)
    return lock


def _placed(error: KilnError, want: Want, loaded: LoadedStack) -> KilnError:
    """Add the line of the source that is wrong, or the way round an image that is out of reach."""
    if isinstance(error, ServiceError) and want.section == "images":
        hint = "Where no image can be pulled, `kiln host up` bootstraps Debian's."
        return ServiceError(error.cause, f"{error.next_step} {hint}")
    if isinstance(error, InputError):
        for part in loaded.parts():
            source = part.spec.source
            if want.key == source.release:
                return part.node.find("source").error(error.cause, error.next_step)
    return error

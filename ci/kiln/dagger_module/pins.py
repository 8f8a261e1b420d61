"""Keeps the pins that a call had to resolve, as a module cannot write a lock to your folder."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from kiln.dagger_module.commands import COMMANDS
from kiln.dagger_module.opening import volume_of
from kiln.dagger_module.spans import quietly, say_always
from kiln.dagger_module.volume import Volume
from kiln.errors import KilnError, MissingRequirementsError
from kiln.execute.context import Context
from kiln.lock import drift, lock_stack, locked_plan, replanned
from kiln.plan.planner import Request
from kiln.plan.steps import Plan
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import Lock, read_locks
from kiln.tasks import in_thread


@dataclass(frozen=True)
class KeptPins:
    volume: Volume
    loaded: LoadedStack
    # What the project's own files pin. That always wins.
    committed: Lock

    @classmethod
    def restore(cls, volume: Volume, loaded: LoadedStack) -> "KeptPins":
        """Add the pins of earlier calls to the module's copy of the lock."""
        pins = cls(volume, loaded, read_locks(loaded))
        if (kept := pins.uncommitted(pins._read())).queries():
            kept.updated(Lock.read(loaded.lock_file)).write(loaded.lock_file)
        return pins

    def uncommitted(self, lock: Lock) -> Lock:
        return lock.only(want for want in lock.queries() if self.committed.get(want) is None)

    def save(self) -> None:
        loose, kept = self.uncommitted(Lock.read(self.loaded.lock_file)), self._read()
        if kept.only(loose.queries()) != loose:
            self.volume.write(self._name, kept.updated(loose).model_dump_json().encode())

    def _read(self) -> Lock:
        return Lock.model_validate_json(self.volume.read(self._name) or "{}")

    @property
    def _name(self) -> str:
        return f"pins/{self.loaded.stack.name}.lock"


async def planned(
    loaded: LoadedStack, request: Request, context: Context, *, frozen: bool
) -> tuple[Plan, Context]:
    """Unless `frozen`, a pin that the lock lacks is that of the first call that needed it."""
    fetcher, say = context.fetcher, say_always
    if frozen:
        return await locked_plan(loaded, request, fetcher, say, frozen=True), context
    pins = await in_thread(KeptPins.restore, volume_of(context), loaded)
    try:
        with quietly("plan"):
            plan = await locked_plan(loaded, request, fetcher, say)
    finally:
        await in_thread(pins.save)
    if loose := pins.uncommitted(plan.lock).queries():
        say(
            f"note: this engine keeps {len(loose)} pins that your lock lacks. To commit them: "
            + COMMANDS.lock()
        )

    async def replan(asked: MissingRequirementsError) -> Plan | None:
        try:
            return await replanned(loaded, request, fetcher, say, asked)
        finally:
            await in_thread(pins.save)

    return plan, replace(context, replan=replan)


async def lock(loaded: LoadedStack, context: Context, update: Collection[str]) -> None:
    """Complete the module's copy of the lock. Later calls take the pins that `update` moves."""
    pins = await in_thread(KeptPins.restore, volume_of(context), loaded)
    try:
        with quietly("lock"):
            await lock_stack(loaded, context.fetcher, say_always, update)
    finally:
        await in_thread(pins.save)


async def check(loaded: LoadedStack, context: Context) -> str:
    with quietly("compare the lock"):
        problems = await drift(loaded, context.fetcher)
    if problems:
        raise KilnError(
            "the lock is not up to date:\n" + "\n".join(f"    {each}" for each in problems),
            f"Run `{COMMANDS.lock()}`, with --update for what has moved, and commit the result.",
        )
    return "The lock is complete, and nothing has moved."

"""`lock`: completes a stack's lock, or checks it."""

from collections.abc import Collection, Mapping

from kiln.commands.environment import Environment
from kiln.errors import KilnError, hints
from kiln.lock import drift, lock_stack
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import Lock


async def lock(env: Environment, loaded: LoadedStack, update: Collection[str] = ()) -> Lock:
    """Adds the pins that any variant lacks, moves those of `update`, and writes the lock file."""
    async with env.resolving_pins(loaded):
        return await lock_stack(loaded, env.fetcher(env.settings()), env.say, update)


async def find_drift(env: Environment, loaded: LoadedStack) -> dict[str, str]:
    """The pins that the project's own lock file lacks, and those that have moved upstream."""
    return await drift(loaded, env.fetcher(env.settings()))


def refuse_drift(loaded: LoadedStack, found: Mapping[str, str]) -> None:
    if found:
        moved = sorted({*found.values()} - {""})
        raise KilnError(
            "\n    ".join([f"{hints().path(loaded.lock_file)} is out of date:", *found]),
            f"To update it, run `{hints().lock(*moved)}`.",
        )

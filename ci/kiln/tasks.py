"""Runs work beside other work, so that an error or a Ctrl-C ends it at once."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar, TypeVarTuple

import anyio
from anyio import to_thread

T = TypeVar("T")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")

_AT_ONCE = 8


async def each(action: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """The results, in the items' order. The first error cancels the rest."""
    results: dict[int, R] = {}
    due = enumerate(list(items))

    async def work() -> None:
        for index, item in due:
            results[index] = await action(item)

    async with anyio.create_task_group() as tasks:
        for _ in range(_AT_ONCE):
            tasks.start_soon(work)
    return [results[index] for index in sorted(results)]


async def in_thread(action: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
    """A cancelled caller does not wait for the thread, so it must be safe to cut off."""
    return await to_thread.run_sync(action, *arguments, abandon_on_cancel=True)

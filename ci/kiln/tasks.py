"""Concurrent tasks and threads, which an error or a Ctrl-C ends at once."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar, TypeVarTuple

import anyio
from anyio import to_thread

T = TypeVar("T")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")

_AT_ONCE = 8


async def each(action: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Run `action` on several items at once, and keep their order. An error cancels the rest."""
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
    """Run `action` in a thread. A cancelled caller abandons it, so it must be safe to cut off."""
    return await to_thread.run_sync(action, *arguments, abandon_on_cancel=True)

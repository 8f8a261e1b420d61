"""Runs one async function on many things, a few at a time."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import anyio

T = TypeVar("T")
R = TypeVar("R")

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

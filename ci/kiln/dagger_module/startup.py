"""Shortens the start of the module. Dagger starts it four times for one call.

For the same reason, the objects and their functions import the rest of kiln only when they run.
"""

import gc
import os

import anyio
import dagger

# ci/hatch_build.py has Python set this, and turn off the garbage collector, before the SDK loads.
_NO_TYPE_CHECKS = "PYTHONOPTIMIZE"


def finish() -> None:
    if "DAGGER_MODULE" in os.environ and not gc.isenabled():
        os.environ.pop(_NO_TYPE_CHECKS, None)
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()
        _ask_for_each_type_once()


def _ask_for_each_type_once() -> None:
    """To list the functions, the SDK asks the engine for the type of each of 250 arguments."""
    ask, ids, locks = dagger.TypeDef.id, dict[str, str](), dict[str, anyio.Lock]()

    async def remembered(self: dagger.TypeDef) -> str:
        steps = [(each.name, each.args) for each in self._ctx.selections]
        if not all(isinstance(value, str | bool) for _, args in steps for value in args.values()):
            return await ask(self)
        query = repr(steps)
        async with locks.setdefault(query, anyio.Lock()):
            if query not in ids:
                ids[query] = await ask(self)
        return ids[query]

    dagger.TypeDef.id = remembered  # type: ignore[method-assign]

"""Shortens the start of the module. Dagger starts it to list its functions, and again to run one.

For the same reason, the objects and their functions import the rest of kiln only when they run.
"""

import gc
import os
from collections.abc import Mapping
from typing import Any

import anyio
import dagger
from dagger.client import _core
from dagger.mod._module import Module

from kiln.dagger_module.shortcut import DEFERRED, NO_TYPE_CHECKS


def finish(module: Module) -> None:
    """Ends what `kiln.dagger_module.shortcut` began before the SDK loaded."""
    _run_deferred_first(module)
    if "DAGGER_MODULE" in os.environ and not gc.isenabled():
        os.environ.pop(NO_TYPE_CHECKS, None)
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()
        _ask_for_each_type_once()
        _share_one_converter()


def _run_deferred_first(module: Module) -> None:
    run = module.get_result

    async def result(
        parent_name: str, parent_state: Mapping[str, Any], name: str, raw_inputs: Mapping[str, Any]
    ) -> Any:
        state = {} if DEFERRED in parent_state else parent_state
        for kind, earlier, arguments in parent_state.get(DEFERRED, ()):
            state = await run(kind, state, earlier, arguments)
        return await run(parent_name, state, name, raw_inputs)

    module.get_result = result  # type: ignore[method-assign]


def _share_one_converter() -> None:
    """The SDK makes a converter for each field of a query, which is half of its time.

    A converter needs its own query only to read the answer, so it is made when one comes.
    """
    make = _core.make_converter

    class Converter:
        unstructure = staticmethod(make(_core.Context()).unstructure)

        def __init__(self, query: _core.Context) -> None:
            self._query = query

        def __getattr__(self, name: str) -> Any:
            return getattr(make(self._query), name)

    _core.make_converter = Converter  # type: ignore[assignment]


def _ask_for_each_type_once() -> None:
    """To list the functions, the SDK asks the engine for the type of each argument."""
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

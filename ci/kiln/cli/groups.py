"""Options that several commands take together, declared once as a dataclass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from typing import Any

from kiln.cli import common


@dataclass(frozen=True)
class StoreOptions:
    store: common.Store = None
    read_stores: common.ReadStores = None
    image_store: common.ImageStore = None
    read_image_stores: common.ReadImageStores = None


NO_STORES = StoreOptions()


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose type is a dataclass by that class's fields, for typer."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in own.items()
        if isinstance(each.annotation, type) and is_dataclass(each.annotation)
    }
    flat = inspect.Signature(
        [each for name in own for each in (groups.get(name) or {name: own[name]}).values()]
    )

    @wraps(command)
    def run(*arguments: Any, **keywords: Any) -> None:
        given = flat.bind(*arguments, **keywords).arguments
        for name, fields in groups.items():
            given[name] = own[name].annotation(**{f: given.pop(f) for f in fields if f in given})
        command(**given)

    vars(run)["__signature__"] = flat
    run.__annotations__ = {name: each.annotation for name, each in flat.parameters.items()}
    return run

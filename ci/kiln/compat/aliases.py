"""Gives a module, its classes and its functions their old names beside the new ones."""

from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from kiln.compat import moved


def add(module: ModuleType) -> None:
    name, contents = module.__name__.removeprefix("kiln."), vars(module)
    words = moved.WORDS.get(name, {})
    for key, value in list(contents.items()):
        if isinstance(value, type | FunctionType) and value.__module__ == module.__name__:
            if isinstance(value, type):
                _add_to_class(value, words)
            else:
                contents[key] = _taking_old_keywords(value, words)
    places = {old: f"{name}:{new}" for old, new in words.items() if new in contents}
    places |= moved.NAMES.get(name, {})

    def find(attribute: str) -> Any:
        if attribute == "__all__":
            return [each for each in (*contents, *places) if not each.startswith("_")]
        if attribute not in places:
            raise AttributeError(f"module {module.__name__!r} has no attribute {attribute!r}")
        home, _, new = places[attribute].partition(":")
        return getattr(import_module(f"kiln.{home}"), new)

    contents["__getattr__"] = find


def _add_to_class(cls: type, words: Mapping[str, str]) -> None:
    init = getattr(cls, "__init__", None)
    known = {*dir(cls), *vars(cls).get("__annotations__", ())}
    known |= {*_parameters(init)} if isinstance(init, FunctionType) else set()
    for key, value in list(vars(cls).items()):
        if isinstance(value, FunctionType):
            setattr(cls, key, _taking_old_keywords(value, words))
    for old, new in words.items():
        if new in known and old not in known:
            setattr(cls, old, vars(cls)[new] if callable(vars(cls).get(new)) else _forwarding(new))


def _forwarding(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, v: setattr(self, name, v))


def _parameters(function: FunctionType) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _taking_old_keywords(function: FunctionType, words: Mapping[str, str]) -> Callable[..., Any]:
    """Its signature shows the released names. An old keyword wins, as `replace` passes both."""
    renamed = {old: new for old, new in words.items() if new in _parameters(function)}
    if not renamed:
        return function
    import inspect

    def translated(keywords: dict[str, Any]) -> dict[str, Any]:
        for old in renamed.keys() & keywords.keys():
            keywords[renamed[old]] = keywords.pop(old)
        return keywords

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **translated(keywords))

    async def call_async(*arguments: Any, **keywords: Any) -> Any:
        return await call(*arguments, **keywords)

    wrapper = wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
    signature, old_names = inspect.signature(function), {new: old for old, new in renamed.items()}
    released = [p.replace(name=old_names.get(n, n)) for n, p in signature.parameters.items()]
    vars(wrapper)["__signature__"] = signature.replace(parameters=released)
    return wrapper

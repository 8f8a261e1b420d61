"""Turns a document into a model, and the schema's complaints into errors with a file and line."""

from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kiln.errors import InputError
from kiln.stack.base import Model, UnknownKeyError
from kiln.stack.document import Node

M = TypeVar("M", bound=Model)

_SHAPES = {
    "string_type": "one value",
    "tuple_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
}
_SEE = "docs/stack-reference.md lists every key."


def validate(model: type[M], root: Node) -> M:
    try:
        return model.model_validate(root.plain())
    except ValidationError as error:
        raise _explain(error.errors()[0], root) from None


def _explain(problem: ErrorDetails, root: Node) -> InputError:
    keys = [key for key in problem["loc"] if key != "[key]"]
    node = root.find(*keys)
    where = ".".join(key for key in keys if isinstance(key, str))
    kind = problem["type"]
    if kind == "value_error":
        error = problem["ctx"]["error"]
        cause, _, next_step = str(error).rpartition("\n")
        if isinstance(error, UnknownKeyError):
            return node.find(error.key).error(cause + (f" in {where}" if where else ""), next_step)
        return node.error(f"{where}: {cause}", next_step)
    if kind == "missing":
        owner, _, key = where.rpartition(".")
        return node.error(f'{owner or "the stack"} has no "{key}"', f"Add it. {_SEE}")
    if where == "format":
        return node.error(f"this kiln cannot read format {problem['input']}", "Upgrade kiln.")
    if problem["input"] is None or kind == "too_short":
        return node.error(f"{where} is empty", 'Fill it in, or remove it. Empty text is "".')
    if kind in _SHAPES:
        return node.error(f"{where} must be {_SHAPES[kind]}", _SEE)
    if kind.startswith("byte_size"):
        return node.error(f"{where}: {problem['input']!r} is not a size", "Write it as 2GiB.")
    return node.error(f"{where}: {problem['msg']}", _SEE)

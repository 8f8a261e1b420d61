"""Reads a YAML file into a tree of nodes, and validates that tree against a model.

Every value stays the text that was typed and knows its line, so an error can name both.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kiln.errors import InputError, hints
from kiln.stack.fields import Model, UnknownKeyError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
# These two limits count an alias at its expanded size.
MAX_VALUES = 20_000
MAX_CHARACTERS = 1024 * 1024

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")

_M = TypeVar("_M", bound=Model)

_SHAPES = {
    "string_type": "one value",
    "tuple_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
}
_SEE = "docs/stack-reference.md lists every key."


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    file: Path
    line: int

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    @property
    def entries(self) -> "dict[str, Node]":
        return self.value if isinstance(self.value, dict) else {}

    def find(self, *keys: str | int) -> "Node":
        """Returns the node at these keys, or the last one on the way that exists."""
        node = self
        for key in keys:
            if isinstance(node.value, list) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
            elif isinstance(key, str) and key in node.entries:
                node = node.entries[key]
            else:
                break
        return node

    def error(self, cause: str, next_step: str) -> InputError:
        # A node that came from an option has no line, and its file is the option's name.
        place = f"{shown(self.file)}:{self.line}" if self.line else self.file.name
        return InputError(f"{place}: {cause}", next_step)


def read(path: Path) -> Node:
    start = Node(None, path, 1)
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"{shown(path)} cannot be read: {error.strerror}", "Check the path and its permissions."
        ) from error
    if len(content) > MAX_BYTES:
        raise start.error(
            f"the file is larger than the limit of {MAX_BYTES // 1024} KiB",
            "Move long commands into the sources, or split the stack with `extends`.",
        )
    text = _decode(content, start)
    try:
        return _TreeBuilder(path, yaml.parse(text, _LOADER)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context})" if error.context else ""
        raise replace(start, line=line).error(
            f"this is not valid YAML: {error.problem}{context}",
            "Use plain spaces (no tabs or no-break spaces), close every bracket, and quote "
            "values that hold : or #.",
        ) from error
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise replace(start, line=line).error(
            "the file holds a control character", "Remove it, and save the file as UTF-8."
        ) from error


def validate(model: type[_M], root: Node) -> _M:
    try:
        return model.model_validate(root.plain())
    except ValidationError as error:
        raise _explain(error.errors()[0], root) from None


def shown(path: Path) -> str:
    """Returns a path as the user would type it."""
    return hints().path(path)


@dataclass
class _TreeBuilder:
    file: Path
    events: Iterator[Any]
    values: int = 0
    characters: int = 0
    # Anchor -> its node, and the values and characters that it holds.
    anchors: dict[str, tuple[Node, int, int]] = field(default_factory=dict)

    def document(self) -> Node:
        root = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self.events), 0)
                if node.value is not None and root is not None:
                    raise node.error("a second YAML document starts here", "Keep one in a file.")
                root = root if node.value is None else node
        if root is None or not isinstance(root.value, dict):
            raise (root or Node(None, self.file, 1)).error(
                "the file holds no mapping of keys to values",
                "A stack starts with the keys `name`, `variants` and `components`.",
            )
        return root

    def _node(self, event: Any, depth: int) -> Node:
        here = Node(None, self.file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise here.error(
                    f"the alias *{event.anchor} has no finished anchor before it",
                    f"Define &{event.anchor} earlier, and quote a value that starts with *.",
                )
            node, values, characters = self.anchors[event.anchor]
            self._count(here, values, characters, depth)
            self._count(here, 0, 0, depth + _height(node))
            return node
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise here.error(f"the YAML tag {event.tag} is not supported", "Quote the value.")
        before = self.values, self.characters
        self._count(here, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            null = not event.style and event.tag is None and event.value in _NULLS
            node = replace(here, value=None if null else event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = replace(here, value=list(self._children(depth)))
        else:
            node = replace(here, value=self._mapping(depth))
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - before[0], self.characters - before[1]
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        children = self._children(depth)
        for key in children:
            if not isinstance(key.value, str):
                raise key.error("a key must be plain text", "Quote it.")
            if key.value in entries:
                raise key.error(
                    f'the key "{key.value}" is already on line {entries[key.value].line}',
                    "Remove one of the two, or merge them.",
                )
            entries[key.value] = replace(next(children), line=key.line)
        if merge := entries.pop("<<", None):
            for other in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(other.value, dict):
                    raise merge.error("<< merges only mappings", "Name the anchor of a mapping.")
                entries = other.value | entries
        return entries

    def _count(self, here: Node, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise here.error(f"values are nested past the limit of {MAX_DEPTH}", "Flatten them.")
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise here.error(
                f"with its aliases expanded, the file passes the limit of {MAX_VALUES:,} values "
                f"or {MAX_CHARACTERS:,} characters",
                "Use fewer aliases inside aliases.",
            )


def _decode(content: bytes, start: Node) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise replace(start, line=line).error(
            "the text is not UTF-8", "Save the file as UTF-8."
        ) from error


def _height(node: Node) -> int:
    children = node.value if isinstance(node.value, list) else node.entries.values()
    return max((1 + _height(child) for child in children), default=0)


def _explain(problem: ErrorDetails, root: Node) -> InputError:
    """Turns pydantic's complaint into an error with a file and a line."""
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

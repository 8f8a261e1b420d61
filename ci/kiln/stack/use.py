"""Turns `--use NAME[=KIND:VALUE]` into a document that is laid over the stack."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from kiln.errors import InputError, choices
from kiln.stack.document import Node

_FORMS = (
    "ref:REF, path:DIR, git:URL[#REF], url:ARCHIVE, sdist:NAME==VERSION or "
    "wheel:NAME==VERSION[@INDEX]"
)
# For each kind of source, the character that starts its second part, and that part's key.
_KINDS = {"ref": "", "path": "", "url": "", "sdist": "", "git": "#ref", "wheel": "@index"}


def document(arguments: Sequence[str], parts: Collection[str], workdir: Path) -> Node:
    """`parts` are the names of the stack's components, and `engine` if it has one."""
    changes: dict[str, Any] = {}
    for argument in arguments:
        name, has_source, source = argument.partition("=")
        if name not in parts:
            raise InputError(f'--use: the stack has no component "{name}"', choices(name, parts))
        change = changes.setdefault(name, {} if name == "engine" else {"optional": "false"})
        if has_source:
            change["source"] = _source(name, source)
    top = {"engine": changes.pop("engine")} if "engine" in changes else {}
    return as_document(top | ({"components": changes} if changes else {}), workdir)


def as_document(changes: dict[str, Any], workdir: Path) -> Node:
    return _node(changes, workdir / "--use")


def _source(name: str, text: str) -> dict[str, str]:
    kind, _, value = text.partition(":")
    if kind not in _KINDS or not value:
        raise InputError(f'--use: what follows "{name}=" is no source', f"Write {_FORMS}.")
    second = _KINDS[kind]
    if second and second[0] in value:
        value, _, rest = value.rpartition(second[0])
        return {kind: value, second[1:]: rest}
    return {kind: value}


def _node(value: Any, file: Path) -> Node:
    if isinstance(value, dict):
        value = {key: _node(each, file) for key, each in value.items()}
    return Node(value, file, 0)

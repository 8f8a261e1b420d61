"""Lays documents over each other, and works out their `matrix`, `when` and `KEY+`."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import product

from kiln.errors import choices
from kiln.stack.document import Node

MAX_VARIANTS = 256
_APPENDS = re.compile(r"[a-z_]+\+")
_ONLY_FROM_SOURCE = ("build", "kernels")
# The keys of a source that say something of its ref, and so go with it.
_OF_A_REF = {"version", "former_ref"}

# A variant's name with its placeholders -> each combination of their values.
Matrices = dict[str, list[dict[str, str]]]


class _Removed(Node):
    """A null that has removed something. It stays, to do the same to the layers further down."""


def over(top: Node, base: Node) -> Node:
    """Mappings merge, null removes, `KEY+` appends, and the rest replaces."""
    if not (isinstance(top.value, dict) and isinstance(base.value, dict)):
        return top
    merged = dict(base.value)
    if "wheel" in top.entries.get("source", _removed(top)).entries:
        merged |= {key: _removed(top) for key in _ONLY_FROM_SOURCE if key in merged}
    for key, node in top.value.items():
        if _APPENDS.fullmatch(key):
            merged[key] = _joined(merged.get(key), node)
            continue
        if f"{key}+" not in top.value:
            merged.pop(f"{key}+", None)
        if key not in merged:
            merged[key] = node
        elif node.value is None:
            merged[key] = _removed(node)
        # Half of one source and half of another is no source, but another ref is one.
        elif key == "source" and node.entries.keys() - _OF_A_REF != {"ref"}:
            merged[key] = node
        elif key == "source":
            outdated = dict.fromkeys(_OF_A_REF & merged[key].entries.keys(), _removed(node))
            merged[key] = over(replace(node, value=outdated | node.entries), merged[key])
        else:
            merged[key] = over(node, merged[key])
    return replace(top, value=merged)


def settled(node: Node) -> Node:
    """The node once nothing more is laid beneath it."""
    if not isinstance(node.value, dict):
        return node
    entries = {k: settled(v) for k, v in node.value.items() if not isinstance(v, _Removed)}
    for key in list(filter(_APPENDS.fullmatch, entries)):
        entries[key[:-1]] = _joined(entries.get(key[:-1]), entries.pop(key))
    return replace(node, value=entries)


def chosen(node: Node, words: Collection[str], known: Collection[str] | None) -> Node:
    """Merge each `when` whose words all match into its enclosing mapping, in order."""
    if not isinstance(node.value, dict):
        return node
    entries = dict(node.value)
    cases = entries.pop("when").entries if entries.get("when", _removed(node)).entries else {}
    result = replace(node, value={k: chosen(v, words, known) for k, v in entries.items()})
    for condition, case in cases.items():
        for word in condition.split():
            if known and word not in known:
                raise case.error(
                    f'when: "{word}" is no variant, back end, platform or toolchain',
                    choices(word, known),
                )
        if not isinstance(case.value, dict):
            raise case.error(f'when: "{condition}" holds no keys', "Write them beneath it.")
        if all(word in words for word in condition.split()):
            result = replace(over(chosen(case, words, known), result), line=node.line)
    return result


def with_matrices(root: Node, matrices: Matrices | None = None) -> Node:
    """Replace each variant that has a `matrix` by one for every combination of its values.

    `matrices` holds those of the documents beneath this one, and gains its own. An entry that has
    the name of one, and no `matrix`, changes or removes each of its variants.
    """
    listed = root.entries.get("variants")
    if listed is None or not listed.entries:
        return root
    matrices = {} if matrices is None else matrices
    variants: dict[str, Node] = {}
    inherited: dict[str, Node] = {}
    for pattern, node in listed.entries.items():
        body = dict(node.entries)
        if matrix := body.pop("matrix", None):
            combinations = _combinations(matrix)
            matrices.setdefault(pattern, []).extend(combinations)
            node = replace(node, value=body)
        elif pattern in matrices:
            inherited |= {_filled_text(pattern, v): _filled(node, v) for v in matrices[pattern]}
            continue
        elif node.value is None and "{" in pattern:
            raise node.error(
                f'there is no matrix "{pattern}" to remove', choices(pattern, matrices)
            )
        else:
            combinations = [{}]
        for values in combinations:
            name = _filled_text(pattern, values)
            if name in variants:
                raise node.error(
                    f'two variants are named "{name}"',
                    "Put each key of the matrix in the name, as in cuda{version}.",
                )
            variants[name] = _filled(node, values) if matrix else node
    # What is said of one variant wins over what is said of its matrix.
    for name, node in inherited.items():
        variants[name] = over(variants[name], node) if name in variants else node
    return replace(root, value=root.entries | {"variants": replace(listed, value=variants)})


def _combinations(matrix: Node) -> list[dict[str, str]]:
    axes = {key: node.plain() for key, node in matrix.entries.items()}
    lists = [v for v in axes.values() if isinstance(v, list) and {*map(type, v)} == {str}]
    if not lists or len(lists) < len(axes):
        raise matrix.error(
            "a matrix maps names to lists of values", "Write it as {version: [12.9, 13.0]}."
        )
    if math.prod(map(len, lists)) > MAX_VARIANTS:
        raise matrix.error(f"the matrix has over {MAX_VARIANTS} combinations", "List fewer values.")
    return [dict(zip(axes, values, strict=True)) for values in product(*lists)]


def _filled(node: Node, values: dict[str, str]) -> Node:
    if isinstance(node.value, dict):
        entries = {_filled_text(k, values): _filled(v, values) for k, v in node.value.items()}
        return replace(node, value=entries)
    if isinstance(node.value, list):
        return replace(node, value=[_filled(each, values) for each in node.value])
    return replace(node, value=node.value and _filled_text(node.value, values))


def _filled_text(text: str, values: dict[str, str]) -> str:
    # ${NAME} is the shell's.
    return re.sub(r"(?<!\$)\{(\w+)\}", lambda found: values.get(found[1], found[0]), text)


def _joined(first: Node | None, more: Node) -> Node:
    def items(node: Node | None) -> list[Node]:
        if node is None or node.value is None:
            return []
        return node.value if isinstance(node.value, list) else [node]

    return replace(more, value=[*items(first), *items(more)])


def _removed(node: Node) -> Node:
    return _Removed(None, node.file, node.line)

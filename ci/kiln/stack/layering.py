"""Merges a stack's documents: `extends`, recipes and `--use`, with `matrix`, `when` and `KEY+`."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from kiln import resources
from kiln.errors import InputError, choices
from kiln.stack import document
from kiln.stack.document import Node, shown

MAX_VARIANTS = 256
_APPENDS = re.compile(r"[a-z_]+\+")
_COMPILE_KEYS = ("build", "kernels")
# The keys of a source that describe its ref. A new ref drops them.
_REF_KEYS = {"version", "former_ref"}

# A variant's name with its placeholders -> each combination of their values.
Matrices = dict[str, list[dict[str, str]]]

_SOURCE_KEYS = ("patches", "subdirectory", "submodules", "unchecked")
_INHERITED = "inherited_env"
_SECTION = re.compile(
    r"runtime|tests|engine/kernels|(components/[^/]+|engine|variants/[^/]+/toolchain(/parent)*)"
    r"(/runtime)?"
)
_ABOVE_SECTIONS = {
    *("components", "engine", "kernels", "runtime", "tests"),
    *("variants", "toolchain", "parent"),
}
_read_shipped = cache(document.read)

_FORMS = (
    "ref:REF, path:DIR, git:URL[#REF], url:ARCHIVE, sdist:NAME==VERSION or "
    "wheel:NAME==VERSION[@INDEX]"
)
# For each kind of source, the character that starts its second part, and that part's key.
_KINDS = {"ref": "", "path": "", "url": "", "sdist": "", "git": "#ref", "wheel": "@index"}


def over(top: Node, base: Node, name: str = "") -> Node:
    """Lays `top` over `base`: mappings merge, null removes, `KEY+` appends, the rest replaces.

    `name` is the key that holds both.
    """
    if not (isinstance(top.value, dict) and isinstance(base.value, dict)):
        return top
    merged, own = dict(base.value), dict(top.value)
    if name == "runtime":
        _inherit_env(own, merged)
    if "wheel" in top.entries.get("source", _removed(top)).entries:
        merged |= {key: _removed(top) for key in _COMPILE_KEYS if key in merged}
    for key, node in own.items():
        if _APPENDS.fullmatch(key):
            merged[key] = _joined(merged.get(key), node)
            continue
        if f"{key}+" not in top.value:
            merged.pop(f"{key}+", None)
        if key not in merged:
            merged[key] = node
        elif node.value is None:
            merged[key] = _removed(node)
        # A source replaces the inherited one whole, unless it only names another ref.
        elif key == "source" and node.entries.keys() - _REF_KEYS != {"ref"}:
            merged[key] = node
        elif key == "source":
            outdated = dict.fromkeys(_REF_KEYS & merged[key].entries.keys(), _removed(node))
            merged[key] = over(replace(node, value=outdated | node.entries), merged[key])
        else:
            merged[key] = over(node, merged[key], key)
    return replace(top, value=merged)


def settled(node: Node) -> Node:
    """Drops the removed keys and applies each `KEY+`, once no further layer lies beneath."""
    if not isinstance(node.value, dict):
        return node
    entries = _without_removed_env(node.value) if _INHERITED in node.value else node.value
    entries = {k: settled(v) for k, v in entries.items() if not isinstance(v, _Removed)}
    for key in list(filter(_APPENDS.fullmatch, entries)):
        entries[key[:-1]] = _joined(entries.get(key[:-1]), entries.pop(key))
    return replace(node, value=entries)


def chosen(
    node: Node, words: Collection[str], known: Collection[str] | None, name: str = ""
) -> Node:
    """Merge each `when` whose words all match into its enclosing mapping, in order."""
    if not isinstance(node.value, dict):
        return node
    entries = dict(node.value)
    cases = entries.pop("when").entries if entries.get("when", _removed(node)).entries else {}
    ordered = [*(_take_env_cases(entries) if name == "runtime" else ()), *cases.items()]
    result = replace(node, value={k: chosen(v, words, known, k) for k, v in entries.items()})
    for condition, case in ordered:
        for word in condition.split():
            if known and word not in known:
                raise case.error(
                    f'when: "{word}" is no variant, back end, platform or toolchain',
                    choices(word, known),
                )
        if not isinstance(case.value, dict):
            raise case.error(f'when: "{condition}" holds no keys', "Write them beneath it.")
        if all(word in words for word in condition.split()):
            result = replace(over(chosen(case, words, known, name), result, name), line=node.line)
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
    # A variant's own keys win over those of its matrix.
    for name, node in inherited.items():
        variants[name] = over(variants[name], node) if name in variants else node
    return replace(root, value=root.entries | {"variants": replace(listed, value=variants)})


def with_recipes(root: Node, choose: Callable[[Node], Node]) -> tuple[Node, list[Path]]:
    """Lays each component and the engine over its recipe.

    Returns the settled stack and the recipes' files. `choose` applies a recipe's `when`.
    """
    files: list[Path] = []

    def expanded(part: Node, above: tuple[Path, ...] = ()) -> Node:
        named = part.entries.get("recipe")
        if named is None or not isinstance(named.value, str):
            return part
        file = _locate_recipe(named, named.value)
        if file in above:
            raise named.error(f"{shown(file)} is its own recipe", "Remove one `recipe`.")
        files.append(file)
        read = _read_shipped if file.is_relative_to(resources.STACKS) else document.read
        return over(part, expanded(choose(read(file)), (*above, file)))

    entries = dict(root.entries)
    if (listed := entries.get("components")) and listed.entries:
        components = {name: expanded(part) for name, part in listed.entries.items()}
        entries["components"] = replace(listed, value=components)
    if "engine" in entries:
        entries["engine"] = _sharing_its_source(settled(expanded(entries["engine"])))
    return settled(replace(root, value=entries)), files


def is_section(path: Sequence[str]) -> bool:
    """Whether the mapping at these keys can install packages and run commands."""
    return bool(_SECTION.fullmatch("/".join(path)))


def sections(node: Node, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Node]]:
    """Yields each such mapping, with the keys that lead to it."""
    if is_section(path):
        yield path, node
    for key, each in node.entries.items():
        if key in _ABOVE_SECTIONS or path in (("components",), ("variants",)):
            yield from sections(each, (*path, key))


def early_files(root: Node) -> Iterator[tuple[tuple[str, ...], Node]]:
    """Yields each entry of every `early_files`, with the keys that lead to it."""
    for path, section in sections(root):
        if files := section.entries.get("early_files"):
            yield from (((*path, "early_files", to), node) for to, node in files.entries.items())


def with_project_paths(root: Node, project: Path) -> Node:
    """Makes each path in `early_files` relative to the project, as sections are merged later."""

    def put(node: Node, path: Sequence[str], new: Node) -> Node:
        if not path:
            return new
        return replace(node, value=node.entries | {path[0]: put(node.find(path[0]), path[1:], new)})

    for path, node in list(early_files(root)):
        if isinstance(node.value, str) and not node.file.is_relative_to(resources.STACKS):
            relative = os.path.relpath(node.file.parent / node.value, project)
            root = put(root, path, replace(node, value=relative))
    return root


def use_document(arguments: Sequence[str], parts: Collection[str], workdir: Path) -> Node:
    """Turns each `--use NAME[=KIND:VALUE]` into a document to lay over the stack.

    `parts` are the names of the stack's components, and `engine` if it has one.
    """
    changes: dict[str, Any] = {}
    for argument in arguments:
        name, has_source, source = argument.partition("=")
        if name not in parts:
            raise InputError(f'--use: the stack has no component "{name}"', choices(name, parts))
        change = changes.setdefault(name, {} if name == "engine" else {"optional": "false"})
        if has_source:
            change["source"] = _use_source(name, source)
    top = {"engine": changes.pop("engine")} if "engine" in changes else {}
    return as_document(top | ({"components": changes} if changes else {}), workdir)


def as_document(changes: dict[str, Any], workdir: Path) -> Node:
    return _node(changes, workdir / "--use")


class _Removed(Node):
    """A null that has removed a key. It stays, to remove that key from lower layers too."""


def _inherit_env(top: dict[str, Node], base: dict[str, Node]) -> None:
    """Moves the lower `env` of two `runtime`s to the upper's `inherited_env`, if `$` may need it.

    A merge would lose the value that `PATH: /opt/x:$PATH` is meant to extend.
    """
    refers = "env" in top and any("$" in str(each.value) for each in top["env"].entries.values())
    if "env" in top and (refers or _INHERITED in top or _INHERITED in base):
        below = _listed(base.pop(_INHERITED, None)) + ([base.pop("env")] if "env" in base else [])
        if layers := below + _listed(top.get(_INHERITED)):
            top[_INHERITED] = replace(layers[0], value=layers)


def _without_removed_env(runtime: dict[str, Node]) -> dict[str, Node]:
    """Applies each null in a `runtime`'s `env` and `inherited_env` to the mappings before it."""
    nothing = replace(runtime[_INHERITED], value={})
    kept: list[Node] = []
    for env in (*_listed(runtime[_INHERITED]), runtime.get("env", nothing)):
        known = {name for each in kept for name in each.entries}
        gone = {
            name
            for name, node in env.entries.items()
            if isinstance(node, _Removed) or (node.value is None and name in known)
        }
        kept = [nothing] if env.value is None else [*kept, env]
        kept = [
            replace(each, value={k: v for k, v in each.entries.items() if k not in gone})
            if each.entries
            else each
            for each in kept
        ]
    *below, last = (Node(each.value, each.file, each.line) for each in kept)
    return runtime | {_INHERITED: Node(below, nothing.file, nothing.line), "env": last}


def _take_env_cases(runtime: dict[str, Node]) -> list[tuple[str, Node]]:
    """Takes the `when` out of a `runtime`'s `env`, and returns its cases as the `runtime`'s own."""
    if (
        "env" not in runtime
        or not (cases := runtime["env"].entries.get("when"))
        or not cases.entries
    ):
        return []
    env = runtime["env"]
    runtime["env"] = replace(env, value={k: v for k, v in env.entries.items() if k != "when"})
    return [
        (condition, replace(case, value={"env": case}) if isinstance(case.value, dict) else case)
        for condition, case in cases.entries.items()
    ]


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
    return replace(more, value=[*_listed(first), *_listed(more)])


def _listed(node: Node | None) -> list[Node]:
    if node is None or node.value is None:
        return []
    return node.value if isinstance(node.value, list) else [node]


def _removed(node: Node) -> Node:
    return _Removed(None, node.file, node.line)


def _locate_recipe(node: Node, name: str) -> Path:
    shipped = resources.shipped(resources.RECIPES)
    if "\0" not in name and (path := node.file.parent / name).is_file():
        return path.resolve()
    if name not in shipped:
        raise node.error(
            f'there is no recipe "{name}"',
            f"Name a file, or a shipped recipe. {choices(name, shipped)}",
        )
    return shipped[name]


def _sharing_its_source(engine: Node) -> Node:
    """Gives kernels without a source the engine's, with its patches before their own."""
    kernels, source = engine.entries.get("kernels"), engine.entries.get("source")
    if not (kernels and source and kernels.entries) or "source" in kernels.entries:
        return engine
    shared = {key: engine.entries[key] for key in _SOURCE_KEYS if key in engine.entries}
    plain = {key: node for key, node in source.entries.items() if key != "verbatim"}
    shared["source"] = replace(source, value=plain)
    own = {"patches+" if key == "patches" else key: node for key, node in kernels.entries.items()}
    kernels = over(replace(kernels, value=own), replace(kernels, value=shared))
    return replace(engine, value=engine.entries | {"kernels": kernels})


def _use_source(name: str, text: str) -> dict[str, str]:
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

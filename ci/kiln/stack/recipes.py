"""Lays each component and the engine over the recipe that it names."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from kiln import resources
from kiln.errors import choices
from kiln.stack import document
from kiln.stack.document import Node, shown
from kiln.stack.layering import over, settled

_OF_A_SOURCE = ("patches", "subdirectory", "submodules", "unchecked")
_read_shipped = cache(document.read)


def with_recipes(root: Node, choose: Callable[[Node], Node]) -> tuple[Node, list[Path]]:
    """The settled stack, and the recipes' files. `choose` works out a recipe's `when`."""
    files: list[Path] = []

    def expanded(part: Node, above: tuple[Path, ...] = ()) -> Node:
        named = part.entries.get("recipe")
        if named is None or not isinstance(named.value, str):
            return part
        file = _locate(named, named.value)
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


def _locate(node: Node, name: str) -> Path:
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
    """Kernels that name no source have the engine's, with its patches before their own."""
    kernels, source = engine.entries.get("kernels"), engine.entries.get("source")
    if not (kernels and source and kernels.entries) or "source" in kernels.entries:
        return engine
    shared = {key: engine.entries[key] for key in _OF_A_SOURCE if key in engine.entries}
    plain = {key: node for key, node in source.entries.items() if key != "verbatim"}
    shared["source"] = replace(source, value=plain)
    own = {"patches+" if key == "patches" else key: node for key, node in kernels.entries.items()}
    kernels = over(replace(kernels, value=own), replace(kernels, value=shared))
    return replace(engine, value=engine.entries | {"kernels": kernels})

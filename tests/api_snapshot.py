"""Lists the public names of a kiln package, with each function's parameters.

PYTHONPATH=CHECKOUT/ci python tests/api_snapshot.py > tests/fixtures/released/api.txt
"""

import ast
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import kiln


def parameters(function):
    """As in a definition, but a default is shown as `=` alone."""
    words, kinds = [], inspect.Parameter
    for each in inspect.signature(function).parameters.values():
        if each.kind is kinds.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {kinds.VAR_POSITIONAL: "*", kinds.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + ("" if each.default is each.empty else "="))
    return words


def defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                names = (each for each in ast.walk(target) if isinstance(each, ast.Name))
                yield from ((name.id, node) for name in names)


def lines_of(owner, body, prefix):
    for name, node in defined_in(body):
        if name.startswith("_"):
            continue
        value = getattr(owner, name, None)
        is_class = isinstance(node, ast.ClassDef)
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and callable(value)
        made_here = is_class and (
            dataclasses.is_dataclass(value) or "__init__" in dict(defined_in(node.body))
        )
        called = f"({', '.join(parameters(value))})" if is_function or made_here else ""
        yield prefix + name + called
        if is_class:
            yield from lines_of(value, node.body, f"{prefix}{name}.")


def snapshot():
    root = Path(kiln.__file__).parent
    for file in sorted(root.rglob("*.py")):
        name = ".".join(file.relative_to(root.parent).with_suffix("").parts)
        if not name.endswith("__main__"):
            yield (name := name.removesuffix(".__init__"))
            yield from lines_of(import_module(name), ast.parse(file.read_bytes()).body, "  ")


if __name__ == "__main__":
    print("\n".join(snapshot()))

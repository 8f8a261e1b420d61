"""Proves that a setup.py only hands its version to `setup()`, or writes it into a text.

Such a script can be given a placeholder for the version: see reads.py. Whatever else it does with
the value, such as splitting it or passing it to a function, ends the proof.
"""

import ast
import re
from collections.abc import Collection, Iterator

_ASKS_GIT = ("get_version", "setuptools_scm.get_version")
_READS_VARIABLE = ("os.environ", "os.environ.get", "os.getenv")
# A field of `%` or `format` that may take only a part of its value.
_CUTS = re.compile(r"%(?![sr%])|(?<!\{)\{\w*[:.\[]")

# An expression that has the version, and whether it has nothing else.
_Value = tuple[ast.AST, bool]


class _OtherUseError(Exception):
    pass


def lines_that_ask(script: bytes, variables: Collection[str], unwatched: str) -> set[int] | None:
    """The lines on which a script gets its version, or None if it may compute with the version.

    `unwatched` matches the strings that the script may hold only to read one of the `variables`.
    """
    try:
        tree = ast.parse(script)
    except (SyntaxError, ValueError):
        return None
    asking, keys = list[ast.expr](), list[ast.AST]()
    for node in ast.walk(tree):
        match node:
            case ast.Call(owner) if ast.unparse(owner) in _ASKS_GIT:
                asking.append(node)
            case ast.Call(owner, [ast.Constant(name) as key, *_]) | ast.Subscript(
                owner, ast.Constant(name) as key, ast.Load()
            ) if name in variables and ast.unparse(owner) in _READS_VARIABLE:
                asking.append(node)
                keys.append(key)
    texts = (n for n in ast.walk(tree) if isinstance(n, ast.Constant) and n not in keys)
    if any(re.search(unwatched, str(each.value)) for each in texts):
        return None
    flow, values = _Flow(tree), list[_Value]((node, True) for node in asking)
    try:
        for value in values:
            values += [each for each in flow.after(*value) if each not in values]
    except _OtherUseError:
        return None
    return {line for n in asking for line in range(n.lineno, (n.end_lineno or n.lineno) + 1)}


class _Flow:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._parents = {c: node for node in ast.walk(tree) for c in ast.iter_child_nodes(node)}

    def after(self, node: ast.AST, is_whole: bool) -> Iterator[_Value]:
        """The expressions that get the version from this one."""
        match parent := self._parents[node]:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if not isinstance(
                self._scope(node), ast.ClassDef
            ):
                yield from ((each, is_whole) for each in self._uses(name))
            case ast.Return() if (function := self._scope(node)) in self._tree.body:
                assert isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
                for use in self._uses(function.name):
                    call = self._parents[use]
                    if function.decorator_list or getattr(call, "func", None) is not use:
                        raise _OtherUseError
                    yield call, is_whole
            case ast.BoolOp() | ast.IfExp():
                yield parent, is_whole
            case ast.FormattedValue(format_spec=None) | ast.JoinedStr() | ast.BinOp(op=ast.Add()):
                yield parent, False
            case ast.BinOp(ast.Constant(str(text)), ast.Mod()) | ast.Call(
                ast.Attribute(ast.Constant(str(text)), "format")
            ) if not _CUTS.search(text):
                yield parent, False
            case ast.Call(ast.Name("repr" | "str" as name)):
                yield parent, is_whole and name == "str"
            case ast.keyword("version") if is_whole and self._is_in_setup(parent):
                pass
            case ast.Call(ast.Attribute(_, "write" | "write_text") | ast.Name("print")):
                pass
            # Every version is true.
            case ast.Expr() | ast.If() | ast.UnaryOp(ast.Not()):
                pass
            case _:
                raise _OtherUseError

    def _uses(self, name: str) -> Iterator[ast.AST]:
        """Each read of a name, in whatever scope."""
        names = (node for node in ast.walk(self._tree) if isinstance(node, ast.Name))
        for node in (each for each in names if each.id == name):
            if isinstance(node.ctx, ast.Load):
                yield node
            elif isinstance(self._parents[node], ast.AugAssign):
                raise _OtherUseError

    def _scope(self, node: ast.AST) -> ast.AST:
        scopes = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Module
        while not isinstance(node, scopes):
            node = self._parents[node]
        return node

    def _is_in_setup(self, keyword: ast.AST) -> bool:
        call = self._parents[keyword]
        return isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "setup"

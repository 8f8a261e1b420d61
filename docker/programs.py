"""Checks in a finished image that programs can start, without running them.

The programs are the image's entry point, command and health check, and those of install prefixes.
A shell command is followed only as far as its meaning is certain.
"""

import ast
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import loading

_PYTHON = re.compile(r"python[0-9.]*")
_SHELL = re.compile(r"(ba|da|a|z|k)?sh")
# These run their arguments as a command.
_WRAPPERS = ("env", "tini", "tini-static", "dumb-init", "catatonit", "nohup")
# NVIDIA's container runtime mounts these from the host.
_FROM_HOST = re.compile(r"nvidia-(smi|debugdump|persistenced|cuda-mps-\w+)")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
# Shell builtins that change nothing about the commands after them.
_HARMLESS = re.compile(r"\[|:|echo|printf|test|true|false|set|export|ulimit|umask|trap|wait|kill")
# After these, a shell may find other programs than the image has, or run none.
_UNPREDICTABLE = re.compile(
    r"[.!{]|\[\[|if|for|while|until|case|function|source|eval|alias|exit|return|shift|unset|read"
    r"|command|type|hash|time|declare|local|readonly|shopt|pushd|getopts|let|builtin"
)
_INSTALLS = re.compile(
    r"pip[0-9.]*|uv|apt(-get)?|dnf|conda|(micro)?mamba|npm|git|curl|wget|tar|unzip|cp|mv|ln"
    r"|install|chmod|make|cmake|cc|gcc|ldconfig"
)
# After these, the next words are a file, a fallback, or syntax that is not followed.
_LAST_OPERATORS = (">", ">>", "||", "(")
_MOST_NESTED, _LARGEST_SCRIPT = 8, 1 << 20


class CannotStartError(Exception):
    """The message says why a command cannot start."""


class Imports(NamedTuple):
    """Python code that a program runs as it starts, and the folder that leads its sys.path."""

    code: str
    folder: str = ""


def check_command(
    words: Sequence[str], *, in_shell: bool = False, depth: int = 0
) -> Iterator[Imports]:
    """Raise if the command cannot start. Yields the imports that it would begin with."""
    if not words or depth > _MOST_NESTED or _FROM_HOST.fullmatch(Path(words[0]).name):
        return
    path, arguments = _find(words[0]), list(words[1:])
    if (start := _start_of(path)).startswith(b"\x7fELF") or not os.access(path, os.R_OK):
        if cause := _loader_error(path):
            raise CannotStartError(f"{path} cannot load: {cause}")
        yield from _check_arguments(path, arguments, depth + 1)
    elif interpreter := _interpreter(start):
        try:
            yield from check_command([*interpreter, path, *arguments], depth=depth + 1)
        except CannotStartError as error:
            if "\r" in "".join(interpreter):
                raise CannotStartError(f"{path} has Windows line endings") from None
            raise CannotStartError(f"in {path}, {error}") from None
    elif not in_shell:
        raise CannotStartError(f"{path} is not a binary, and its first line is no #! line")


def check_working_folder() -> None:
    """The engine enters the folder as root, so a container starts even if its user may not."""
    if not os.access(folder := os.getcwd(), os.X_OK):
        raise CannotStartError(f"user {os.getuid()} may not enter {folder}")


def prefix_problems(paths: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    """Each binary or script of an install prefix that cannot load, why, and whether that is sure.

    A library need not load alone. It passes if a binary of the prefix loads it, or has what it
    lacks, as the host of a plug-in does.
    """
    binaries = [path for path in paths if _is_dynamic(path)]
    traces = {path: loading.Trace.of(Path(path)) for path in binaries}
    sound = [path for path in binaries if not traces[path].cause]
    loaded = {name: file for path in sound for name, file in traces[path].found.items()}
    files = {os.path.realpath(file) for file in loaded.values()}
    search_path = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    for path, trace in traces.items():
        if not trace.cause or os.path.realpath(path) in files:
            continue
        if not loading.is_library(Path(path)):
            yield path, trace.cause, True
            continue
        is_plug_in = os.path.dirname(path) not in search_path
        missing = [n for n in trace.missing if not ((is_plug_in and n in loaded) or _in_wheel(n))]
        undefined = (
            name
            for name in trace.undefined
            if not name.lstrip("_").startswith("Py")
            and not any(loading.holds(Path(other), name) for other in sound)
        )
        if missing:
            yield path, f"{missing[0]}: cannot open shared object file", True
        elif trace.too_old:
            yield path, trace.too_old, True
        elif not trace.missing and (name := next(undefined, None)):
            yield path, f"undefined symbol: {name}", True
    # Projects install helper scripts that few users need, such as OpenSSL's in Perl.
    for path in paths:
        if interpreter := _interpreter(_start_of(path)):
            try:
                list(check_command(interpreter))
            except CannotStartError as error:
                yield path, f"its interpreter {error}", False


def _find(name: str) -> str:
    """The file that exec would run, for the image's user."""
    if found := shutil.which(name):
        return found
    shown = name if name.isprintable() else repr(name)
    if existing := shutil.which(name, mode=os.F_OK):
        raise CannotStartError(f"{existing} is not executable for user {os.getuid()}")
    if " " in name:
        raise CannotStartError(f'"{shown}" is not a program. Write each argument as a list item')
    if "/" not in name:
        raise CannotStartError(f"{shown} is not on PATH")
    raise CannotStartError(f"{shown} {_why_unreadable(name) or 'is a folder'}")


def _why_unreadable(path: str) -> str:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except PermissionError:
        return f"cannot be read by user {os.getuid()}"
    except OSError:
        return "does not exist"
    return ""


def _start_of(path: str, size: int = 4096) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read(size)
    except OSError:
        return b""


def _interpreter(start: bytes) -> list[str]:
    """A script's interpreter and its one optional argument, split as Linux does."""
    line = os.fsdecode(start.partition(b"\n")[0])
    return re.split(r"[ \t]+", line[2:].strip(" \t"), maxsplit=1) if line[:2] == "#!" else []


def _is_dynamic(path: str) -> bool:
    return loading.is_library(Path(path)) or bool(loading.loader_of(Path(path)))


def _loader_error(path: str) -> str:
    if not os.access(path, os.R_OK):
        return ""
    if _start_of(path)[18:20] not in (_start_of(sys.executable)[18:20], b"\3\0", b"\x28\0"):
        return "it is for another CPU"
    return loading.Trace.of(Path(path), symbols=False).cause if _is_dynamic(path) else ""


@cache
def _in_wheel(library: str) -> bool:
    """Whether a Python package has this library, which its import may load first."""
    return any(library in names for _, _, names in os.walk(sysconfig.get_path("platlib")))


def _check_arguments(path: str, arguments: list[str], depth: int) -> Iterator[Imports]:
    """Follow a wrapper, a shell or Python to the command or script that it is given."""
    name = Path(path).name
    if name in _WRAPPERS:
        if name == "env" and arguments[:1] and arguments[0].startswith("-S"):
            arguments = [*arguments[0][2:].split(), *arguments[1:]]
        while arguments and (arguments[0] in ("--", "-g", "-s") or _is_neutral(arguments[0])):
            del arguments[0]
        if arguments and not re.match(r"-|\w+=", arguments[0]):
            yield from check_command(arguments, in_shell=True, depth=depth)
    elif _SHELL.fullmatch(name):
        yield from _check_shell(arguments, depth)
    elif _PYTHON.fullmatch(name):
        # Another Python than the virtual environment's has other packages.
        is_ours = os.path.dirname(os.path.abspath(path)) == os.path.dirname(sys.executable)
        yield from (each for each in _check_python(arguments) if is_ours)


def _is_neutral(word: str) -> bool:
    """Whether it sets a variable that has no bearing on what is found."""
    return bool(_ASSIGNMENT.fullmatch(word)) and not re.match(r"\w*(PATH|HOME)=", word)


def _check_shell(arguments: list[str], depth: int) -> Iterator[Imports]:
    options = ""
    while arguments and re.fullmatch(r"-[ceuxv]*o?", arguments[0]):
        options += arguments[0]
        del arguments[: 2 if arguments[0].endswith("o") else 1]
    if not arguments or arguments[0].startswith(("-", "+")):
        return
    if "c" in options:
        yield from _check_script(arguments[0], arguments[2:], depth, is_file=False)
    elif why := _why_unreadable(arguments[0]):
        raise CannotStartError(f"{arguments[0]} {why}")
    else:
        text = os.fsdecode(_start_of(arguments[0], _LARGEST_SCRIPT))
        yield from _check_script(text, arguments[1:], depth, is_file=True)


def _check_script(text: str, given: list[str], depth: int, *, is_file: bool) -> Iterator[Imports]:
    """Check a script's simple commands in order, up to the first whose effect is unknown.

    A script file may try programs that it can do without, so only its final command counts.
    """
    commands, folder = list(_simple_commands(text)), os.getcwd()
    try:
        for index, (words, operator) in enumerate(commands):
            following = commands[index + 1][0] if commands[index + 1 :] else []
            while words and _is_neutral(words[0]):
                del words[0]
            is_exec = words[:1] == ["exec"]
            words = [e for word in words[is_exec:] for e in (given if word == "$@" else [word])]
            if not words:
                continue
            name = words[0]
            if name == "cd" and words[1:] and os.access(words[1], os.X_OK):
                os.chdir(words[1])
                continue
            is_opaque = (
                name == "cd" or re.search(r"^-|[$`*?~=]", name) or words[:2] == ["set", "--"]
            )
            if is_opaque or _UNPREDICTABLE.fullmatch(name) or (operator == "(" and not words[1:]):
                return
            if _HARMLESS.fullmatch(name):
                if name == "export" and not all(map(_is_neutral, words[1:])):
                    return
            elif (is_exec or not following or not is_file) and (
                operator != "||" or following[:1] in (["exit"], ["false"])
            ):
                # The arguments count up to the first one that the shell would expand.
                plain = next((n for n, w in enumerate(words) if re.search(r"[$`*~]", w)), None)
                for each in check_command(words[:plain], in_shell=True, depth=depth):
                    yield each._replace(folder=each.folder and os.path.abspath(each.folder))
            if is_exec or operator in _LAST_OPERATORS or any(map(_INSTALLS.fullmatch, words[:3])):
                return
    finally:
        os.chdir(folder)


def _simple_commands(text: str) -> Iterator[tuple[list[str], str]]:
    """Each command's words, and the operator that ends it. "(" stands for any other syntax."""
    text = re.sub(r"(?m)(^|\s)#.*", r"\1", text.replace("\\\n", ""))
    # These redirections change no file that a later command could be.
    text = re.sub(r"(?:(?<=\s)[0-9&])?>\s*(&[0-9]|/dev/\w+)", " ", text)
    lexer = shlex.shlex(text, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words: list[str] = []
    try:
        for token in lexer:
            if not re.fullmatch(r"[();<>|&\n]+", token):
                words.append(token)
            elif (operator := token.strip()) in ("", ";", "&&", "||", "|", "&", ">", ">>"):
                yield from [(words, operator)] if words else ()
                words = []
            else:
                yield words or ["."], "("
                return
    except ValueError:
        words = ["."]
    yield from [(words, "")] if words else ()


def _check_python(arguments: list[str]) -> Iterator[Imports]:
    while arguments and re.fullmatch(r"-[bBdOqsuv]+|-[WX].*", arguments[0]):
        del arguments[: 2 if arguments[0] in ("-W", "-X") else 1]
    if arguments and (joined := re.fullmatch(r"-[uB]*([cm])(.*)", arguments[0], re.DOTALL)):
        arguments[:1] = filter(None, [f"-{joined[1]}", joined[2]])
    match arguments:
        case ["-m", module, *_]:
            yield Imports(f"import {module.partition('.')[0]}\n_find_main({module!r})", os.getcwd())
        case ["-c", code, *_]:
            yield Imports(leading_imports(code), os.getcwd())
        case [script, *_] if not script.startswith("-"):
            if why := _why_unreadable(script):
                raise CannotStartError(f"{script} {why}")
            content, folder = _start_of(script, _LARGEST_SCRIPT), Path(script).resolve().parent
            if len(content) < _LARGEST_SCRIPT and b"\0" not in content:
                is_installed = folder == Path(sys.executable).parent.resolve()
                yield Imports(leading_imports(content), "" if is_installed else str(folder))


def leading_imports(source: str | bytes) -> str:
    """The imports that a script starts with, less the standard library's.

    Any other statement may change what a later import finds, or start the program itself.
    """
    try:
        body = ast.parse(source).body
    except SyntaxError as error:
        raise CannotStartError(f"the Python has a syntax error: {error}") from None
    lines = []
    for node in body:
        if isinstance(node, ast.Import):
            modules = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or ""]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        else:
            break
        if not {name.partition(".")[0] for name in modules} <= sys.stdlib_module_names:
            lines.append(ast.unparse(node))
    return "\n".join(lines)

"""Finds what a project's files say that its build needs: switches, and CUDA's headers.

A switch is a variable that a setup.py reads, or an option of CMake's.
"""

import ast
import json
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_SCRIPT = re.compile(r"(?:.*/)?(?:CMakeLists\.txt|[^/]*\.cmake|setup\.py)|setup[^/]*(?:/.*)?\.py")
_GPU_WORDS = {"cuda": "CUDA", "rocm": "HIP|ROCM"}
_FROM_SOURCE = r"\w*(?:FORCE_BUILD|FROM_SOURCE|FORCE_SOURCE\w*|FORCE_COMPILE)"
_COMPILED = "EXT|EXTS|EXTENSIONS?|OPS|KERNELS?|SUPPORT|BUILD|ENABLED?"
_TURNS_ON = re.compile(r"(^|_)(FORCE|USE|WITH|ENABLED?|BUILD|COMPILE|HAS|HAVE)(_|$)")
_TURNS_OFF = re.compile(r"(^|_)(NO|NOT|SKIP|DISABLED?|WITHOUT|DEBUG|SYSTEM|STATIC|TESTS?)(_|$)")
_TRUE = re.compile(r"(?i)1|true|on|yes|y")
# Calls that pass on a variable's value.
_CONVERSIONS = {"lower", "upper", "strip", "int", "bool", "str", "strtobool"}

# A path in the source, and that file's text.
Scripts = Iterable[tuple[str, str]]

CUDA_LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")
# A header's start -> the extra of cuda-toolkit that holds it. Only a build needs these.
_HEADERS_ONLY = {"nvml": "nvml", "nvtx3/": "nvtx", "cuda_profiler_api": "profiler"}
_EXTRAS = {name: name for name in CUDA_LIBRARIES} | _HEADERS_ONLY
_INCLUDE = re.compile(rf"(?m)^\s*#\s*include\s*<({'|'.join(_EXTRAS)})\S*\.h(?:pp)?>")


@dataclass
class Variable:
    """How a project's Python scripts use one environment variable."""

    defaults: list[str] = field(default_factory=list)
    # The texts that its value is compared with.
    compared: list[str] = field(default_factory=list)
    # Whether a script raises an error without it.
    is_required: bool = False

    @property
    def on(self) -> str | None:
        """The value that turns it on, or None if it is on by default."""
        if self.defaults and all(map(_TRUE.fullmatch, self.defaults)):
            return None
        return next(filter(_TRUE.fullmatch, self.compared), "1")


def scripts_in(folder: Path, files: Iterable[str] | None = None) -> Iterator[tuple[str, str]]:
    names = (str(p.relative_to(folder)) for p in folder.rglob("*")) if files is None else files
    for name in sorted(filter(_SCRIPT.fullmatch, names)):
        if (folder / name).is_file():
            yield name, (folder / name).read_text(errors="replace")


def scripts_in_archive(archive: Path) -> Iterator[tuple[str, str]]:
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                name = member.name.partition("/")[2]
                if _SCRIPT.fullmatch(name) and (stream := tar.extractfile(member)):
                    yield name, stream.read().decode(errors="replace")


def for_gpu(scripts: Scripts, backend: str, env: Mapping[str, str]) -> list[str]:
    """Returns lines of a stack that may each turn on the project's GPU code, beyond `env`."""
    scripts = list(scripts)
    arguments = env.get("CMAKE_ARGS", "")
    options = (o for o in cmake_options(scripts, backend) if not re.search(rf"-D{o}\b", arguments))
    lines = _unless_set(gpu_variables(scripts, backend), env)
    return lines + [with_flag("CMAKE_ARGS", f"-D{option}=ON", env) for option in options]


def for_source_build(scripts: Scripts, env: Mapping[str, str]) -> list[str]:
    """Returns the line of a stack that keeps the project from downloading a prebuilt wheel."""
    return _unless_set(source_variables(scripts), env)


def cmake_options(scripts: Scripts, backend: str) -> list[str]:
    """Returns the options of CMake's that turn on the GPU code, and are off by default."""
    name = rf"(?:\w+_)?(?:{_GPU_WORDS[backend]})(?:_(?:{_COMPILED}))?"
    option = rf'(?i:option)\s*\(\s*({name})\s+"[^"]*"\s*(?i:OFF|FALSE)?\s*\)'
    found = (each for _, text in scripts for each in re.findall(option, text))
    return [each for each in dict.fromkeys(found) if not _TURNS_OFF.search(each)]


def gpu_variables(scripts: Scripts, backend: str) -> dict[str, str]:
    """Returns all the variables that the project's setup.py wants before it compiles for a GPU."""
    scripts = list(scripts)
    read = variables(scripts)

    def switches(words: str) -> dict[str, str]:
        pattern = rf"(\w+_)?(({words})(_({_COMPILED}))*|(BUILD|COMPILE)_({_COMPILED}))"
        return {
            name: value
            for name, each in read.items()
            if re.fullmatch(pattern, name) and not _TURNS_OFF.search(name) and (value := each.on)
            if _TURNS_ON.search(name) or value in each.compared
        }

    found = switches(f"{_GPU_WORDS[backend]}|GPU")
    # A torch for ROCm stands in for CUDA, so its extensions take CUDA's switches.
    is_torch = any("CUDAExtension" in text for _, text in scripts)
    if is_torch and not any(re.search(_GPU_WORDS[backend], name) for name in found):
        found |= switches("CUDA")
    for name, each in read.items():
        # Such a variable chooses the back end by its name.
        named = [text for text in each.compared if re.fullmatch(_GPU_WORDS[backend], text.upper())]
        if named and {*named}.isdisjoint(each.defaults):
            found[name] = named[0]
    return found


def source_variables(scripts: Scripts) -> dict[str, str]:
    """Returns the variables that keep the project from downloading a prebuilt wheel."""
    read = variables(scripts).items()
    return {name: on for name, each in read if re.fullmatch(_FROM_SOURCE, name) and (on := each.on)}


def variables(scripts: Scripts) -> dict[str, Variable]:
    """Returns the variables that the project's own Python scripts read, without running them."""
    texts = {name: text for name, text in scripts if name.endswith(".py")}
    # A setup.py further down belongs to another project.
    nearest = min((n.count("/") for n in texts if n.rpartition("/")[2] == "setup.py"), default=0)
    reader = _VariableReader()
    for name, text in texts.items():
        if name.count("/") <= nearest or not name.endswith("/setup.py"):
            with suppress(SyntaxError, ValueError, RecursionError):
                reader.visit(ast.parse(text))
    return reader.found


def with_flag(name: str, flag: str, env: Mapping[str, str]) -> str:
    return env_line({name: f"{env.get(name, '')} {flag}".strip()})


def env_line(env: Mapping[str, str]) -> str:
    return f"env: {{{', '.join(f'{name}: {json.dumps(value)}' for name, value in env.items())}}}"


def cuda_extras_included(source: str) -> set[str]:
    """Returns the extras of cuda-toolkit that hold the headers which a source file includes."""
    return {_EXTRAS[start] for start in _INCLUDE.findall(source)}


def cuda_extra_of(header: str) -> str | None:
    return next((extra for start, extra in _EXTRAS.items() if header.startswith(start)), None)


def gives_up(body: Iterable[ast.stmt]) -> bool:
    """Whether a block of a script ends its build."""
    return any(re.match(r"raise\b|(sys\.)?exit\(", ast.unparse(each)) for each in body)


class _VariableReader(ast.NodeVisitor):
    def __init__(self) -> None:
        self.found: dict[str, Variable] = {}
        # The script's names that hold a variable's value, and its functions that read one.
        self._names: dict[str, Variable | None] = {}
        self._readers: set[str] = set()

    def visit_Module(self, node: ast.Module) -> None:
        functions = (each for each in ast.walk(node) if isinstance(each, ast.FunctionDef))
        self._readers |= {f.name for f in functions if re.search("environ|getenv", ast.unparse(f))}
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        self._names |= dict.fromkeys(map(ast.unparse, node.targets), self._variable(node.value))

    def visit_Call(self, node: ast.Call) -> None:
        self._variable(node)
        self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        is_new = ast.unparse(node.slice).strip("'") not in self.found
        # Unless the script has looked for it before, this raises KeyError.
        if (variable := self._variable(node)) and is_new:
            variable.is_required = True
        self.generic_visit(node)

    def visit_Try(self, node: ast.Try) -> None:
        before = {*self.found}
        self.generic_visit(node)
        if not any(gives_up(handler.body) for handler in node.handlers):
            for name in self.found.keys() - before:
                self.found[name].is_required = False

    def visit_Compare(self, node: ast.Compare) -> None:
        self._variable(node)
        sides = [node.left, *node.comparators]
        for variable in filter(None, map(self._variable, sides)):
            listed = (each for side in sides for each in getattr(side, "elts", [side]))
            variable.compared += _literals(listed)
        self.generic_visit(node)

    def visit_If(self, node: ast.If) -> None:
        match node.test:
            case (
                ast.UnaryOp(ast.Not(), absent)
                | ast.Compare(absent, [ast.Is() | ast.Eq()], [ast.Constant(None | "")])
                | (ast.Compare(_, [ast.NotIn()]) as absent)
            ) if gives_up(node.body) and (variable := self._variable(absent)):
                variable.is_required = not any(variable.defaults)
        self.generic_visit(node)

    def _variable(self, node: ast.expr) -> Variable | None:
        """Returns the variable whose value an expression is, and records it."""
        match node:
            case ast.Name() | ast.Attribute():
                return self._names.get(ast.unparse(node))
            case ast.BoolOp(ast.Or(), [first, *_]) | ast.NamedExpr(_, first):
                return self._variable(first)
            case ast.Subscript(holder, ast.Constant(str(name)), ast.Load()) | ast.Compare(
                ast.Constant(str(name)), [ast.In() | ast.NotIn()], [holder]
            ) if ast.unparse(holder).endswith("environ"):
                return self.found.setdefault(name, Variable())
            case ast.Call(function, arguments, keywords):
                called = ast.unparse(function)
                if (last := called.rpartition(".")[2]) in _CONVERSIONS:
                    inner = [*arguments[:1], getattr(function, "value", function)]
                    return next(filter(None, map(self._variable, inner)), None)
                name = "".join(_literals(arguments[:1]))
                reads = last in self._readers or re.search(r"(?i)env\w*(\.(get|pop))?$", called)
                if reads and re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
                    variable = self.found.setdefault(name, Variable())
                    variable.defaults += _literals([*arguments[1:2], *(k.value for k in keywords)])
                    return variable
        return None


def _literals(nodes: Iterable[ast.expr]) -> list[str]:
    return [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n.value is not None]


def _unless_set(wanted: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    lacking = {name: value for name, value in wanted.items() if name not in env}
    return [env_line(lacking)] if lacking else []

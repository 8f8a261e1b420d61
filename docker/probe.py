"""Runs in a finished image: imports packages, and checks what the image is there to run.

Each import gets a process of its own. One process would let a package pass only because an earlier
one had loaded its libraries.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import loading
import programs
from programs import CannotStartError, Imports

# The seconds that an import which may fail is given, so that it cannot use up the check's time.
_OPTIONAL_LIMIT = 120
# Runs the code in its last argument, with the folder before that at the head of sys.path.
_CHILD = """
import sys
code, folder = sys.argv.pop(), sys.argv.pop()
if sys.path[:1] == [""]:
    sys.path[:1] = [folder] if folder else []

def _find_main(name):
    import ast, importlib.util
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := name + ".__main__")
    if not spec:
        raise ImportError("No module named " + repr(name))
    source = spec.loader.get_source(name) if hasattr(spec.loader, "get_source") else None
    for node in ast.parse(source or "", spec.origin or name).body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            exec(ast.unparse(node), {"__package__": spec.parent, "__name__": name})
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            break

exec(code)
if sys.float_info.min / 2 == 0:
    print("\\nkiln-flushes")
"""
# A container gets these libraries from the machine that has the GPU.
_NO_DRIVER = re.compile(r"\blib(cuda|nvidia-ml)\.so\.1: cannot open shared object file")
# A program may look for its GPU as it is imported, and fail in words of its own.
_NO_GPU = re.compile(r"^(Runtime|Assertion|Value|OS)Error: .*(?i:\b(gpu|device|cuda|rocm|hip)s?\b)")
# A program may need a deployment's variables, arguments, volumes and services even to import.
_NEEDS_DEPLOYMENT = re.compile(
    r"(KeyError|FileNotFoundError|PermissionError|[\w.]*(Connect|gaierror|URL)\w*):"
)
# In a traceback, this follows the exception that led to the next one.
_CHAINED = re.compile(
    r"\n\n(?:The above exception was the direct cause|During handling of the above)"
)


class Importer:
    """Runs each piece of code once, and remembers which packages that has shown to import."""

    def __init__(self) -> None:
        self._failures: dict[Imports, str | None] = {}
        self._imported: set[str] = set()

    def of_module(self, module: str, limit: int | None = None) -> str | None:
        """What a failed import printed. Its last line is the cause."""
        code = Imports(f"__import__({module!r})", ".")
        failure = None if module in self._imported else self._run(code, module, limit)
        if not failure:
            print(f"imported {module}", flush=True)
        return failure

    def of_program(self, imports: Imports) -> str | None:
        """The same for a program's imports, unless they only lack a GPU or a deployment."""
        first = re.match(r"(?:from|import) (\w+)", imports.code)
        if not first:
            return None
        if not (failure := self._run(imports, first[1], _OPTIONAL_LIMIT)):
            # The script's own folder could have supplied a package of that name.
            self._imported |= set() if imports.folder else {first[1]}
            return None
        cause = failure.splitlines()[-1]
        # Without a traceback or a signal, the program itself chose to exit or to go on running.
        is_fault = "Traceback" in failure or cause.startswith("it was ended by a signal")
        wants_gpu = any(each.search(cause) for each in (_NO_DRIVER, _NO_GPU, loading.WANTS_GPU))
        if cause.startswith("ModuleNotFoundError"):
            return failure
        return failure if is_fault and not (wants_gpu or _NEEDS_DEPLOYMENT.match(cause)) else None

    def _run(self, imports: Imports, name: str, limit: int | None) -> str | None:
        if imports not in self._failures:
            self._failures[imports] = _failure_of(imports, name, limit)
        return self._failures[imports]


def packages_of(wheels: list[str]) -> Iterator[str]:
    for name in map(_project, wheels):
        yield from loading.Package(metadata.distribution(name)).tops()


def scripts_of(wheels: list[str]) -> Iterator[tuple[str, Imports]]:
    """Each console script that needs no extra, and the import that pip's script starts with."""
    for name in map(_project, wheels):
        for entry in metadata.distribution(name).entry_points:
            if entry.group in ("console_scripts", "gui_scripts") and not entry.extras:
                first, _, rest = (entry.attr or "").partition(".")
                code = f"from {entry.module} import {first}" if first else f"import {entry.module}"
                yield entry.name, Imports(code + (f"\n{entry.attr}" if rest else ""))


def _project(wheel: str) -> str:
    return Path(wheel).name.partition("-")[0]


def _failure_of(imports: Imports, name: str, limit: int | None) -> str | None:
    try:
        done = subprocess.run(
            [sys.executable, "-c", _CHILD, imports.folder, imports.code],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        return f"it did not end within {limit} s"
    if done.returncode == 0:
        said = done.stdout.replace("\nkiln-flushes\n", f"\nkiln-flushes {name}\n") + done.stderr
        print(said.rstrip("\n"), end="\n" if said else "")
        return None
    output = (done.stdout + done.stderr).strip()
    if done.returncode < 0:
        return f"{output}\nit was ended by a signal: {signal.strsignal(-done.returncode)}".strip()
    if chained := _CHAINED.search(output):
        # The first exception's text follows the last line of its frames.
        cause = re.split(r"(?m)^  File .*\n(?:    .*\n)*", output[: chained.start()])[-1]
        return f"{output}, caused by {' '.join(cause.split())[:300]}"
    return output or f"it ended with exit code {done.returncode}"


def _cannot_start(
    commands: dict[str, list[str]], importer: Importer, unimported: set[str]
) -> Iterator[tuple[str, str]]:
    """Each command that cannot start, and the output whose last line says why."""
    try:
        programs.check_working_folder()
    except CannotStartError as error:
        yield "its working folder", str(error)
        return
    for subject, words in commands.items():
        try:
            found = list(programs.check_command(words))
        except CannotStartError as error:
            yield subject, str(error)
            continue
        for imports in found:
            modules = re.findall(r"(?m)^(?:from|import) (\w+)", imports.code)
            if unimported.isdisjoint(modules) and (failure := importer.of_program(imports)):
                yield subject, failure


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("wheels", nargs="*", help="wheels whose packages and scripts must import")
    for option, meaning in {
        "--module": "a module that must import",
        "--optional": "a wheel whose packages need not import",
        "--scripts": "a wheel whose console scripts are tried, and need not import",
        "--prefix-file": "a binary or script of an install prefix",
        "--unimported": "a wheel of which nothing may be imported",
    }.items():
        parser.add_argument(option, action="append", default=[], help=meaning)
    parser.add_argument("--commands", type=json.loads, help="what the image runs, by its name")
    arguments, importer = parser.parse_args(), Importer()
    for path, cause, is_fault in programs.prefix_problems(arguments.prefix_file):
        row = ["", path, cause, loading.missing_in(cause), is_fault]
        print(f"kiln-unloadable {json.dumps(row)}")
    # Programs run first, as their imports make a package's own import needless.
    broken = [
        (f"the console script {name}", failure)
        for name, imports in scripts_of(arguments.wheels)
        if (failure := importer.of_program(imports))
    ]
    if arguments.commands is not None:
        broken += _cannot_start(arguments.commands, importer, {*packages_of(arguments.unimported)})
    for module in dict.fromkeys([*arguments.module, *packages_of(arguments.wheels)]):
        if not (failure := importer.of_module(module)):
            continue
        if module in arguments.module or not _NO_DRIVER.search(failure.splitlines()[-1]):
            print(f"{failure}\nkiln-failed {module}")
            return 1
        print(f"{failure}\nkiln-warning {module} does not import without NVIDIA's driver")
    for subject, failure in broken:
        print(f"{failure}\nkiln-cannot-start {json.dumps([subject, failure.splitlines()[-1]])}")
    if broken:
        return 1
    doubts = {
        name: failure
        for name, imports in scripts_of(arguments.scripts)
        if (failure := importer.of_program(imports))
    }
    for module in packages_of(arguments.optional):
        if failure := importer.of_module(module, _OPTIONAL_LIMIT):
            print(f"{failure}\nkiln-warning {module} does not import: {failure.splitlines()[-1]}")
            # Its scripts fail for the same reason.
            cause = failure.splitlines()[-1]
            doubts = {name: text for name, text in doubts.items() if not text.endswith(cause)}
    for name, failure in doubts.items():
        cause = failure.splitlines()[-1]
        print(f"{failure}\nkiln-warning the console script {name} cannot start: {cause}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

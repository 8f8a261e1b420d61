"""Words errors and suggested commands for the caller of a Dagger function."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import dagger
from dagger import dag

from kiln.dagger_module.inputs import SOURCE
from kiln.errors import Hints, KilnError, first_leaf, using_hints
from kiln.resources import DEFAULT_STACK

# Only kiln's own checkout has this file.
OWN_FILE = "ci/kiln/dagger_module/main.py"


@dataclass
class CallHints(Hints):
    """How this call was made, so that it can suggest commands which its caller can type."""

    # A module cannot learn the address under which it was called.
    start: tuple[str, ...] = ("dagger", "-m", "KILN", "call")
    source: tuple[str, ...] = ("--source", ".")
    stack: str = DEFAULT_STACK
    lock_file: str = "kiln.lock"

    async def learn(self, source: Path, stack: str) -> None:
        """A call from kiln's own checkout, or of a toolchain, needs neither -m nor --source."""
        self.stack = stack
        if (source / OWN_FILE).is_file():
            self.start, self.source = ("dagger", "call"), ()
        elif (names := _toolchains(source)) and (
            name := await dag.current_module().name()
        ) in names:
            self.start, self.source = ("dagger", "call", name), ()

    def call(self, function: str, *words: str) -> str:
        stack = ("--stack", self.stack) if self.stack != DEFAULT_STACK else ()
        return shlex.join([*self.start, function, *self.source, *stack, *words])

    def lock(self, *options: str) -> str:
        return self.call("lock", *options, "export", "--path", self.lock_file)

    def update_pin(self) -> str:
        return self.lock("--update", "STEP")

    def pass_secret(self, name: str) -> str:
        return "Pass it in --secrets."

    def full_log(self, log: Path) -> str:
        if log.stem in ("toolchain", "system", "check"):
            return "The full log is in the trace above."
        return f"For the full log, end the same call with: log --step {log.stem}"

    def refused_output(self, folder: Path) -> str:
        return "To look at it, end the same call with: refused"

    def force(self, step: str) -> str:
        return ""

    def bootstrap(self) -> str:
        return ""

    def report_page(self, page: Path) -> str:
        return ""

    def pass_gpus(self) -> str:
        return "Run it with: kiln test --gpus all"

    def without_gpus(self) -> str:
        return ""

    def path(self, path: Path) -> str:
        return str(path.relative_to(SOURCE)) if path.is_relative_to(SOURCE) else super().path(path)


# A process of the module runs one function.
CALL = CallHints()


@contextmanager
def reporting() -> Iterator[None]:
    """Show the caller kiln's own error, with hints that hold outside the module's container."""
    try:
        with using_hints(CALL):
            yield
    except Exception as raised:
        error = first_leaf(raised)
        if not isinstance(error, KilnError):
            raise
        # The SDK would log a traceback, which says nothing to the user.
        logging.getLogger("dagger.mod").disabled = True
        # Programs such as git quote the paths of the uploaded copy.
        raise dagger.DaggerError(str(error).replace(f"{SOURCE}/", "")) from None


def _toolchains(source: Path) -> list[str]:
    """Under -m, Dagger has not read the project's dagger.json, which may then hold anything."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((source / "dagger.json").read_bytes())
        return [each["name"] for each in config["toolchains"]]
    return []

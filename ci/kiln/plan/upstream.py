"""Checks a stack against the checkout that it builds: its inputs' refs, and its bases' versions."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kiln.errors import KilnError
from kiln.plan import patterns
from kiln.plan.pins import Pins
from kiln.sources import declared
from kiln.stack import prebuilt
from kiln.stack.fields import GIT_REF
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.lock import Lock, git_key
from kiln.stack.model import Input

_NEXT_STEP = (
    "Give each input the ref that this source asks for, or remove it with `inputs: {NAME: null}`, "
    "under `when` if only some variants have it."
)


@dataclass(frozen=True)
class NamedInput:
    """An input, beside the file of its step's source that names it."""

    part: Part
    variable: str
    spec: Input
    # None if the file is gone.
    text: str | None

    @property
    def named_ref(self) -> str | None:
        pattern = self.spec.ref_pattern
        found = re.search(pattern, self.text or "", re.MULTILINE) if pattern else None
        return found[1] if found and re.fullmatch(GIT_REF, found[1] or "") else None

    @property
    def followed(self) -> Input:
        """The input at the ref that a `path` source names. Planning can read no other source."""
        if not (self.part.spec.source.path and self.named_ref):
            return self.spec
        source = self.spec.source.model_copy(update={"ref": self.named_ref})
        return self.spec.model_copy(update={"source": source})

    @property
    def problem(self) -> str | None:
        ref, file = self.followed.source.ref, self.spec.named_in
        if (ref and ref in (self.text or "")) or not (ref or self.spec.ref_pattern):
            return None
        state = f"is at {ref}, which {file} does not name" if ref else f"has no ref in {file}"
        instead = f"; it names {self.named_ref}" if self.named_ref else ""
        gone = "; that file is gone" if self.text is None else ""
        return f'"{self.part.name}": the input {self.variable} {state}{instead}{gone}'

    def move(self, lock: Lock) -> str | None:
        """Says that the checkout has moved the input's ref, until the lock has the new one."""
        source, written = self.followed.source, self.spec.source
        if git_key(source.release) in lock.git or not self.named_ref or self.problem:
            return None
        start = git_key(f"{source.git}@")
        locked = [key.removeprefix(start) for key in lock.git if key.startswith(start)]
        old = locked[0] if len(locked) == 1 and source.ref != written.ref else written.ref
        if old in (None, source.ref):
            return None
        where = f'"{self.part.name}": {self.spec.named_in}'
        return f"{where} has moved the input {self.variable} from {old} to {source.ref}"


def named_inputs(part: Part, read: declared.Read) -> Iterator[NamedInput]:
    """Yields the inputs that have `named_in`. A patched file is left to the step's container."""
    patched = patterns.patched_files(patterns.read_patches(part))
    for variable, spec in {} if part.spec.source.wheel else part.spec.inputs.items():
        if spec.named_in and spec.source.git and spec.named_in not in patched:
            yield NamedInput(part, variable, spec, read(spec.named_in))


def in_checkout(loaded: LoadedStack, part: Part) -> Iterator[NamedInput]:
    if part.spec.source.path and part.spec.inputs:
        yield from named_inputs(part, declared.in_folder(loaded.source_folder(part)))


def findings(loaded: LoadedStack, lock: Lock, steps: Collection[str] | None = None) -> list[str]:
    """Returns a message for each stale input, and for each base that the engine excludes."""
    parts = [part for part in loaded.parts() if steps is None or part.name in steps]
    inputs = (each for part in parts for each in in_checkout(loaded, part))
    pins = Pins(loaded, lock, {}, hashing=False)

    def locked(part: Part, file: str) -> list[str]:
        return pins.declared(part.name, pins.source(part.name, part.spec, part.node), file) or []

    found = [line for each in inputs if (line := each.problem or each.move(lock))]
    return [*found, *prebuilt.contradictions(loaded, locked)]


def require_inputs(loaded: LoadedStack, steps: Collection[str]) -> None:
    """Refuses a stale input now. Its step would fail only after its dependencies were compiled."""
    inputs = (each for p in loaded.parts() if p.name in steps for each in in_checkout(loaded, p))
    if problems := [each.problem for each in inputs if each.problem]:
        raise KilnError("\n    ".join(problems), _NEXT_STEP)

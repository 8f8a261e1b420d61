"""Chooses the test areas that a change affects, runs their shards, and reads their JUnit files."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from pathspec import GitIgnoreSpec

from kiln.errors import InputError, choices
from kiln.report.text import duration
from kiln.stack.model import Area, Runnable, Tests
from kiln.testing.sandbox import LOG, Finished

_NOT_XML = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_QUOTED_BYTES = 4000

Result = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Changes:
    """The changed paths, from the repository's top, or the reason why every area runs."""

    paths: Sequence[str] = ()
    base: str = ""
    everything: str = ""
    # The stack's own files.
    own: Collection[str] = ()


@dataclass(frozen=True)
class Choice:
    area: str
    runs: bool
    why: str


@dataclass(frozen=True)
class Case:
    """One test's result, as a JUnit `testcase`."""

    element: Element = field(repr=False)

    @classmethod
    def of_command(cls, seconds: float, problem: str = "", output: str = "") -> "Case":
        """A case for the command itself, if it left no results or they hide its failure."""
        element = Element("testcase", name="command", time=f"{seconds:.3f}")
        if problem:
            error = ElementTree.SubElement(element, "error", message=problem)
            error.text = _NOT_XML.sub("", output)
        return cls(element)

    @property
    def name(self) -> str:
        return "::".join(filter(None, map(self.element.get, ("classname", "name"))))

    @property
    def result(self) -> Result:
        marks = {child.tag for child in self.element}
        if marks & {"failure", "error"}:
            return "failed"
        return "skipped" if "skipped" in marks else "passed"


class AreaRunner(Protocol):
    async def run(self, spec: Runnable, env: Mapping[str, str], folder: Path) -> Finished:
        """Runs a command. `folder` gets its log, and the files that it leaves in $KILN_OUT."""


@dataclass(frozen=True)
class Shard:
    area: str
    spec: Area
    index: int

    @property
    def name(self) -> str:
        # No area's name holds two dashes in a row.
        return self.area if self.spec.shards == 1 else f"{self.area}--{self.index}"


@dataclass(frozen=True)
class Outcome:
    shard: Shard
    status: Literal["passed", "failed", "timed out"]
    seconds: float
    cases: Sequence[Case] = field(repr=False)

    @property
    def fails_the_run(self) -> bool:
        return self.status != "passed" and not self.shard.spec.soft_fail

    @property
    def state(self) -> str:
        return self.status + (
            " (soft)" if self.status != "passed" and not self.fails_the_run else ""
        )

    @property
    def counts(self) -> dict[str, int]:
        return dict(sorted(Counter(case.result for case in self.cases).items()))

    @property
    def failed(self) -> list[str]:
        return [case.name for case in self.cases if case.result == "failed"]

    def as_json(self) -> dict[str, Any]:
        return {
            "area": self.shard.area,
            "shard": self.shard.index,
            "status": self.status,
            "soft_fail": self.shard.spec.soft_fail,
            "seconds": round(self.seconds, 1),
            "tests": self.counts,
            "failed": self.failed,
        }


def choose_areas(tests: Tests, changes: Changes) -> list[Choice]:
    widest = _first(tests.run_all, changes.paths)
    widest = widest or next((path for path in changes.paths if path in changes.own), None)
    everything = changes.everything or (widest and f"{widest} changed, which runs every area")

    def choice(name: str, area: Area) -> Choice:
        if everything:
            return Choice(name, True, everything)
        if not area.paths:
            return Choice(name, True, "it names no paths")
        if path := _first(area.paths, changes.paths):
            return Choice(name, True, f"{path} changed")
        return Choice(name, False, f"none of its paths changed since {changes.base}")

    return [choice(name, area) for name, area in tests.areas.items()]


def named_areas(areas: Mapping[str, Area], names: Sequence[str]) -> list[Choice]:
    for name in names:
        if name not in areas:
            raise InputError(f'--area: the stack has no area "{name}"', choices(name, areas))
    return [Choice(name, True, "it was asked for") for name in dict.fromkeys(names)]


def with_arguments(area: Area, arguments: Sequence[str]) -> Area:
    """Adds arguments to an area's command: where it has "$@", or else at its end."""
    if not arguments:
        return area
    command = (
        area.command if re.search(r"\$\{?@", area.command) else f'{area.command.rstrip()} "$@"'
    )
    return area.model_copy(update={"command": f"set -- {shlex.join(arguments)}\n{command}"})


async def run_shards(
    sandbox: AreaRunner, shards: Sequence[Shard], folder: Path, say: Callable[[str], None]
) -> list[Outcome]:
    """Runs shards one at a time, because they share the GPUs. A failure does not stop the rest."""
    outcomes = []
    for shard in shards:
        say(f"Testing {shard.name}")
        outcomes.append(outcome := await _run(sandbox, shard, folder / shard.name))
        say(f"{shard.name}: {outcome.state} after {duration(outcome.seconds)}")
    return outcomes


def read_junit(folder: Path) -> Iterator[Case]:
    """The cases in a folder's JUnit files. Other XML, such as a coverage report, is skipped.

    A damaged JUnit file counts as a failure, because it may hide one.
    """
    for file in sorted(filter(Path.is_file, folder.rglob("*.xml"))):
        text = _NOT_XML.sub("", file.read_text(encoding="utf-8-sig", errors="replace"))
        try:
            root = ElementTree.fromstring(text)
        except ElementTree.ParseError as error:
            if "<testsuite" in text:
                yield Case.of_command(0, f"{file.name} cannot be read: {error}")
            continue
        if root.tag in ("testsuites", "testsuite"):
            yield from map(Case, root.iter("testcase"))


def render_junit(suites: Mapping[str, tuple[Iterable[Case], float]]) -> str:
    """One JUnit document, from each suite's cases and seconds."""
    root = Element("testsuites")
    for name, (cases, seconds) in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", name=name, time=f"{seconds:.3f}")
        suite.extend(case.element for case in cases)
        suite.set("tests", str(len(suite)))
        for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(count, str(len(suite.findall(f"testcase[{tag}]"))))
    text = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _first(patterns: Sequence[str], paths: Sequence[str]) -> str | None:
    return next(filter(GitIgnoreSpec.from_lines(patterns).match_file, paths), None)


async def _run(sandbox: AreaRunner, shard: Shard, folder: Path) -> Outcome:
    env = {"KILN_SHARD": str(shard.index), "KILN_SHARDS": str(shard.spec.shards)}
    ended = await sandbox.run(shard.spec, env, folder)
    cases = list(read_junit(folder))
    explained = any(case.result == "failed" for case in cases)
    output = (folder / LOG).read_bytes()[-_QUOTED_BYTES:].decode(errors="replace")
    if ended.code is None:
        problem = f"killed after its timeout of {duration(shard.spec.timeout)}"
        cases.append(Case.of_command(ended.seconds, problem, output))
        return Outcome(shard, "timed out", ended.seconds, cases)
    if ended.code and not explained:
        cases.append(Case.of_command(ended.seconds, f"exit code {ended.code}", output))
    elif not (cases or any(folder.rglob("*.xml"))):
        cases.append(Case.of_command(ended.seconds))
    return Outcome(shard, "failed" if ended.code or explained else "passed", ended.seconds, cases)

"""Runs test areas, a shard at a time."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from kiln.report.units import duration
from kiln.stack.automation import Area, Run
from kiln.testing import junit
from kiln.testing.junit import Case
from kiln.testing.sandbox import LOG, Finished

_QUOTED_BYTES = 4000


class Runner(Protocol):
    async def run(self, spec: Run, env: Mapping[str, str], folder: Path) -> Finished:
        """`folder` gets the command's output, and what it leaves in $KILN_OUT."""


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


def with_arguments(area: Area, arguments: Sequence[str]) -> Area:
    """They go where the command has "$@", or else at its end."""
    if not arguments:
        return area
    command = (
        area.command if re.search(r"\$\{?@", area.command) else f'{area.command.rstrip()} "$@"'
    )
    return area.model_copy(update={"command": f"set -- {shlex.join(arguments)}\n{command}"})


async def run_shards(
    sandbox: Runner, shards: Sequence[Shard], folder: Path, say: Callable[[str], None]
) -> list[Outcome]:
    """One after the other, as they share the GPUs. A failure stops none of the rest."""
    outcomes = []
    for shard in shards:
        say(f"Testing {shard.name}")
        outcomes.append(outcome := await _run(sandbox, shard, folder / shard.name))
        say(f"{shard.name}: {outcome.state} after {duration(outcome.seconds)}")
    return outcomes


async def _run(sandbox: Runner, shard: Shard, folder: Path) -> Outcome:
    env = {"KILN_SHARD": str(shard.index), "KILN_SHARDS": str(shard.spec.shards)}
    ended = await sandbox.run(shard.spec, env, folder)
    cases = list(junit.read(folder))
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

"""Which contenders build which workload, in which order."""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import Baseline, Contender, DaggerCall, Kiln, Monolith, TunedBake
from benchmarks.measure import Run, measure
from benchmarks.rig import Rig, say
from benchmarks.workload import Workload
from benchmarks.workloads import Hip, Large, Small


@dataclass(frozen=True)
class Suite:
    kind: Callable[[Path], Workload]
    # The first is what the others start from.
    rows: tuple[str, ...]
    is_warm: bool = False
    bits_a_second: float | None = None


SUITES = (
    Suite(Small, ("cold", "nothing", "pin", "python", "kernel")),
    Suite(Large, ("large-cold", "large-python"), bits_a_second=1e9),
    Suite(Large, ("warm-up", "warm-nothing", "warm-python"), is_warm=True),
    Suite(Hip, ("hip-eight", "hip-ninth", "hip-one", "hip-cold"), is_warm=True),
)
ROWS = [row for suite in SUITES for row in suite.rows if row not in ("warm-up", "hip-eight")]


@dataclass(frozen=True)
class Rounds:
    rig: Rig
    count: int
    # How many of them start from a cold build of their own, on a runner.
    cold: int
    names: Collection[str]
    # The command that empties the Dagger engine.
    emptying: str | None

    def run(self, suite: Suite, wanted: Collection[str]) -> Iterator[Run]:
        self.rig.limit_link(suite.bits_a_second)
        self.rig.empty_docker()
        contenders: Sequence[Contender] = ()
        for number in range(self.count):
            is_new = number < (1 if suite.is_warm else self.cold)
            if is_new:
                shutil.rmtree(self.rig.work / "projects", ignore_errors=True)
                contenders = self._contenders(suite)
            # Each round starts with another contender, so that none always follows the same one.
            first = number % len(contenders)
            for row in suite.rows:
                for contender in (*contenders[first:], *contenders[:first]):
                    if row == "hip-eight" and isinstance(contender, Baseline):
                        # No other list can use its objects, so it only gets ready.
                        contender.workload.change(row)
                        contender.prepare()
                        contender.bake("monolith-toolchain", BASE_HASH="ready")
                    elif _is_due(suite, row, wanted, is_new=is_new):
                        # Pulling and starting an image is slow, so it is tried after the last row.
                        is_last = row == suite.rows[-1] and number == self.count - 1
                        run = measure(contender, row, start_image=is_last)
                        say(f"Round {number + 1}: {run}")
                        yield from [run] if row in wanted else []

    def _contenders(self, suite: Suite) -> list[Contender]:
        makers: dict[str, Callable[..., Contender]] = {report.KILN: Kiln}
        if self.emptying:
            makers[report.CALL] = partial(DaggerCall, emptying=self.emptying)
        makers |= {report.MONOLITH: Monolith, report.TUNED: TunedBake}
        names = [name for name in makers if name in self.names]
        made = [makers[name](name, self.rig, suite.kind, suite.is_warm) for name in names]
        if suite.kind is Large and suite.is_warm and report.KILN in names:
            made.append(Kiln(report.TENTH, self.rig, partial(Large, share=0.1), is_warm=True))
        return made


def _is_due(suite: Suite, row: str, wanted: Collection[str], *, is_new: bool) -> bool:
    if row in ("hip-eight", "hip-ninth"):
        return True
    return is_new if row == suite.rows[0] else row in wanted

"""The rows, and the order in which the contenders build them.

Every result goes to a file at once, and a later call measures only what that file lacks. The
objects of each first build are saved too, so that no other row has to start with a cold build.
"""

import json
import shutil
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from benchmarks.contenders import Baseline, Contender, DaggerCall, Kiln, Monolith, TunedBake
from benchmarks.measure import Run, measure, timed
from benchmarks.rig import Rig, say
from benchmarks.workloads import Hip, Large, Llama, Many, Small, Workload
from kiln.errors import KilnError

KILN, TENTH, CALL = "kiln", "kiln, a tenth of the files", "dagger call"
MONOLITH, TUNED = "monolith", "tuned Bake"
SHARDS = 8


@dataclass(frozen=True)
class Row:
    name: str
    change: str
    title: str
    # The most that kiln should take, as a share of the faster baseline's time.
    aim: float | None = None
    # Whether it is measured only if it is named.
    is_extra: bool = False
    # The row that has its baselines' figures, if not this one.
    against: str = ""

    @property
    def is_cold(self) -> bool:
        return self.change in ("cold", "shards")


@dataclass(frozen=True)
class Suite:
    """The rows that share a workload and a machine."""

    kind: type[Workload]
    rows: Sequence[Row]
    is_warm: bool = False
    bits_a_second: float | None = None

    @property
    def contenders(self) -> list[str]:
        """Without an image, the monolith is tuned Bake less its registry cache."""
        baselines = [MONOLITH, TUNED] if self.kind.HAS_IMAGE else [TUNED]
        return [KILN, *([TENTH] if self.kind is Many else []), CALL, *baselines]


_COLD, _KERNEL, _PYTHON = "Empty caches", "One kernel file", "One Python file"
SUITES = (
    Suite(
        Llama,
        (
            Row("llama-shards", "shards", f"{_COLD}, {SHARDS} shards", 0.25, against="llama-cold"),
            Row("llama-cold", "cold", _COLD, 1.05, is_extra=True),
            Row("llama-kernel", "kernel", _KERNEL, 0.7),
        ),
    ),
    Suite(Llama, [Row("llama-warm-kernel", "kernel", _KERNEL, 0.5)], is_warm=True),
    Suite(Many, [Row("many-warm-kernel", "kernel", _KERNEL, 0.5)], is_warm=True),
    Suite(
        Small,
        (
            Row("cold", "cold", _COLD, 1.05),
            Row("kernel", "kernel", _KERNEL, 0.7),
            Row("pin", "pin", "One component's version", 0.7),
            Row("nothing", "nothing", "None", is_extra=True),
            Row("python", "python", _PYTHON, is_extra=True),
        ),
    ),
    Suite(
        Small,
        (
            Row("warm-nothing", "nothing", "None", 0.5),
            Row("warm-python", "python", _PYTHON, 0.8),
            Row("warm-kernel", "kernel", _KERNEL, 0.5, is_extra=True),
        ),
        is_warm=True,
    ),
    Suite(
        Hip,
        (
            Row("hip-one", "one", "One AMD target of a cached nine", 0.5),
            Row("hip-ninth", "ninth", "A ninth AMD target", is_extra=True),
            Row("hip-cold", "nine", "Nine AMD targets, none cached", 1.05, is_extra=True),
        ),
        is_warm=True,
    ),
    Suite(
        Large,
        (
            Row("large-cold", "cold", _COLD, 1.05, is_extra=True),
            Row("large-python", "python", _PYTHON, is_extra=True),
        ),
        bits_a_second=1e9,
    ),
    Suite(
        Large,
        (
            Row("large-warm-nothing", "nothing", "None", 0.5, is_extra=True),
            Row("large-warm-python", "python", _PYTHON, 0.8, is_extra=True),
        ),
        is_warm=True,
    ),
)
ROWS = {row.name: row for suite in SUITES for row in suite.rows}


class Results:
    """A file with one run on each line."""

    def __init__(self, file: Path) -> None:
        self.file, self._runs = file, dict[tuple[str, str, int, int], Run]()
        for line in file.read_text().splitlines() if file.exists() else ():
            self._keep(Run(**json.loads(line)))

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs.values())

    def get(self, run: Run) -> Run | None:
        """The measured run with the same names."""
        found = self._runs.get((run.row, run.contender, run.round, run.shard))
        return found if found and not found.error else None

    def add(self, run: Run) -> None:
        self._keep(run)
        self._append(self.file, [run])
        say(" ".join(f"{name}={value}" for name, value in asdict(run).items() if value))

    def set_aside(self, rows: Collection[str], contenders: Collection[str]) -> None:
        """Move these runs to another file, so that they are measured again."""
        old = [run for run in self if run.row in rows and run.contender in contenders]
        self._append(self.file.with_suffix(".old"), old)
        self._runs = {key: run for key, run in self._runs.items() if run not in old}
        self._append(rest := self.file.with_suffix(".new"), list(self), "w")
        rest.replace(self.file)

    def _keep(self, run: Run) -> None:
        self._runs[run.row, run.contender, run.round, run.shard] = run

    @staticmethod
    def _append(file: Path, runs: Sequence[Run], mode: str = "a") -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open(mode) as stream:
            stream.writelines(json.dumps(asdict(run)) + "\n" for run in runs)


@dataclass
class Rounds:
    rig: Rig
    results: Results
    count: int
    # The count for the rows that start with empty caches.
    cold: int
    names: Collection[str]
    # The command that empties the Dagger engine.
    emptying: str | None
    # The contenders of the running suite that have built its workload.
    _ready: dict[str, Contender] = field(default_factory=dict)

    def run(self, suite: Suite, wanted: Collection[str]) -> None:
        self.rig.limit_link(suite.bits_a_second)
        self._ready.clear()
        names = [n for n in suite.contenders if n in self.names and (n != CALL or self.emptying)]
        failed = set[tuple[str, str]]()
        for number in range(max(self.count, self.cold)):
            # Each round starts with another contender, so that none always follows the same one.
            first = number % max(1, len(names))
            for row in (row for row in suite.rows if row.name in wanted):
                for name in (*names[first:], *names[:first]):
                    own = ROWS[row.against] if row.against and name in (MONOLITH, TUNED) else row
                    run = Run(own.name, name, number)
                    is_due = number < (self.cold if row.is_cold else self.count)
                    is_due = is_due and not (name == CALL and row.change == "shards")
                    if is_due and not (self.results.get(run) or (own.name, name) in failed):
                        self.results.add(run := self._tried(suite, own, run))
                        failed |= {(own.name, name)} if run.error else set()
        shutil.rmtree(self.rig.work / "projects", ignore_errors=True)

    def _tried(self, suite: Suite, row: Row, run: Run) -> Run:
        """Whatever goes wrong with one run, the others are still measured."""
        try:
            return self._measured(suite, row, run)
        except Exception as error:
            self._ready.pop(run.contender, None)
            cause = error.cause if isinstance(error, KilnError) else traceback.format_exc()
            return replace(run, error=cause)

    def _measured(self, suite: Suite, row: Row, run: Run) -> Run:
        name = run.contender
        # Pulling and starting an image is slow, so only the last round does it.
        start = run.round + 1 == (self.cold if row.is_cold else self.count)
        if row.is_cold:
            contender = self._ready[name] = self._new(suite, name)
            shards = self._shards(contender, run) if row.change == "shards" else []
            run = measure(contender, run, row.change, start_image=start)
            contender.save_sccache(self._saved(contender))
            return _with_shards(run, shards) if shards else run
        if name not in self._ready:
            self._ready[name] = self._warmed(self._new(suite, name))
        contender = self._ready[name]
        if row.change == "ninth":
            contender.prepare("eight")
            # No other list of targets can use a baseline's objects.
            if not isinstance(contender, Baseline):
                contender.build()
        return measure(contender, run, row.change, start_image=start)

    def _new(self, suite: Suite, name: str) -> Contender:
        makers: dict[str, Callable[..., Contender]] = {MONOLITH: Monolith, TUNED: TunedBake}
        makers[CALL] = partial(DaggerCall, emptying=self.emptying or "")
        kind = partial(Many, files=Many.files // 10) if name == TENTH else suite.kind
        return makers.get(name, Kiln)(name, self.rig, kind, suite.is_warm)

    def _warmed(self, contender: Contender) -> Contender:
        """Build the workload once, off the clock, and with the saved objects if there are any."""
        is_alone = isinstance(contender, Baseline) and isinstance(contender.workload, Hip)
        contender.prepare("ready" if is_alone else "cold")
        if (saved := self._saved(contender)).exists():
            contender.fill_sccache(saved)
        run = timed(contender, Run("", "", 0), contender.build)
        say(f"{contender.name} is warm after {run.seconds} s and {run.compiled} compiles")
        contender.save_sccache(saved)
        return contender

    def _shards(self, kiln: Contender, whole: Run) -> list[Run]:
        """Each shard runs on an emptied runner. Those that an earlier call measured are kept."""
        assert isinstance(kiln, Kiln)
        saved, runs = self.rig.work / "saved" / f"{whole.row}-{whole.round}", []
        shards = [replace(whole, shard=index) for index in range(1, SHARDS + 1)]
        if self.results.get(shards[0]):
            kiln.fill_sccache(saved)
        else:
            shutil.rmtree(saved, ignore_errors=True)
        for shard in shards:
            if (run := self.results.get(shard)) is None:
                kiln.prepare("cold")
                run = timed(kiln, shard, partial(kiln.build_shard, shard.shard, SHARDS))
                kiln.save_sccache(saved)
                self.results.add(run)
            runs.append(run)
        return runs

    def _saved(self, contender: Contender) -> Path:
        return self.rig.work / "saved" / f"{contender.workload.PROJECT}-{contender.FAMILY}"


def _with_shards(last: Run, shards: Sequence[Run]) -> Run:
    """The time on as many machines as there are shards."""
    return replace(
        last,
        seconds=round(max(shard.seconds for shard in shards) + last.seconds, 2),
        peak=max(run.peak or 0 for run in (last, *shards)),
    )

"""make benchmark"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report, scale
from benchmarks.promotion import promotion
from benchmarks.rig import rig_in, say
from benchmarks.suites import ROWS, SUITES, Rounds
from kiln.errors import KilnError

_ALL = (*ROWS, "scale", "promote")
_CONTENDERS = (report.KILN, report.CALL, report.MONOLITH, report.TUNED)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make benchmark", description="See docs/benchmark.md.")
    parser.add_argument("--row", action="append", choices=_ALL, help="[default: all]")
    parser.add_argument("--rounds", type=int, default=3, choices=(1, 2, 3))
    parser.add_argument(
        "--cold-rounds",
        type=int,
        default=3,
        choices=(1, 2, 3),
        help="How many rounds start with a cold build. The others go on from the round before.",
    )
    parser.add_argument("--contender", action="append", choices=_CONTENDERS, help="[default: all]")
    parser.add_argument(
        "--empty-dagger",
        metavar="COMMAND",
        help="Measure dagger call too. This command must discard all that its engine has cached.",
    )
    parser.add_argument(
        "--work", type=Path, metavar="DIR", help="Keep the engine and the base image there."
    )
    return parser.parse_args()


def benchmark(rounds: Rounds, wanted: Sequence[str]) -> list[str]:
    """Print the tables, and return what did not hold."""
    rig, empty, faults = rounds.rig, rounds.emptying, list[str]()
    for suite in (each for each in SUITES if {*each.rows} & {*wanted}):
        runs = list(rounds.run(suite, wanted))
        print(report.comparison(runs), flush=True)
        faults += [f"{run.row}, {run.contender}: {fault}" for run in runs for fault in run.faults]
        faults += [
            f"{row}: the cost does not follow the base" for row in report.in_proportion(runs)
        ]
    rig.limit_link(None)
    if "scale" in wanted:
        figures = [*scale.scale(rig), *(scale.module_loading(empty) if empty else ())]
        print(report.table(["Figure", "Measured"], figures))
    if "promote" in wanted:
        print(report.table(["To", "By", "Time, s", "Moved, MB"], promotion(rig, rounds.count)))
    if not empty:
        print("Dagger was NOT measured: pass --empty-dagger.")
    return faults


def main() -> int:
    options = parse()
    try:
        with ExitStack() as stack:
            work = options.work or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            work = work.resolve() / "kiln-benchmark"
            stack.callback(shutil.rmtree, work / "projects", ignore_errors=True)
            rig = stack.enter_context(rig_in(work))
            counts, names = (options.rounds, options.cold_rounds), options.contender or _CONTENDERS
            faults = benchmark(
                Rounds(rig, *counts, names, options.empty_dagger), options.row or _ALL
            )
    except KilnError as error:
        say(f"error: {error.cause}\n  {error.next_step}")
        return error.exit_code
    for fault in faults:
        say(f"error: this did not hold for {fault}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

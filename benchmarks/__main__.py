"""make benchmark"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report, scale
from benchmarks.contenders import Contender, Kiln, Monolith, TunedBake
from benchmarks.measure import Run, measure
from benchmarks.promotion import promotion
from benchmarks.rig import Rig, rig_in, say
from benchmarks.workload import ROWS
from kiln.errors import KilnError

_ALL = (*ROWS, "scale", "promote")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make benchmark", description="See docs/benchmark.md.")
    parser.add_argument("--row", action="append", choices=_ALL, help="[default: all]")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="N")
    parser.add_argument(
        "--empty-dagger",
        metavar="COMMAND",
        help="Measure Dagger too. This command must discard all that its engine has cached.",
    )
    parser.add_argument(
        "--work", type=Path, metavar="DIR", help="Keep the engine and the base image there."
    )
    return parser.parse_args()


def one_round(rig: Rig, number: int, rows: Sequence[str], empty: str | None) -> Iterator[Run]:
    contenders: list[Contender] = [Kiln("kiln on Bake", rig)]
    if empty:
        contenders.append(Kiln("kiln on Dagger", rig, builder="dagger", empty=empty))
    contenders += [Monolith(report.MONOLITH, rig), TunedBake(report.TUNED, rig)]
    # Each round starts with another contender, so that none always follows the same one.
    first = number % len(contenders)
    for row in dict.fromkeys(("cold", *rows)):
        for contender in (*contenders[first:], *contenders[:first]):
            run = measure(contender, row)
            say(f"Round {number + 1}: {run}")
            if row in rows:
                yield run


def benchmark(rig: Rig, wanted: Sequence[str], rounds: int, empty: str | None) -> list[str]:
    """Print the tables, and return what did not hold."""
    runs: list[Run] = []
    if rows := [row for row in ROWS if row in wanted]:
        runs = [run for number in range(rounds) for run in one_round(rig, number, rows, empty)]
        print(report.comparison(runs), flush=True)
    if "scale" in wanted:
        figures = [*scale.scale(rig), *(scale.module_loading(empty) if empty else ())]
        print(report.table(["Figure", "Measured"], figures))
    if "promote" in wanted:
        print(report.table(["To", "By", "Time, s", "Moved, MB"], promotion(rig, rounds)))
    if not empty:
        print("Dagger was NOT measured: pass --empty-dagger.")
    return [f"{run.row}, {run.contender}: {fault}" for run in runs for fault in run.faults]


def main() -> int:
    options = parse()
    try:
        with ExitStack() as stack:
            work = options.work or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            work = work.resolve() / "kiln-benchmark"
            stack.callback(shutil.rmtree, work / "projects", ignore_errors=True)
            rig = stack.enter_context(rig_in(work))
            wanted = options.row or _ALL
            faults = benchmark(rig, wanted, options.rounds, options.empty_dagger)
    except KilnError as error:
        say(f"error: {error.cause}\n  {error.next_step}")
        return error.exit_code
    for fault in faults:
        say(f"error: this did not hold for {fault}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

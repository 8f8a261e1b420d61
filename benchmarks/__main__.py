"""make benchmark"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report, scale
from benchmarks.promotion import promotion
from benchmarks.rig import rig_in, say
from benchmarks.suites import CALL, KILN, MONOLITH, ROWS, SUITES, TENTH, TUNED, Results, Rounds
from kiln.errors import KilnError

_CONTENDERS = (KILN, CALL, MONOLITH, TUNED)
_USUAL = [name for name, row in ROWS.items() if not row.is_extra]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make benchmark", description="See docs/benchmark.md.")
    parser.add_argument(
        "--row",
        action="append",
        choices=(*ROWS, "scale", "promote"),
        metavar="ROW",
        help=f"One of %(choices)s. [default: {', '.join(_USUAL)}]",
    )
    parser.add_argument("--rounds", type=int, default=3, choices=(1, 2, 3))
    parser.add_argument(
        "--cold-rounds",
        type=int,
        choices=(1, 2, 3),
        help="The rounds of the rows that start with empty caches. [default: as --rounds]",
    )
    parser.add_argument("--contender", action="append", choices=_CONTENDERS, help="[default: all]")
    parser.add_argument(
        "--empty-dagger",
        metavar="COMMAND",
        help="Measure dagger call too. This command must discard all that its engine has cached.",
    )
    parser.add_argument(
        "--work",
        type=Path,
        metavar="DIR",
        help="Keep the engine, the base images and the results there. A later call goes on.",
    )
    parser.add_argument(
        "--again", action="store_true", help="Set aside these rows' and contenders' results first."
    )
    parser.add_argument("--table", action="store_true", help="Only print the results so far.")
    return parser.parse_args()


def benchmark(rounds: Rounds, wanted: Sequence[str]) -> None:
    for suite in SUITES:
        rounds.run(suite, wanted)
    rig, empty = rounds.rig, rounds.emptying
    rig.limit_link(None)
    if "scale" in wanted:
        figures = [*scale.scale(rig), *(scale.module_loading(empty) if empty else ())]
        print(report.table(["Figure", "Measured"], figures))
    if "promote" in wanted:
        print(report.table(["To", "By", "Time, s", "Moved, MB"], promotion(rig, rounds.count)))


def main() -> int:
    options, code = parse(), 0
    wanted, names = options.row or _USUAL, options.contender or _CONTENDERS
    names = [*names, TENTH] if KILN in names else names
    with ExitStack() as stack:
        work = options.work or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work = work.resolve() / "kiln-benchmark"
        results = Results(work / "results.jsonl")
        if options.again:
            results.set_aside(wanted, names)
        try:
            if not options.table:
                counts = options.rounds, options.cold_rounds or options.rounds
                with rig_in(work) as rig:
                    benchmark(Rounds(rig, results, *counts, names, options.empty_dagger), wanted)
        except KilnError as error:
            say(f"error: {error.cause}\n  {error.next_step}")
            code = error.exit_code
        except KeyboardInterrupt:
            say("Interrupted.")
            code = 130
    print(report.comparison(results), end="")
    for problem in report.problems(results):
        say(f"error: {problem}")
        code = code or 1
    return code


if __name__ == "__main__":
    sys.exit(main())

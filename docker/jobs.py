"""How many compilers run at once, and a retry with fewer when one is killed for memory."""

import os
from collections.abc import Callable

import capacity
from console import Console, StepError

# The same share as kiln's own budget leaves, for a step that plain Bake runs without one.
_RESERVE = 0.15
_VARIABLES = ("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL")


def first_count(granted: int | None, memory_per_job: int | None) -> int:
    if granted:
        return granted
    have = capacity.measure()
    jobs = int(os.environ.get("KILN_JOBS") or have["cpus"])
    if memory_per_job:
        jobs = min(jobs, int(have["memory"] * (1 - _RESERVE)) // memory_per_job)
    return max(1, jobs)


def announce(jobs: int) -> None:
    os.environ.update(dict.fromkeys(("KILN_JOBS", *_VARIABLES), str(jobs)))


def run_with_retries(console: Console, jobs: int, attempt: Callable[[], None]) -> int:
    """Halve the jobs after each kill, and return the count that worked. Objects are kept."""
    # A count that the stack sets is a ceiling.
    jobs = min(
        [jobs, *(int(v) for n in _VARIABLES if (v := os.environ.get(n, "")).isdigit() and int(v))]
    )
    while True:
        announce(jobs)
        console.saw_kill = False
        try:
            attempt()
        except StepError as error:
            if not console.saw_kill:
                raise
            if jobs == 1:
                raise StepError("a compiler was killed for memory, even with one job") from error
            console.warn(
                f"a compiler was killed for memory with {jobs} jobs; retried with {jobs // 2}"
            )
            jobs //= 2
        else:
            return jobs

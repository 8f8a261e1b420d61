"""How many compilers run at once, and a retry with fewer when one is killed for memory."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import capacity
from console import Console, StepError

# As in kiln's own budget, for a step that runs without one.
_RESERVE, _MEMORY_PER_JOB = 0.15, 512 << 20
_VARIABLES = ("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL", "CARGO_BUILD_JOBS")


def first_count(grant: Mapping[str, Any], memory_per_job: int | None) -> int:
    """A step that runs alone is granted no count, and measures the builder itself."""
    if grant.get("jobs"):
        return int(grant["jobs"])
    have = capacity.measure()
    jobs = int(os.environ.get("KILN_JOBS") or have["cpus"])
    # Plain Bake grants nothing, and there only a declared size lowers the count.
    if size := memory_per_job or (_MEMORY_PER_JOB if grant else 0):
        jobs = min(jobs, int(have["memory"] * (1 - _RESERVE)) // size)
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
                message = "a compiler was killed for memory, even with one job"
                raise StepError(message, "out_of_memory") from error
            console.warn(
                f"a compiler was killed for memory with {jobs} jobs; retried with {jobs // 2}"
            )
            jobs //= 2
        else:
            return jobs

"""The rows of each stage's matrix, which a GitHub workflow's first job hands to the others."""

import json
import math
from collections.abc import Sequence

from kiln.errors import InputError
from kiln.pipelines import runners
from kiln.pipelines.jobs import Job
from kiln.pipelines.stages import Batch, Stage, batches

MOST_ROWS = 256
# A job's outputs may take 1 MB as UTF-16. The rest is for the run's inputs.
_MOST_CHARACTERS = 490_000

Row = tuple[Sequence[str], Sequence[str], int]


def as_json(stages: Sequence[Stage], due: Sequence[Job]) -> str:
    """For each stage a list of rows. A row is the jobs' IDs, the runner's labels and its minutes.

    GitHub drops an output that holds a secret's value, or one line of it. A user name may be a word
    of an ID, and a key file has a line with only a brace. So there are no objects here, and every
    third character of a text is escaped.
    """
    text = _encoded([_rows(batches(stage, due)) for stage in stages])
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"the list of {len(due)} jobs is over the 1 MB that one GitHub job can hand to others",
            "Use fewer shards, or write several workflows, each for some of the ci.variants.",
        )
    return text


def _rows(due: Sequence[Batch]) -> list[Row]:
    """Where there are more batches than a matrix takes, several share a runner."""
    by_runner: dict[tuple[str, ...], list[Batch]] = {}
    for batch in due:
        by_runner.setdefault(runners.labels(batch[0]), []).append(batch)
    # Each kind of runner may round its share up by one.
    spare = MOST_ROWS - len(by_runner)
    rows: list[Row] = []
    for labels, own in by_runner.items():
        count = len(own) if len(due) <= MOST_ROWS else math.ceil(len(own) * spare / len(due))
        for first in range(count):
            jobs = [job for batch in own[first::count] for job in batch]
            rows.append(([job.id for job in jobs], labels, runners.minutes(jobs)))
    return rows


def _encoded(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_encoded, value))}]"
    if isinstance(value, str):
        parts = (
            f"\\u{ord(each):04x}" if index % 3 == 2 and each.isascii() else json.dumps(each)[1:-1]
            for index, each in enumerate(value)
        )
        return f'"{"".join(parts)}"'
    return json.dumps(value)

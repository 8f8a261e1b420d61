"""Sorts a pipeline's jobs into stages, each of which is one matrix job of a GitHub workflow.

GitHub fixes a workflow's jobs and their order before a run starts, and only the rows of a matrix
can come later. So the stages depend on the variants, and never on which steps or shards there are.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from kiln.files import sha256_json
from kiln.pipelines.jobs import Job, identifier
from kiln.release.channel import Channel

# Jobs that one runner does, in this order.
Batch = list[Job]


@dataclass
class Stage:
    id: str
    # All that it can have. They agree in their setup, secrets and environment.
    jobs: list[Job]
    # Every stage that it waits for, directly or not.
    needs: list[str] = field(default_factory=list)
    # Build steps are spread over several stages, called waves, which follow each other.
    wave: int = 0


def stages_of(jobs: Sequence[Job]) -> list[Stage]:
    """Each comes after those that it needs."""
    groups: dict[tuple[tuple[str, ...], str], list[Job]] = {}
    for job in jobs:
        groups.setdefault((_words(job), _context(job)), []).append(job)
    stages: dict[str, Stage] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    for (words, _), own in groups.items():
        seen[words] += 1
        rest = (*words[1:], *([str(seen[words])] if seen[words] > 1 else []))
        before: list[str] = []
        for wave in range(1, own[0].ci.waves + 1) if own[0].kind == "step" else [0]:
            name = identifier((f"{words[0]}{wave or ''}", *rest))
            stages[name], before = Stage(name, own, before, wave), [name]
    # For a build step, this is the last wave.
    stage_of = {job.id: stage.id for stage in stages.values() for job in stage.jobs}
    for stage in stages.values():
        if not stage.wave:
            stage.needs = list(dict.fromkeys(stage_of[n] for job in stage.jobs for n in job.needs))
    order = TopologicalSorter({stage.id: stage.needs for stage in stages.values()}).static_order()
    for stage in (stages[name] for name in order):
        every = (each for need in stage.needs for each in (*stages[need].needs, need))
        stage.needs = list(dict.fromkeys(every))
    variants = list(dict.fromkeys(job.loaded.variant for job in jobs))

    def place(stage: Stage) -> tuple[int, int]:
        used = (stages[name].jobs for name in (*stage.needs, stage.id))
        return max(variants.index(j.loaded.variant) for own in used for j in own), len(stage.needs)

    return sorted(stages.values(), key=place)


def fingerprint(stages: Sequence[Stage]) -> str:
    """Changes when a workflow that was written for other stages would do the wrong thing."""
    return sha256_json([[s.id, sorted(s.needs), _context(s.jobs[0])] for s in stages])[:16]


def batches(stage: Stage, due: Sequence[Job]) -> list[Batch]:
    """What this stage has to do in one run. No batch needs another."""
    if not stage.wave:
        own = {job.id for job in stage.jobs}
        return [[job] for job in due if job.id in own]
    # A release's GPU list can add steps.
    targets = {job.targets[0].words for job in stage.jobs}
    steps = [job for job in due if job.kind == "step" and job.targets[0].words in targets]
    found = waves(steps, stage.jobs[0].ci.waves)
    return found[stage.wave - 1] if stage.wave <= len(found) else []


def waves(steps: Sequence[Job], most: int) -> list[list[Batch]]:
    """Each step is in the first wave after those that it needs.

    Where that takes too many waves, neighbours are joined, and steps in them that depend on each
    other share a runner. The pair that makes the shortest batch goes first.
    """
    depth: dict[str, int] = {}
    levels: list[list[Job]] = []
    for job in steps:
        depth[job.id] = max((depth[need] + 1 for need in job.needs), default=0)
        levels += [[]] if depth[job.id] == len(levels) else []
        levels[depth[job.id]].append(job)

    def longest(index: int) -> int:
        return max(map(len, _connected(levels[index] + levels[index + 1])))

    while len(levels) > most:
        index = min(reversed(range(len(levels) - 1)), key=longest)
        levels[index : index + 2] = [levels[index] + levels[index + 1]]
    return [_connected(level) for level in levels]


def _connected(jobs: Iterable[Job]) -> list[Batch]:
    batch_of: dict[str, Batch] = {}
    for job in jobs:
        needed = {id(batch_of[need]): batch_of[need] for need in job.needs if need in batch_of}
        batch = [*(each for earlier in needed.values() for each in earlier), job]
        batch_of |= {each.id: batch for each in batch}
    return list({id(batch): batch for batch in batch_of.values()}.values())


def _words(job: Job) -> tuple[str, ...]:
    """A variant has stages of its own, so that its nightly waits for no other. A release does."""
    match job.kind:
        case "step":
            return ("wave", job.words[0])
        case "wheels" | "images" | "test-image":
            return ("package", job.words[0])
        case "index" | "promote" if Channel.nightly in job.channels:
            return (job.kind, *job.words[:2])
        case _:
            return (job.kind, *job.words[:1])


def _context(job: Job) -> str:
    """What the workflow itself must hold for a job. A job gets no secret that is another's."""
    ci = job.ci
    has_role = bool(ci.aws_role or ci.pull_requests.aws_role)
    return sha256_json([ci.setup, job.secrets, ci.environment, ci.main_branch, has_role])

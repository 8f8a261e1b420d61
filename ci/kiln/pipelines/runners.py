"""Which of GitHub's runners takes a job, and for how long."""

import math
import re
from collections.abc import Sequence

from kiln.pipelines.jobs import OVERHEAD_SECONDS, Job
from kiln.report.units import duration
from kiln.stack.document import Node

STANDARD = {"linux/amd64": "ubuntu-24.04", "linux/arm64": "ubuntu-24.04-arm"}
_SELF_HOSTED = {
    "linux/amd64": ("self-hosted", "linux", "x64"),
    "linux/arm64": ("self-hosted", "linux", "arm64"),
}
_STANDARD_LABEL = re.compile(r"ubuntu-(latest|slim|\d\d\.\d\d(-arm)?)", re.IGNORECASE)
_HOSTED_SECONDS, _SELF_HOSTED_SECONDS = 6 * 3600, 5 * 24 * 3600


def labels(job: Job) -> tuple[str, ...]:
    platform, is_large = job.loaded.platform, _is_large(job)
    if not job.runner:
        return _SELF_HOSTED[platform] if is_large else (STANDARD[platform],)
    node = job.loaded.root.find("ci", "gpu_runner" if job.on_gpu else "runner")
    if job.runner == ("ubuntu-slim",):
        raise node.error(
            "GitHub ends a job on ubuntu-slim after 15 minutes", f"Use {STANDARD[platform]}."
        )
    if is_large and _is_standard(job.runner):
        raise node.error(
            f"{job.targets[0].plan} needs more than 6 hours and 14 GB of disk on {job.runner[0]}",
            "Name a larger or a self-hosted runner. If it does fit, set ci.large to false.",
        )
    return job.runner


def minutes(batch: Sequence[Job]) -> int:
    """The limit for jobs that share a runner. Refuses a timeout that GitHub would cut short."""
    runner = labels(batch[0])
    most = _HOSTED_SECONDS if _is_standard(runner) else _SELF_HOSTED_SECONDS
    ended = f"GitHub ends a job on {' '.join(runner)} after {duration(most)}"
    other = ", or set ci.runner to a self-hosted runner" if _is_standard(runner) else ""
    for job in batch:
        if "timeout" in job.ci.model_fields_set and job.ci.timeout > most:
            raise job.loaded.root.find("ci", "timeout").error(
                f"ci.timeout is {duration(job.ci.timeout)}, but {ended}", f"Shorten it{other}."
            )
        if job.own_timeout and job.own_timeout + OVERHEAD_SECONDS > most:
            raise _node(job).error(
                f'the timeout of "{job.name}" is {duration(job.own_timeout)}, but {ended}',
                f"Make it at most {duration(most - OVERHEAD_SECONDS)}, which leaves time to "
                f"fetch and store{other}.",
            )
    spread = "raise ci.waves" if batch[0].kind == "step" else "use fewer shards"
    if sum(job.own_timeout or 0 for job in batch) + OVERHEAD_SECONDS > most:
        raise (
            batch[0]
            .loaded.root.find("ci")
            .error(
                f"{batch[0].id} and {len(batch) - 1} more share a runner, and their timeouts add "
                f"up to more than it allows: {ended}",
                f"Shorten them, or {spread}.",
            )
        )
    return math.ceil(min(sum(job.timeout for job in batch), most) / 60)


def warnings(jobs: Sequence[Job]) -> list[str]:
    large = dict.fromkeys(job.loaded.variant for job in jobs if not job.runner and _is_large(job))
    return [
        f"GitHub's standard runners are too small for {', '.join(large)}. Those jobs wait for "
        "self-hosted runners, unless ci.runner names others"
    ] * bool(large)


def _is_standard(runner: Sequence[str]) -> bool:
    """A larger runner of GitHub's has whatever name its owner gave it."""
    return len(runner) == 1 and bool(_STANDARD_LABEL.fullmatch(runner[0]))


def _is_large(job: Job) -> bool:
    if job.ci.large is not None:
        return job.ci.large
    return any(
        step.name == "torch" and not step.prebuilt for step in job.targets[0].plan.build_steps
    )


def _node(job: Job) -> Node:
    if job.kind == "test":
        return job.loaded.root.find("tests", "areas", job.name, "timeout")
    return next(part.node for part in job.loaded.parts() if part.name == job.name).find("timeout")

"""Writes a GitHub workflow. Its first job fills the matrices of the others with the due jobs.

GitHub fixes a workflow's jobs and their order before a run starts, and only the rows of a matrix
can come later. So kiln sorts its jobs into stages, each of which is one matrix job. The stages
depend on the variants, and never on which steps or shards there are.
"""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.pipelines.jobs import OVERHEAD_SECONDS, CiJob, CiRun, ci_secrets, identifier
from kiln.release.channel import Channel
from kiln.report.text import duration
from kiln.stack.document import Node

_STANDARD_RUNNERS = {"linux/amd64": "ubuntu-24.04", "linux/arm64": "ubuntu-24.04-arm"}
_SELF_HOSTED = {
    "linux/amd64": ("self-hosted", "linux", "x64"),
    "linux/arm64": ("self-hosted", "linux", "arm64"),
}
_STANDARD_LABEL = re.compile(r"ubuntu-(latest|slim|\d\d\.\d\d(-arm)?)", re.IGNORECASE)
_HOSTED_SECONDS, _SELF_HOSTED_SECONDS = 6 * 3600, 5 * 24 * 3600
_MOST_ROWS = 256
# A job's outputs may take 1 MB as UTF-16. The rest is for the run's inputs.
_MOST_CHARACTERS = 490_000
LEGEND = """\
# `plan` finds the jobs that this run needs, and fills the matrix of each stage with them. A row is
# [job IDs, runner labels, minutes]. A stage without rows is skipped, and starts no runner.
"""
_MOST_BYTES = 500_000
_VARIABLES = ("KILN_STORE", "KILN_IMAGE_STORE", "KILN_SCCACHE", "KILN_LAYER_CACHE")
_INPUTS = ("version", "release", "gpu_archs", "force")
_NOT_BROKEN = "!contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled')"
_CHECKOUT = {
    "uses": "actions/checkout@v6",
    "with": {"fetch-depth": 0, "submodules": "recursive", "persist-credentials": False},
}
_DUE = "needs.plan.outputs.due"
# The runner's SDKs take disk space that a GPU toolchain needs. Docker's classic image store cannot
# export a layer cache.
_PREPARE = {
    "name": "Free disk space, and give Docker the containerd image store",
    "if": "runner.environment == 'github-hosted'",
    "run": """\
sudo rm -rf /usr/local/{lib/android,.ghcup} /usr/share/{dotnet,swift} &>/dev/null &
settings=$(sudo cat /etc/docker/daemon.json || echo '{}')
jq '.features["containerd-snapshotter"] = true' <<<"$settings" | sudo tee /etc/docker/daemon.json
sudo systemctl restart docker""",
}
_UPLOAD = {
    "uses": "actions/upload-artifact@v6",
    "if": "always()",
    "with": {
        "name": "${{ matrix.row[0][0] }}",
        "path": ".kiln/jobs",
        "include-hidden-files": True,
        "if-no-files-found": "ignore",
        "overwrite": True,
    },
}
_RETRY = """\
lost='lost communication with the server|received a shutdown signal'
failed='.jobs[] | select(.conclusion == "failure") | .id'
for job in $(gh api --paginate "repos/$GH_REPO/actions/runs/$RUN/jobs" --jq "$failed"); do
  said=$(gh api "repos/$GH_REPO/check-runs/$job/annotations" --jq '.[].message')
  if grep -qE "$lost" <<<"$said"; then exec gh run rerun "$RUN" --failed; fi
done
"""

# Jobs that one runner does, in this order.
Batch = list[CiJob]
Row = tuple[Sequence[str], Sequence[str], int]


@dataclass
class Stage:
    """One matrix job of the workflow."""

    id: str
    # Every job that the stage can have. They share their setup, secrets and environment.
    jobs: list[CiJob]
    # Every stage that it waits for, directly or not.
    needs: list[str] = field(default_factory=list)
    # Build steps are spread over several stages, called waves, which follow each other.
    wave: int = 0


def workflow(run: CiRun, jobs: Sequence[CiJob]) -> dict[str, Any]:
    ci, stages = run.loaded.stack.ci, stages_of(jobs)
    # Raise now any error that a run of the workflow would raise.
    _matrices_json(stages, jobs)
    inputs = {
        "version": {"description": "To release: the version that this commit's tag names"},
        "gpu_archs": {
            "description": "For a release: GPUs instead of the stack's, as in gfx942 9.0a"
        },
        "force": {"description": "For a release: rebuild every wheel", "type": "boolean"},
        "nightly": {"description": "Publish a nightly", "type": "boolean"},
    }
    listed: dict[str, Any] = {"plan": _planning(run, jobs[0], fingerprint(stages))}
    listed |= {stage.id: _running(run, stage, index) for index, stage in enumerate(stages)}
    # Equal values become one object, which YAML writes once.
    first: dict[str, Any] = {}
    for job in listed.values():
        for key in job.keys() & {"steps", "environment"}:
            job[key] = first.setdefault(sha256_json(job[key]), job[key])
    has_role = any(job.ci.aws_role or job.ci.pull_requests.aws_role for job in jobs)
    identity = {"id-token": "write"} if has_role else {}
    permissions = {"contents": "read", **identity, **ci.permissions}
    if permissions.get("packages") == "write":
        # These jobs push no image.
        for name in ("plan", *(stage.id for stage in stages if stage.jobs[0].pulls_image)):
            listed[name]["permissions"] = permissions | {"packages": "read"}
    listed["passed"] = {
        "needs": list(listed),
        "if": _expression("always()"),
        "permissions": {},
        "runs-on": _runs_on(jobs[0]),
        "steps": [
            {
                "run": 'test "$PASSED" = true',
                "env": {"PASSED": _expression(f"{_NOT_BROKEN} && {_DUE} != ''")},
            }
        ],
    }
    return {
        "name": _name(run),
        "on": {
            "push": {"branches": [ci.main_branch], "tags": ["v*"]},
            "pull_request": {},
            "merge_group": {},
            "schedule": [{"cron": ci.schedule}],
            "workflow_dispatch": {"inputs": inputs},
        },
        "permissions": permissions,
        "concurrency": {
            "group": f"{_name(run)} " + _expression("github.event.number || github.run_id"),
            "cancel-in-progress": True,
        },
        "defaults": {"run": {"shell": "bash"}},
        "env": {
            **{name: _expression(f"vars.{name}") for name in _VARIABLES},
            "KILN_NIGHTLY": _expression("inputs.nightly"),
        },
        "jobs": listed,
    }


def retry_workflow(run: CiRun) -> dict[str, Any]:
    """A workflow that retries jobs whose runner was lost. GitHub has no retry of its own."""
    ended = "github.event.workflow_run"
    env = {"GH_TOKEN": "github.token", "GH_REPO": "github.repository", "RUN": f"{ended}.id"}
    return {
        "name": f"{_name(run)} retry",
        "on": {"workflow_run": {"workflows": [_name(run)], "types": ["completed"]}},
        "permissions": {"actions": "write", "checks": "read"},
        "jobs": {
            "retry": {
                "if": f"{ended}.conclusion == 'failure' && {ended}.run_attempt < 3",
                "runs-on": _STANDARD_RUNNERS["linux/amd64"],
                "steps": [{"run": _RETRY, "env": {k: _expression(v) for k, v in env.items()}}],
            }
        },
    }


def require_size(text: str) -> None:
    if len(text.encode()) > _MOST_BYTES:
        raise InputError(
            "the workflow is over 500 KB, and GitHub would never start it",
            "Write several workflows, each for some of the ci.variants.",
        )


def stage_outputs(run: CiRun, stages: Sequence[Stage], due: Sequence[CiJob]) -> str:
    """The outputs of the workflow's first job, as lines for $GITHUB_OUTPUT."""
    inputs = run.inputs
    values = {
        "due": _matrices_json(stages, due),
        "version": inputs.version or "",
        "release": json.dumps(inputs.release),
        "gpu_archs": ";".join(inputs.gpu_archs),
        "force": json.dumps(inputs.force),
    }
    return "".join(f"{name}={value}\n" for name, value in values.items())


def runner_warnings(jobs: Sequence[CiJob]) -> list[str]:
    large = dict.fromkeys(job.loaded.variant for job in jobs if not job.runner and _is_large(job))
    return [
        f"GitHub's standard runners are too small for {', '.join(large)}. Those jobs wait for "
        "self-hosted runners, unless ci.runner names others"
    ] * bool(large)


def stages_of(jobs: Sequence[CiJob]) -> list[Stage]:
    """Sorts jobs into stages, each after its dependencies."""
    groups: dict[tuple[tuple[str, ...], str], list[CiJob]] = {}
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
    """A hash of the stages, by which a run detects that its committed workflow is out of date."""
    return sha256_json([[s.id, sorted(s.needs), _context(s.jobs[0])] for s in stages])[:16]


def waves(steps: Sequence[CiJob], most: int) -> list[list[Batch]]:
    """Sorts steps into at most `most` waves, each step in the first wave after its dependencies.

    If that takes too many waves, neighbouring waves are joined, and steps in them that depend on
    each other share a runner. The pair that gives the shortest batch is joined first.
    """
    depth: dict[str, int] = {}
    levels: list[list[CiJob]] = []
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


def _planning(run: CiRun, job: CiJob, mark: str) -> dict[str, Any]:
    given = {name: f"inputs.{name}" for name in _INPUTS} | {"release": "inputs.version != ''"}
    command = shlex.join(["kiln", "pipeline", "github", *run.arguments, f"--matrices={mark}"])
    step = _step(job, f'{command} >>"$GITHUB_OUTPUT"', given, ci_secrets(job.ci, "plan"))
    return {
        **_environment(job),
        "runs-on": _runs_on(job),
        "timeout-minutes": _timeout_minutes([job]),
        "outputs": {name: _expression(f"steps.plan.outputs.{name}") for name in ("due", *_INPUTS)},
        "steps": [_CHECKOUT, {"id": "plan", **step}],
    }


def _running(run: CiRun, stage: Stage, index: int) -> dict[str, Any]:
    job, rows = stage.jobs[0], f"fromJSON({_DUE})[{index}]"
    given = {name: f"needs.plan.outputs.{name}" for name in _INPUTS}
    options = shlex.join([*run.arguments, "--retries=2"])
    script = "IFS=' ' read -ra ids <<<\"$KILN_JOB_IDS\"\n"
    script += f'for id in "${{ids[@]}}"; do kiln pipeline job "$id" {options} || exit; done'
    step = _step(job, script, given, job.secrets)
    step["env"]["KILN_JOB_IDS"] = _expression("join(matrix.row[0], ' ')")
    return {
        # A skipped job hides the failure of its dependencies, so the indirect ones are listed too.
        "needs": ["plan", *stage.needs],
        # An empty matrix would be an error.
        "if": _expression(f"!cancelled() && {_NOT_BROKEN} && {rows}[0]"),
        "strategy": {"fail-fast": False, "matrix": {"row": _expression(rows)}},
        **_environment(job),
        "runs-on": _expression("matrix.row[1]"),
        "timeout-minutes": _expression("matrix.row[2]"),
        "steps": [_PREPARE, _CHECKOUT, step, _UPLOAD],
    }


def _step(
    job: CiJob, command: str, inputs: Mapping[str, str], secrets: Sequence[str]
) -> dict[str, Any]:
    """A `run` step. Inputs and secrets arrive in variables, so that no shell parses them."""
    script = "\n".join([*job.ci.setup, command])
    if "${{" in script:
        raise InputError(
            "ci.setup or an option holds ${{, which GitHub would paste into the shell",
            "Read a variable instead. ci.secrets passes secrets as variables.",
        )
    env = {f"KILN_INPUT_{name.upper()}": value for name, value in inputs.items()}
    env |= {name: f"secrets.{name}" for name in secrets}
    return {"run": script, "env": {name: _expression(value) for name, value in env.items()}}


def _runs_on(job: CiJob) -> str | list[str]:
    labels = _runner_labels(job)
    return list(labels) if len(labels) > 1 else labels[0]


def _environment(job: CiJob) -> dict[str, str]:
    is_trusted = f"github.ref == 'refs/heads/{job.ci.main_branch}' || github.ref_type == 'tag'"
    name = _expression(f"({is_trusted}) && '{job.ci.environment}' || ''")
    return {"environment": name} if job.ci.environment else {}


def _name(run: CiRun) -> str:
    return f"kiln {run.loaded.stack.name}"


def _expression(text: str) -> str:
    return f"${{{{ {text} }}}}"


def _matrices_json(stages: Sequence[Stage], due: Sequence[CiJob]) -> str:
    """For each stage, a list of rows: the jobs' IDs, the runner's labels and its minutes.

    GitHub drops an output that holds a secret's value, or one line of it. A user name may be a word
    of an ID, and a key file has a line with only a brace. So this JSON has no objects, and every
    third character of a string is escaped.
    """
    text = _encoded([_rows(_batches(stage, due)) for stage in stages])
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"the list of {len(due)} jobs is over the 1 MB that one GitHub job can hand to others",
            "Use fewer shards, or write several workflows, each for some of the ci.variants.",
        )
    return text


def _rows(due: Sequence[Batch]) -> list[Row]:
    """One row for each batch. If a matrix cannot take that many, batches share rows."""
    by_runner: dict[tuple[str, ...], list[Batch]] = {}
    for batch in due:
        by_runner.setdefault(_runner_labels(batch[0]), []).append(batch)
    # Each kind of runner may round its share up by one.
    spare = _MOST_ROWS - len(by_runner)
    rows: list[Row] = []
    for labels, own in by_runner.items():
        count = len(own) if len(due) <= _MOST_ROWS else math.ceil(len(own) * spare / len(due))
        for first in range(count):
            jobs = [job for batch in own[first::count] for job in batch]
            rows.append(([job.id for job in jobs], labels, _timeout_minutes(jobs)))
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


def _batches(stage: Stage, due: Sequence[CiJob]) -> list[Batch]:
    """A stage's due jobs, in batches that do not depend on each other."""
    if not stage.wave:
        own = {job.id for job in stage.jobs}
        return [[job] for job in due if job.id in own]
    # A release's GPU list can add steps.
    targets = {job.targets[0].words for job in stage.jobs}
    steps = [job for job in due if job.kind == "step" and job.targets[0].words in targets]
    found = waves(steps, stage.jobs[0].ci.waves)
    return found[stage.wave - 1] if stage.wave <= len(found) else []


def _connected(jobs: Iterable[CiJob]) -> list[Batch]:
    batch_of: dict[str, Batch] = {}
    for job in jobs:
        needed = {id(batch_of[need]): batch_of[need] for need in job.needs if need in batch_of}
        batch = [*(each for earlier in needed.values() for each in earlier), job]
        batch_of |= {each.id: batch for each in batch}
    return list({id(batch): batch for batch in batch_of.values()}.values())


def _words(job: CiJob) -> tuple[str, ...]:
    """The name of a job's stage. Each variant has its own, so its nightly waits for no other."""
    match job.kind:
        case "step":
            return ("wave", job.words[0])
        case "wheels" | "images" | "test-image":
            return ("package", job.words[0])
        case "index" | "promote" if Channel.nightly in job.channels:
            return (job.kind, *job.words[:2])
        case _:
            return (job.kind, *job.words[:1])


def _context(job: CiJob) -> str:
    """A hash of what the workflow file holds for a job. Jobs in one stage share their secrets."""
    ci = job.ci
    has_role = bool(ci.aws_role or ci.pull_requests.aws_role)
    return sha256_json([ci.setup, job.secrets, ci.environment, ci.main_branch, has_role])


def _runner_labels(job: CiJob) -> tuple[str, ...]:
    platform, is_large = job.loaded.platform, _is_large(job)
    if not job.runner:
        return _SELF_HOSTED[platform] if is_large else (_STANDARD_RUNNERS[platform],)
    node = job.loaded.root.find("ci", "gpu_runner" if job.on_gpu else "runner")
    if job.runner == ("ubuntu-slim",):
        raise node.error(
            "GitHub ends a job on ubuntu-slim after 15 minutes",
            f"Use {_STANDARD_RUNNERS[platform]}.",
        )
    if is_large and _is_standard(job.runner):
        raise node.error(
            f"{job.targets[0].plan} needs more than 6 hours and 14 GB of disk on {job.runner[0]}",
            "Name a larger or a self-hosted runner. If it does fit, set ci.large to false.",
        )
    return job.runner


def _timeout_minutes(batch: Sequence[CiJob]) -> int:
    """The time limit of jobs that share a runner. Refuses a timeout that GitHub would cut short."""
    runner = _runner_labels(batch[0])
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


def _is_standard(runner: Sequence[str]) -> bool:
    """Whether this is a standard runner. GitHub's larger runners have names that owners choose."""
    return len(runner) == 1 and bool(_STANDARD_LABEL.fullmatch(runner[0]))


def _is_large(job: CiJob) -> bool:
    if job.ci.large is not None:
        return job.ci.large
    return any(
        step.name == "torch" and not step.prebuilt for step in job.targets[0].plan.build_steps
    )


def _node(job: CiJob) -> Node:
    if job.kind == "test":
        return job.loaded.root.find("tests", "areas", job.name, "timeout")
    return next(part.node for part in job.loaded.parts() if part.name == job.name).find("timeout")

"""Writes a GitHub workflow. Its first job fills the matrices of the others with the due jobs.

GitHub fixes a workflow's jobs and their order before a run starts, and only the rows of a matrix
can come later. So kiln sorts its jobs into stages, each of which is one matrix job. The stages
depend on the variants and on whether they have shards, and not on which steps or tests there are.
"""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.pipelines.commands import Places
from kiln.pipelines.jobs import (
    OVERHEAD_SECONDS,
    CiJob,
    CiRun,
    as_yaml,
    ci_secrets,
    identifier,
    only,
)
from kiln.release.channel import Channel
from kiln.report.text import duration
from kiln.stack.document import Node

_STANDARD_RUNNERS = {"linux/amd64": "ubuntu-24.04", "linux/arm64": "ubuntu-24.04-arm"}
_SELF_HOSTED = {
    "linux/amd64": ("self-hosted", "linux", "x64"),
    "linux/arm64": ("self-hosted", "linux", "arm64"),
}
_STANDARD_LABEL = re.compile(r"ubuntu-(latest|slim|\d\d\.\d\d(-arm)?)", re.IGNORECASE)
HOSTED_SECONDS, _SELF_HOSTED_SECONDS = 6 * 3600, 5 * 24 * 3600
_MOST_ROWS = 256
# The version of what `plan` hands to the other jobs.
_FORMAT = 2
# A job's outputs may take 1 MB as UTF-16. The rest is for the run's inputs.
_MOST_CHARACTERS = 490_000
_LEGEND = """\
# `plan` finds the jobs that this run needs, and gives each stage its matrix, as the output of the
# stage's name. A row is [job IDs, runner labels, minutes]. A stage without rows is skipped.
"""
_MOST_BYTES = 500_000
_VARIABLES = ("KILN_STORE", "KILN_IMAGE_STORE", "KILN_SCCACHE", "KILN_LAYER_CACHE")
_INPUTS = ("version", "release", "gpu_archs", "force")
_IDENTITY = {"id-token": "write"}
_NOT_BROKEN = "!contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled')"
# Each action's commit, and the release that it is.
_CHECKOUT_PIN = "actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd"
_UPLOAD_PIN = "actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f"
_RELEASES = {_CHECKOUT_PIN: "v6.0.2", _UPLOAD_PIN: "v6.0.0"}
_CHECKOUT = {
    "uses": _CHECKOUT_PIN,
    "with": {"fetch-depth": 0, "submodules": "recursive", "persist-credentials": False},
}
# The kinds of job that change what users get by a public name. Their titles start with these words.
_PUBLIC = ("index", "promote", "pypi", "prune")
_PUBLIC_TITLES = ("Publish", "Delete")
# Each stage's title, by the first of its words. `of` is the rest of them.
_TITLES = {
    "shards": "Compile shards of {of}",
    "wave": "Build {of}",
    "package": "Package and stage {of}",
    "test": "Test {of}",
    "manifest": "Join the staged images of {of}",
    "pypi-check": "Check the files for PyPI",
    "index": "Publish the {of} wheels to the index",
    "promote": "Publish the {of} images",
    "pypi": "Publish to PyPI",
    "prune": "Delete old nightlies",
}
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
    "uses": _UPLOAD_PIN,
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
    title: str
    # Every job that the stage can have. They share their setup, secrets and environment.
    jobs: list[CiJob]
    # Every stage that must pass before it, directly or not.
    needs: list[str] = field(default_factory=list)
    # Build steps are spread over several stages, called waves, which follow each other.
    wave: int = 0
    last_wave: int = 0
    # The stage that runs this wave's shards. The wave waits for it, and ignores its result.
    shards: str | None = None
    # Whether this is such a stage. Its `jobs` are then the wave's.
    is_shards: bool = False

    @property
    def is_public(self) -> bool:
        return self.jobs[0].kind in _PUBLIC


def workflow(run: CiRun, jobs: Sequence[CiJob]) -> dict[str, Any]:
    ci, stages = run.loaded.stack.ci, stages_of(jobs)
    # Raise now any error that a run of the workflow would raise.
    _matrices(stages, jobs)
    inputs = {
        "version": {"description": "To release: the version that this commit's tag names"},
        "gpu_archs": {
            "description": "For a release: GPUs instead of the stack's, as in gfx942 9.0a"
        },
        "force": {"description": "For a release: rebuild every wheel", "type": "boolean"},
        "nightly": {"description": "Publish a nightly", "type": "boolean"},
    }
    listed: dict[str, Any] = {"plan": _planning(run, jobs[0], stages)}
    has_role = any(job.ci.aws_role or job.ci.pull_requests.aws_role for job in jobs)
    permissions = {"contents": "read", **(_IDENTITY if has_role else {}), **ci.permissions}
    # Equal steps become one object, which YAML writes once.
    first: dict[str, Any] = {}
    for stage in stages:
        job = listed[stage.id] = _running(run, stage, permissions)
        # A job that publishes shows its own secrets.
        if not stage.is_public:
            job["steps"] = first.setdefault(sha256_json(job["steps"]), job["steps"])
    if permissions.get("packages") == "write":
        # These jobs push no image.
        for name in ("plan", *(stage.id for stage in stages if stage.jobs[0].pulls_image)):
            listed[name]["permissions"] = permissions | {"packages": "read"}
    required = [stage.id for stage in stages if not stage.is_shards]
    # GitHub drops an output that holds a secret's value.
    planned = " && ".join(f"{_output(name)} != ''" for name in required)
    listed["passed"] = {
        "needs": ["plan", *required],
        "if": _expression("always()"),
        "permissions": {},
        "runs-on": _runs_on(jobs[0]),
        "steps": [
            {
                "run": 'test "$PASSED" = true',
                "env": {"PASSED": _expression(f"{_NOT_BROKEN} && {planned}")},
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


def commented(document: dict[str, Any]) -> str:
    """A workflow's text. Comments name the jobs that publish, and what each job is trusted with."""
    jobs, text = document["jobs"], as_yaml(document, compact=True)

    def access(name: str) -> str:
        values = (value for step in jobs[name]["steps"] for value in step.get("env", {}).values())
        secrets = [found[1] for value in values if (found := re.search(r" secrets\.(\w+)", value))]
        allowed = jobs[name].get("permissions", document["permissions"]).items()
        writes = [scope for scope, level in allowed if level == "write"]
        return f"Secrets: {', '.join(secrets) or 'none'}. May write: {', '.join(writes) or 'none'}."

    head, mark, body = text.partition("\njobs:\n")
    body = re.sub(r"(?m)^  ([\w-]+):$", lambda job: f"{job[0]} # {access(job[1])}", body)
    for pin, release in _RELEASES.items():
        body = body.replace(f"uses: {pin}\n", f"uses: {pin} # {release}\n")
    public = [name for name in jobs if jobs[name].get("name", "").startswith(_PUBLIC_TITLES)]
    lines = ["Beside each job are its secrets, and the permissions that its token has to write."]
    lines += [
        "Only these jobs change a public name:" if public else "No job changes a public name."
    ]
    lines += [f"  {name}: {jobs[name]['name']}. {access(name)}" for name in public]
    return _LEGEND + "".join(f"# {line}\n" for line in lines) + head + mark + body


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
        **_matrices(stages, due),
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


def setting_warnings(run: CiRun, jobs: Sequence[CiJob]) -> list[str]:
    """What a run of the workflow will need, and the stack does not give."""
    found = []
    if any(job.kind == "shard" and not Places.of(run, job.loaded).sccache for job in jobs):
        found.append(
            "shards need a shared sccache. Set ci.sccache, or the repository variable "
            "KILN_SCCACHE, to an S3 address that jobs can write"
        )
    if any(_is_trusted_publisher(job) and not _environment(job) for job in jobs):
        found.append(
            "with ci.aws_role, every job can ask for the identity token that PyPI accepts. Set "
            "ci.environment, and name that in the project's trusted publisher on PyPI"
        )
    return found


def stages_of(jobs: Sequence[CiJob]) -> list[Stage]:
    """Sorts jobs into stages, each after its dependencies."""
    jobs, sharded = _without_shards(jobs)
    groups: dict[tuple[tuple[str, ...], str], list[CiJob]] = {}
    for job in jobs:
        groups.setdefault((_words(job), _context(job)), []).append(job)
    stages: dict[str, Stage] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    for (words, _), own in groups.items():
        seen[words] += 1
        kind, *rest = (*words, *([str(seen[words])] if seen[words] > 1 else []))
        if kind == "wave":
            stages |= {stage.id: stage for stage in _wave_stages(own, rest, sharded)}
        else:
            name = identifier((kind, *rest))
            stages[name] = Stage(name, _TITLES[kind].format(of=" ".join(rest)), own)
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
    listed = [[stage.id, sorted(stage.needs), _context(stage.jobs[0])] for stage in stages]
    return sha256_json([_FORMAT, listed])[:16]


def waves(steps: Sequence[CiJob], most: int, sharded: Collection[str] = ()) -> list[list[Batch]]:
    """Sorts steps into at most `most` waves, each step in the first wave after its dependencies.

    If that takes too many waves, neighbouring waves are joined, and steps in them that depend on
    each other share a runner. The pair that gives the shortest batch is joined first.

    Shards run before their step's wave. So a `sharded` step is kept out of the wave of its
    dependencies, wherever `most` allows that.
    """

    def joined(levels: list[list[CiJob]]) -> list[list[CiJob]]:
        def cost(index: int) -> tuple[int, int]:
            both = levels[index] + levels[index + 1]
            return len(_behind(both, sharded)), max(map(len, _connected(both)))

        while len(levels) > most:
            index = min(reversed(range(len(levels) - 1)), key=cost)
            levels[index : index + 2] = [levels[index] + levels[index + 1]]
        return levels

    found = joined(_levels(steps, {job.id for job in steps}))
    if any(_behind(level, sharded) for level in found):
        found = joined(_levels(steps, sharded))
    return [_connected(level) for level in found]


def _levels(steps: Sequence[CiJob], apart: Collection[str]) -> list[list[CiJob]]:
    """The fewest levels in which each step in `apart` comes a level after its dependencies."""
    depth: dict[str, int] = {}
    levels: list[list[CiJob]] = []
    for job in steps:
        depth[job.id] = max((depth[need] + (job.id in apart) for need in job.needs), default=0)
        levels += [[]] if depth[job.id] == len(levels) else []
        levels[depth[job.id]].append(job)
    return levels


def _behind(wave: Sequence[CiJob], sharded: Collection[str]) -> set[str]:
    """The sharded steps that have a dependency in their own wave."""
    names = {job.id for job in wave}
    return {job.id for job in wave if job.id in sharded and names.intersection(job.needs)}


def _without_shards(jobs: Sequence[CiJob]) -> tuple[list[CiJob], dict[str, list[CiJob]]]:
    """The jobs that are no shards, and the shards of each of those that has any."""
    shards = {job.id: job for job in jobs if job.kind == "shard"}
    own = {job.id: [shards[need] for need in job.needs if need in shards] for job in jobs}
    rest = only(jobs, own.keys() - shards.keys())
    return rest, {name: listed for name, listed in own.items() if listed}


def _wave_stages(
    steps: list[CiJob], words: Sequence[str], sharded: Collection[str]
) -> Iterator[Stage]:
    """A variant's waves. If it has shards, each wave has a stage for those before it."""
    last = max(steps[0].ci.waves, len(_levels(steps, sharded)))
    has_shards = any(job.targets[0].shards for job in steps)
    before: list[str] = []
    for wave in range(1, last + 1):
        of, shards = f"{' '.join(words)}, wave {wave}", None
        if has_shards:
            shards, title = identifier((f"shards{wave}", *words)), _TITLES["shards"].format(of=of)
            yield Stage(shards, title, steps, before, wave, last, is_shards=True)
        name = identifier((f"wave{wave}", *words))
        yield Stage(name, _TITLES["wave"].format(of=of), steps, before, wave, last, shards)
        before = [name]


def _planning(run: CiRun, job: CiJob, stages: Sequence[Stage]) -> dict[str, Any]:
    given = {name: f"inputs.{name}" for name in _INPUTS} | {"release": "inputs.version != ''"}
    words = ["kiln", "pipeline", "github", *run.arguments, f"--matrices={fingerprint(stages)}"]
    command = f'{shlex.join(words)} >>"$GITHUB_OUTPUT"'
    step = _step(job, command, given, ci_secrets(job.ci, "plan"))
    outputs = (*_INPUTS, *(stage.id for stage in stages))
    return {
        **_environment(job),
        "runs-on": _runs_on(job),
        "timeout-minutes": _timeout_minutes([job]),
        "outputs": {name: _expression(f"steps.plan.outputs.{name}") for name in outputs},
        "steps": [_CHECKOUT, {"id": "plan", **step}],
    }


def _running(run: CiRun, stage: Stage, permissions: Mapping[str, str]) -> dict[str, Any]:
    job, rows = stage.jobs[0], _output(stage.id)
    given = {name: _output(name) for name in _INPUTS}
    options = shlex.join([*run.arguments, "--retries=2"])
    if job.words:
        script = "IFS=' ' read -ra ids <<<\"$KILN_JOB_IDS\"\n"
        script += f'for id in "${{ids[@]}}"; do kiln pipeline job "$id" {options} || exit; done'
        step = _step(job, script, given, job.secrets)
        step["env"]["KILN_JOB_IDS"] = _expression("join(matrix.row[0], ' ')")
    else:
        step = _step(job, f"kiln pipeline job {job.id} {options}", given, job.secrets)
    # A skipped job hides the failure of its dependencies, so the indirect ones are listed too.
    needs = ["plan", *stage.needs]
    conditions = ["!cancelled()", _NOT_BROKEN]
    if stage.shards:
        conditions[1:] = [f"!contains('failure cancelled', needs.{n}.result)" for n in needs]
    # An empty matrix would be an error.
    conditions.append(f"{rows} != '[]'")
    own = {}
    if stage.is_public:
        releases = ["inputs.version != ''"] if Channel.nightly not in job.channels else []
        conditions = [f"({_is_trusted(job)})", *releases, *conditions]
        own["permissions"] = {**permissions, **(_IDENTITY if _is_trusted_publisher(job) else {})}
    return {
        "name": stage.title,
        "needs": [*needs, stage.shards] if stage.shards else needs,
        "if": _expression(" && ".join(conditions)),
        **({"continue-on-error": True} if stage.is_shards else {}),
        "strategy": {"fail-fast": False, "matrix": {"row": _expression(f"fromJSON({rows})")}},
        **_environment(job),
        **own,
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


def _is_trusted(job: CiJob) -> str:
    return f"github.ref == 'refs/heads/{job.ci.main_branch}' || github.ref_type == 'tag'"


def _is_trusted_publisher(job: CiJob) -> bool:
    """Whether this is the upload to PyPI, and the stack gives it no password."""
    given = "\n".join([*job.ci.secrets, *job.ci.setup])
    return job.kind == "pypi" and "TWINE_PASSWORD" not in given


def _environment(job: CiJob) -> dict[str, str]:
    if name := job.ci.environment:
        return {"environment": _expression(f"({_is_trusted(job)}) && '{name}' || ''")}
    # An environment changes the subject of the identity token, which an AWS role would refuse.
    return {"environment": "pypi"} if _is_trusted_publisher(job) and not job.ci.aws_role else {}


def _output(name: str) -> str:
    return f"needs.plan.outputs.{name}"


def _name(run: CiRun) -> str:
    return f"kiln {run.loaded.stack.name}"


def _expression(text: str) -> str:
    return f"${{{{ {text} }}}}"


def _matrices(stages: Sequence[Stage], due: Sequence[CiJob]) -> dict[str, str]:
    """For each stage, a list of rows: the jobs' IDs, the runner's labels and its minutes.

    GitHub drops an output that holds a secret's value, or one line of it. A user name may be a word
    of an ID, and a key file has a line with only a brace. So this JSON has no objects, and every
    third character of a string is escaped.
    """
    jobs, shards = _without_shards(due)
    found = {stage.id: _encoded(_rows(_batches(stage, jobs, shards))) for stage in stages}
    if sum(len(name + rows) for name, rows in found.items()) > _MOST_CHARACTERS:
        raise InputError(
            f"the list of {len(due)} jobs is over the 1 MB that one GitHub job can hand to others",
            "Use fewer shards, or write several workflows, each for some of the ci.variants.",
        )
    return found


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


def _batches(stage: Stage, due: Sequence[CiJob], shards: Mapping[str, list[CiJob]]) -> list[Batch]:
    """A stage's due jobs, in batches that do not depend on each other."""
    if not stage.wave:
        own = {job.id for job in stage.jobs}
        return [[job] for job in due if job.id in own]
    # A release's GPU list can add steps.
    targets = {job.targets[0].words for job in stage.jobs}
    steps = [job for job in due if job.kind == "step" and job.targets[0].words in targets]
    found = waves(steps, stage.last_wave, shards)
    batches = found[stage.wave - 1] if stage.wave <= len(found) else []
    if not stage.is_shards:
        return batches
    wave = [job for batch in batches for job in batch]
    ready = shards.keys() - _behind(wave, shards)
    return [[shard] for job in wave if job.id in ready for shard in shards[job.id]]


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
    most = HOSTED_SECONDS if _is_standard(runner) else _SELF_HOSTED_SECONDS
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
    # A shard that is cut short costs only time.
    if sum(job.own_timeout or 0 for job in batch if job.kind != "shard") + OVERHEAD_SECONDS > most:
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

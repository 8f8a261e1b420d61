"""Writes a GitHub workflow. Its first job fills the matrices of the others with what is due."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.pipelines import matrices, runners
from kiln.pipelines.jobs import Job, ci_secrets
from kiln.pipelines.run import Run
from kiln.pipelines.stages import Stage, fingerprint, stages_of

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

# The SDKs take room that a GPU toolchain needs. The classic image store exports no layer cache.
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


def workflow(run: Run, jobs: Sequence[Job]) -> dict[str, Any]:
    ci, stages = run.loaded.stack.ci, stages_of(jobs)
    # What a run would refuse is refused now.
    matrices.as_json(stages, jobs)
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
        # These push no image.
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


def retry_workflow(run: Run) -> dict[str, Any]:
    """GitHub retries nothing, and only another workflow can start a job again."""
    ended = "github.event.workflow_run"
    env = {"GH_TOKEN": "github.token", "GH_REPO": "github.repository", "RUN": f"{ended}.id"}
    return {
        "name": f"{_name(run)} retry",
        "on": {"workflow_run": {"workflows": [_name(run)], "types": ["completed"]}},
        "permissions": {"actions": "write", "checks": "read"},
        "jobs": {
            "retry": {
                "if": f"{ended}.conclusion == 'failure' && {ended}.run_attempt < 3",
                "runs-on": runners.STANDARD["linux/amd64"],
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


def stage_outputs(run: Run, stages: Sequence[Stage], due: Sequence[Job]) -> str:
    """What the first job hands to the others, as lines for $GITHUB_OUTPUT."""
    inputs = run.inputs
    values = {
        "due": matrices.as_json(stages, due),
        "version": inputs.version or "",
        "release": json.dumps(inputs.release),
        "gpu_archs": ";".join(inputs.gpu_archs),
        "force": json.dumps(inputs.force),
    }
    return "".join(f"{name}={value}\n" for name, value in values.items())


def _planning(run: Run, job: Job, mark: str) -> dict[str, Any]:
    given = {name: f"inputs.{name}" for name in _INPUTS} | {"release": "inputs.version != ''"}
    command = shlex.join(["kiln", "pipeline", "github", *run.arguments, f"--matrices={mark}"])
    step = _step(job, f'{command} >>"$GITHUB_OUTPUT"', given, ci_secrets(job.ci, "plan"))
    return {
        **_environment(job),
        "runs-on": _runs_on(job),
        "timeout-minutes": runners.minutes([job]),
        "outputs": {name: _expression(f"steps.plan.outputs.{name}") for name in ("due", *_INPUTS)},
        "steps": [_CHECKOUT, {"id": "plan", **step}],
    }


def _running(run: Run, stage: Stage, index: int) -> dict[str, Any]:
    job, rows = stage.jobs[0], f"fromJSON({_DUE})[{index}]"
    given = {name: f"needs.plan.outputs.{name}" for name in _INPUTS}
    options = shlex.join([*run.arguments, "--retries=2"])
    script = "IFS=' ' read -ra ids <<<\"$KILN_JOB_IDS\"\n"
    script += f'for id in "${{ids[@]}}"; do kiln pipeline job "$id" {options} || exit; done'
    step = _step(job, script, given, job.secrets)
    step["env"]["KILN_JOB_IDS"] = _expression("join(matrix.row[0], ' ')")
    return {
        # A skipped job hides the failure of one that it needs, so each names them all.
        "needs": ["plan", *stage.needs],
        # An empty matrix would be an error.
        "if": _expression(f"!cancelled() && {_NOT_BROKEN} && {rows}[0]"),
        "strategy": {"fail-fast": False, "matrix": {"row": _expression(rows)}},
        **_environment(job),
        "runs-on": _expression("matrix.row[1]"),
        "timeout-minutes": _expression("matrix.row[2]"),
        "steps": [_PREPARE, _CHECKOUT, step, _UPLOAD],
    }


def _runs_on(job: Job) -> str | list[str]:
    labels = runners.labels(job)
    return list(labels) if len(labels) > 1 else labels[0]


def _environment(job: Job) -> dict[str, str]:
    is_trusted = f"github.ref == 'refs/heads/{job.ci.main_branch}' || github.ref_type == 'tag'"
    name = _expression(f"({is_trusted}) && '{job.ci.environment}' || ''")
    return {"environment": name} if job.ci.environment else {}


def _step(
    job: Job, command: str, inputs: Mapping[str, str], secrets: Sequence[str]
) -> dict[str, Any]:
    """Whatever varies arrives in variables, so that no shell parses it."""
    script = "\n".join([*job.ci.setup, command])
    if "${{" in script:
        raise InputError(
            "ci.setup or an option holds ${{, which GitHub would paste into the shell",
            "Read a variable instead. ci.secrets passes secrets as variables.",
        )
    env = {f"KILN_INPUT_{name.upper()}": value for name, value in inputs.items()}
    env |= {name: f"secrets.{name}" for name in secrets}
    return {"run": script, "env": {name: _expression(value) for name, value in env.items()}}


def _name(run: Run) -> str:
    return f"kiln {run.loaded.stack.name}"


def _expression(text: str) -> str:
    return f"${{{{ {text} }}}}"

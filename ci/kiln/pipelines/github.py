"""Writes a GitHub workflow. It has every job, and its first says which of them are due."""

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.pipelines.commands import artifacts
from kiln.pipelines.jobs import Job, ancestors, fingerprint
from kiln.pipelines.run import Run

_RUNNERS = {"linux/amd64": "ubuntu-24.04", "linux/arm64": "ubuntu-24.04-arm"}
_VARIABLES = ("KILN_STORE", "KILN_IMAGE_STORE", "KILN_SCCACHE", "KILN_LAYER_CACHE")
_INPUTS = ("version", "release", "gpu_archs", "force")
_NOT_BROKEN = "!contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled')"
_CHECKOUT = {
    "uses": "actions/checkout@v6",
    "with": {"fetch-depth": 0, "submodules": "recursive", "persist-credentials": False},
}
_DUE = "needs.plan.outputs.due"

_RETRY = """\
lost='lost communication with the server|received a shutdown signal'
failed='.jobs[] | select(.conclusion == "failure") | .id'
for job in $(gh api --paginate "repos/$GH_REPO/actions/runs/$RUN/jobs" --jq "$failed"); do
  said=$(gh api "repos/$GH_REPO/check-runs/$job/annotations" --jq '.[].message')
  if grep -qE "$lost" <<<"$said"; then exec gh run rerun "$RUN" --failed; fi
done
"""


def workflow(run: Run, jobs: Sequence[Job]) -> dict[str, Any]:
    ci, needs = run.loaded.stack.ci, ancestors(jobs)
    inputs = {
        "version": {"description": "To release: the version that this commit's tag names"},
        "gpu_archs": {
            "description": "For a release: GPUs instead of the stack's, as in gfx942 9.0a"
        },
        "force": {"description": "For a release: rebuild every wheel", "type": "boolean"},
        "nightly": {"description": "Publish a nightly", "type": "boolean"},
    }
    listed: dict[str, Any] = {"plan": _planning(run, jobs)}
    for job in jobs:
        # A skipped job hides the failure of one that it needs, so each names them all.
        listed[job.id] = _running(run, job, ["plan", *needs[job.id]])
    listed["passed"] = {
        "needs": list(listed),
        "if": _expression("always()"),
        "runs-on": listed["plan"]["runs-on"],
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
        "permissions": {"contents": "read", **ci.permissions},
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
                "runs-on": _RUNNERS["linux/amd64"],
                "steps": [{"run": _RETRY, "env": {k: _expression(v) for k, v in env.items()}}],
            }
        },
    }


def outputs(run: Run, due: Sequence[Job]) -> str:
    """What the first job hands to the others, as lines for $GITHUB_OUTPUT."""
    inputs = run.inputs
    values = {
        "due": " ".join(map(_token, due)),
        "version": inputs.version or "",
        "release": json.dumps(inputs.release),
        "gpu_archs": ";".join(inputs.gpu_archs),
        "force": json.dumps(inputs.force),
    }
    return "".join(f"{name}={value}\n" for name, value in values.items())


def _planning(run: Run, jobs: Sequence[Job]) -> dict[str, Any]:
    given = {name: f"inputs.{name}" for name in _INPUTS} | {"release": "inputs.version != ''"}
    words = ["github", *run.arguments, f"--due={fingerprint(jobs)}"]
    step = {"id": "plan", **_step(jobs[0], words, given, jobs[0].ci.secrets)}
    step["run"] += ' >>"$GITHUB_OUTPUT"'
    return {
        **_placed(jobs[0]),
        "outputs": {name: _expression(f"steps.plan.outputs.{name}") for name in ("due", *_INPUTS)},
        "steps": [_CHECKOUT, step],
    }


def _running(run: Run, job: Job, needs: Sequence[str]) -> dict[str, Any]:
    given = {name: f"needs.plan.outputs.{name}" for name in _INPUTS}
    is_due = f"contains({_DUE}, '{_token(job)}')"
    words = ["job", job.id, *run.arguments, "--retries=2"]
    keep = {
        "name": job.id,
        "path": artifacts(job),
        "include-hidden-files": True,
        "if-no-files-found": "ignore",
        "overwrite": True,
    }
    return {
        "name": job.label,
        "needs": list(needs),
        "if": _expression(f"!cancelled() && {_NOT_BROKEN} && {is_due}"),
        **_placed(job),
        "steps": [
            _CHECKOUT,
            _step(job, words, given, [*job.ci.secrets, *job.secrets]),
            {"uses": "actions/upload-artifact@v6", "if": _expression("always()"), "with": keep},
        ],
    }


def _placed(job: Job) -> dict[str, Any]:
    labels = list(job.runner or [_RUNNERS[job.loaded.platform]])
    is_trusted = f"github.ref == 'refs/heads/{job.ci.main_branch}' || github.ref_type == 'tag'"
    environment = _expression(f"({is_trusted}) && '{job.ci.environment}' || ''")
    return {
        **({"environment": environment} if job.ci.environment else {}),
        "runs-on": labels if len(labels) > 1 else labels[0],
        "timeout-minutes": math.ceil(job.ci.timeout / 60),
    }


def _step(
    job: Job, words: Sequence[str], inputs: Mapping[str, str], secrets: Sequence[str]
) -> dict[str, Any]:
    """Whatever varies arrives in variables, so that no shell parses it."""
    script = "\n".join([*job.ci.setup, shlex.join(["kiln", "pipeline", *words])])
    if "${{" in script:
        raise InputError(
            "ci.setup or an option holds ${{, which GitHub would paste into the shell",
            "Read a variable instead. ci.secrets passes secrets as variables.",
        )
    env = {f"KILN_INPUT_{name.upper()}": value for name, value in inputs.items()}
    env |= {name: f"secrets.{name}" for name in secrets}
    return {"run": script, "env": {name: _expression(value) for name, value in env.items()}}


def _token(job: Job) -> str:
    """GitHub drops an output that holds a secret's value, and a user name may be a job's word."""
    return sha256_json(job.id)[:12]


def _name(run: Run) -> str:
    return f"kiln {run.loaded.stack.name}"


def _expression(text: str) -> str:
    return f"${{{{ {text} }}}}"

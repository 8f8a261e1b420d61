"""Writes the jobs that are due as a Buildkite pipeline."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.pipelines.commands import artifacts
from kiln.pipelines.jobs import CiJob, CiRun, Inputs, as_yaml

# The limit of one pipeline upload, unless Buildkite has raised that quota.
MOST_STEPS = 500
_GATE, _VERSION, _GPUS, _FORCE = "release", "kiln-version", "kiln-gpu-archs", "kiln-force"


def pipeline(run: CiRun, jobs: Sequence[CiJob]) -> dict[str, Any]:
    # A release's jobs are added to a build that already has jobs with these keys.
    prefix = "release--" if run.inputs.release else ""
    steps: list[dict[str, Any]] = []
    shards = {job.id for job in jobs if job.kind == "shard"}
    for job in jobs:
        words = ["job", job.id, *run.arguments, *run.inputs.arguments]
        steps.append(
            {
                "label": f"release: {job.label}" if prefix else job.label,
                "key": prefix + job.id,
                "depends_on": [
                    {"step": prefix + n, "allow_failure": True} if n in shards else prefix + n
                    for n in job.needs
                ],
                **({"soft_fail": True} if job.id in shards else {}),
                **_command(job, words),
                "artifact_paths": f"{artifacts(job)}/**/*",
            }
        )
    if run.is_trusted and not run.inputs.release:
        wheels = [job for job in jobs if job.kind == "wheels"]
        words = ["buildkite", *run.arguments, "--from-gate", "--upload"]
        planning = {"label": "release: plan", "key": "release--plan", "depends_on": [_GATE]}
        steps += [_gate(wheels), planning | _command(wheels[0], words)]
    return {"steps": steps}


def gate_inputs() -> Inputs:
    """What the user entered in the release's block step."""
    version, gpus, force = (
        agent("meta-data", "get", key, "--default", "").strip() for key in (_VERSION, _GPUS, _FORCE)
    )
    return Inputs.parse(version, True, gpus, force == "true")


def upload(steps: Sequence[dict[str, Any]]) -> None:
    """Uploads in parts that Buildkite accepts. No step comes before one that it depends on."""
    for start in range(0, len(steps), MOST_STEPS):
        agent("pipeline", "upload", stdin=as_yaml({"steps": steps[start : start + MOST_STEPS]}))


def agent(*arguments: str, stdin: str = "", seconds: int = 900) -> str:
    """Runs buildkite-agent, and returns its output."""
    done = process.run(["buildkite-agent", *arguments], stdin=stdin, timeout=seconds)
    if done.code == 127:
        raise InputError(done.complaint, "Run this in a Buildkite job.")
    if not done.ok:
        raise ServiceError(f"buildkite-agent {arguments[0]} failed: {done.complaint}", "Try again.")
    return done.output


def _command(job: CiJob, words: Sequence[str]) -> dict[str, Any]:
    runner = job.runner or (("arm64",) if job.loaded.platform == "linux/arm64" else ())
    tags = [label.partition("=")[::2] if "=" in label else ("queue", label) for label in runner]
    script = "\n".join([*job.ci.setup, shlex.join(["kiln", "pipeline", *words])])
    if "\\$" in script:
        raise InputError(
            "ci.setup or an option holds \\$, which Buildkite's upload would change",
            "Put the $ in single quotes, or move that command to a script.",
        )
    causes: list[dict[str, object]] = [
        # A lost agent gives -1. So may a cancelled or timed-out job, but that has a signal_reason.
        {"exit_status": -1, "signal_reason": "none"},
        {"signal_reason": "agent_stop"},
        {"exit_status": ServiceError.exit_code},
    ]
    return {
        # The upload would otherwise interpolate variables, some of which hold untrusted text.
        "command": script.replace("$", "$$"),
        **({"agents": dict(tags)} if tags else {}),
        "timeout_in_minutes": math.ceil(job.timeout / 60),
        "retry": {"automatic": [cause | {"limit": 2} for cause in causes]},
    }


def _gate(after: Sequence[CiJob]) -> dict[str, Any]:
    choices = [{"label": "No", "value": "false"}, {"label": "Yes", "value": "true"}]
    return {
        "block": "Release",
        "key": _GATE,
        "depends_on": [job.id for job in after],
        "fields": [
            {"text": "Version", "key": _VERSION, "hint": "A git tag of this commit must name it."},
            {
                "text": "GPU list",
                "key": _GPUS,
                "hint": "Instead of the stack's, as in gfx942 9.0a.",
                "required": False,
            },
            {
                "select": "Rebuild every wheel",
                "key": _FORCE,
                "default": "false",
                "options": choices,
            },
        ],
    }

"""The commands of `kiln pipeline`, which write a CI pipeline or run one of its jobs."""

import json
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kiln.cli import common
from kiln.commands.options import Source, Stack
from kiln.errors import InputError

if TYPE_CHECKING:
    from kiln.pipelines.jobs import CiJob, CiRun, Inputs

Store = Annotated[
    str | None,
    typer.Option(
        metavar="DIR_OR_S3",
        help="The store that jobs share.  [default: the stack's ci.store, or $KILN_STORE]",
    ),
]
ImageStore = Annotated[
    str | None,
    typer.Option(
        metavar="REPO",
        help="The image store that jobs share.  "
        "[default: the stack's ci.image_store, or $KILN_IMAGE_STORE]",
    ),
]
Version = Annotated[
    str | None,
    typer.Option(
        "--version",
        metavar="VERSION",
        envvar="KILN_INPUT_VERSION",
        help="The engine's version.  [default: from git's tags]",
    ),
]
Release = Annotated[
    bool,
    typer.Option("--release", envvar="KILN_INPUT_RELEASE", help="Build and publish a release."),
]
GpuArchs = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        envvar="KILN_INPUT_GPU_ARCHS",
        help="For a release: the AMD and NVIDIA GPU architectures to build for.",
    ),
]
Force = Annotated[
    bool,
    typer.Option("--force", envvar="KILN_INPUT_FORCE", help="For a release: rebuild every wheel."),
]


@dataclass(frozen=True)
class RunOptions:
    version: Version = None
    release: Release = False
    gpu_archs: GpuArchs = None
    force: Force = False
    stack: Stack = None
    source: Source = Path()
    store: Store = None
    image_store: ImageStore = None

    def open(self, inputs: "Inputs | None" = None) -> "CiRun":
        from kiln.pipelines.ci_job import open_run
        from kiln.pipelines.jobs import Inputs

        inputs = inputs or Inputs.parse(self.version, self.release, self.gpu_archs, self.force)
        return open_run(self.stack, self.source, self.store, self.image_store, inputs)


def buildkite(
    options: RunOptions,
    upload: Annotated[
        bool,
        typer.Option(
            "--upload",
            help="Upload the pipeline through the Buildkite agent, instead of printing it.",
        ),
    ] = False,
    nightly: Annotated[
        bool, typer.Option("--nightly", help="Generate a nightly, as for a scheduled build.")
    ] = False,
    from_gate: Annotated[
        bool,
        typer.Option(
            "--from-gate", help="Generate a release from the answers in the Release gate."
        ),
    ] = False,
    as_json: common.Json = False,
) -> None:
    """Print a Buildkite pipeline, with a job for each step that is not stored yet."""
    from kiln.host import checkout
    from kiln.pipelines import buildkite as provider
    from kiln.pipelines.jobs import as_yaml

    if upload:
        checkout.fetch_tags(options.source)
    run = options.open(provider.gate_inputs() if from_gate else None)
    if nightly:
        run = replace(run, event=replace(run.event, scheduled=True))
    document = provider.pipeline(run, _due_jobs(run))
    if len(document["steps"]) > provider.MOST_STEPS and not upload:
        common.say(
            f"warning: Buildkite may refuse over {provider.MOST_STEPS} steps in one upload. "
            "--upload sends them in parts"
        )
    if upload:
        provider.upload(document["steps"])
        common.say(f"Uploaded {len(document['steps'])} steps.")
    else:
        _print(document, as_yaml(document), as_json)


def github(
    options: RunOptions,
    retry: Annotated[
        bool, typer.Option("--retry", help="Print the second workflow, which retries lost runners.")
    ] = False,
    as_json: common.Json = False,
    matrices: Annotated[
        str | None,
        typer.Option(metavar="MARK", help="For the workflow itself: print each stage's matrix."),
    ] = None,
) -> None:
    """Print a GitHub workflow to commit. Each run skips the steps that are already stored."""
    from kiln.pipelines import ci_job
    from kiln.pipelines import github as actions
    from kiln.pipelines.github import fingerprint, runner_warnings, stages_of
    from kiln.pipelines.jobs import Inputs, as_yaml

    run = options.open()
    command = shlex.join(["kiln", "pipeline", "github", *run.arguments, *["--retry"] * retry])
    jobs = ci_job.jobs_of(replace(run, inputs=Inputs()))
    for text in runner_warnings(jobs) if not retry else ():
        common.say(f"warning: {text}")
    if matrices is not None:
        if matrices != fingerprint(listed := stages_of(jobs)):
            raise InputError(
                "the stack's jobs, or kiln, have changed since this workflow was written",
                f"Write it again, and commit it: {command}",
            )
        print(actions.stage_outputs(run, listed, _due_jobs(run)), end="")
    else:
        if not (retry or run.loaded.stack.ci.setup):
            common.say("warning: each runner needs kiln on its PATH. ci.setup can install it")
        for text in actions.setting_warnings(run, jobs) if not retry else ():
            common.say(f"warning: {text}")
        document = actions.retry_workflow(run) if retry else actions.workflow(run, jobs)
        text = f"# Written by: {' '.join(command.splitlines())}\n"
        text += as_yaml(document) if retry else actions.commented(document)
        actions.require_size(text)
        _print(document, text, as_json)


def job(
    name: Annotated[
        str, typer.Argument(metavar="ID", help="The job's id in the generated pipeline.")
    ],
    options: RunOptions,
    retries: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="How many times to retry a command that exits with 75."
        ),
    ] = 0,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the job's commands, and run none.")
    ] = False,
) -> None:
    """Run one job of a generated pipeline, from the top of a checkout."""
    from kiln.host import checkout
    from kiln.pipelines import aws_role, ci_job
    from kiln.pipelines.commands import command_line, commands

    if options.release and not dry_run:
        checkout.fetch_tags(options.source)
    run = options.open()
    found = ci_job.job_named(run, name)
    if dry_run:
        print("\n".join(map(command_line, commands(run, found, Path("dist")))))
        return
    with aws_role.assumed(run, found.ci, common.say):
        code = common.run(lambda: ci_job.perform(run, found, retries, common.say), common.RESUME)
    raise typer.Exit(code)


def _due_jobs(run: "CiRun") -> "list[CiJob]":
    from kiln.pipelines import aws_role, ci_job

    with aws_role.assumed(run, run.loaded.stack.ci, common.say):
        return common.run(lambda: ci_job.due_jobs(run, common.say), "Nothing was written.")


def _print(document: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(document, indent=2) + "\n" if as_json else text, end="")

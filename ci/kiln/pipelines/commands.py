"""The kiln commands that a job comes to."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from kiln.masking import hide_login
from kiln.pipelines.jobs import Job, Target
from kiln.pipelines.places import Places
from kiln.pipelines.run import Run

Command = list[str]


def artifacts(job: Job) -> str:
    """The folder of the workspace that the host keeps."""
    return f".kiln/jobs/{job.id}"


def commands(run: Run, job: Job, scratch: Path) -> list[Command]:
    target, ci, kept = job.targets[0], job.ci, artifacts(job)
    variant, places = target.plan.variant, Places.of(run, job.loaded)
    test_image = places.test_image(run, target)
    channel = ["--channel=release" if run.inputs.release else "--channel=nightly"]
    sign = [f"--sign={ci.sign}"] if ci.sign else []

    def build(*options: str, of: Target = target, out: Path | str = scratch) -> Command:
        words = ["build", *_building(run, of, job.build_secrets(of)), *options]
        words += ["--release"] * run.inputs.release
        # The other jobs leave their outputs in the store, or in a registry.
        words += [] if "--target=wheels" in options else ["--wheels=none"]
        return [*words, f"--out={out}", f"--report={kept}", "--no-load", "--no-annotate"]

    def publish(*options: str, out: Path | str = scratch) -> Command:
        words = ["publish", "wheels", str(out), *run.where, *options]
        return [*words, *([] if ci.rehearse else ["--no-rehearse"]), "--json"]

    match job.kind:
        case "step":
            forced = [f"--force={job.name}"] if is_forced(run, job) else []
            return [build(f"--target={job.name}", "--no-check", *forced)]
        case "wheels":
            if (index := _index_options(run, target)) is None:
                # What would refuse one variant must stop the release before another is published.
                trial = publish(*channel, "--dry-run", out=kept)
                is_tried = run.inputs.release and run.is_trusted and bool(target.loaded.index)
                return [build("--target=wheels", out=kept), *([trial] if is_tried else [])]
            return [build("--target=wheels"), publish(*index)]
        case "test-image":
            return [build("--target=test", *([f"--push={test_image}"] if test_image else []))]
        case "test":
            secrets = dict.fromkeys([*(() if test_image else target.secrets), *job.area_secrets])
            words = ["test", *_building(run, target, secrets)]
            words += [f"--area={job.name}", f"--shard={job.shard}"]
            words += [f"--image={test_image}-test"] if test_image else []
            return [[*words, *(["--gpus=all"] * job.on_gpu), f"--out={kept}"]]
        case "images":
            extras = {"--sbom": ci.sbom, "--attach-toolchain": ci.attach_toolchain}
            staging = ["--stage", *sign, *(name for name, wanted in extras.items() if wanted)]
            return [build(*(staging if job.loaded.stack.release.staging else []))]
        case "manifest":
            trial = ["promote", variant, *run.where, *channel, "--dry-run", "--json"]
            is_tried = run.inputs.release and bool(job.loaded.stack.release.repositories)
            return [["manifest", variant, *run.where, "--json"], *([trial] if is_tried else [])]
        case "index":
            return [build("--target=wheels"), publish(*channel)]
        case "promote":
            return [["promote", variant, *run.where, *channel, *sign, "--json"]]
        case "pypi":
            outs = {str(scratch / each.words[1]): each for each in job.targets}
            builds = [build("--target=wheels", of=each, out=out) for out, each in outs.items()]
            source = [word for word in run.where if word.startswith("--source=")]
            return [*builds, ["publish", "pypi", *outs, *source]]
        case "prune":
            return [["prune", *dict.fromkeys(t.plan.variant for t in job.targets), *run.where]]


def shown(command: Command) -> str:
    """For a log or a build's page. An address from a variable may hold a login."""
    return shlex.join(["kiln", *map(hide_login, command)])


def is_forced(run: Run, job: Job) -> bool:
    return run.inputs.force and any(s.name == job.name for s in job.targets[0].plan.build_steps)


def _building(run: Run, target: Target, secrets: Iterable[str]) -> Command:
    """What `kiln build` and `kiln test` are both told."""
    loaded, inputs = target.loaded, run.inputs
    given = {
        "platform": loaded.platform,
        "builder": loaded.stack.ci.builder,
        "version": inputs.version,
        "gpu-archs": inputs.gpu_archs_of(loaded.toolchain.backend),
    }
    return [
        loaded.variant,
        *run.where,
        *(f"--{name}={value}" for name, value in given.items() if value),
        *Places.of(run, loaded).arguments,
        *(f"--secret={name}" for name in secrets),
        "--locked",
    ]


def _index_options(run: Run, target: Target) -> list[str] | None:
    """Where every trigger's wheels go. None makes them artifacts."""
    if not run.is_trusted:
        own = target.loaded.stack.ci.pull_requests
        url = [f"--url={own.index_url}"] if own.index_url else []
        return [f"--to={own.index}", *url] if own.index else None
    is_held = run.inputs.release or run.inputs.awaits_release
    return [] if target.loaded.index and not is_held else None

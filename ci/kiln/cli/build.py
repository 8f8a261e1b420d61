"""kiln build"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.cli.groups import NO_STORES, StoreOptions, with_groups
from kiln.errors import InputError, KilnError, first_leaf

BuilderName = common.BuilderName


@with_groups
def build(
    variant: common.Variant,
    stack: common.Stack = None,
    source: common.Source = Path(),
    builder: common.Builder = None,
    gpu_archs: common.GpuArchs = None,
    platform: common.Platform = None,
    target: common.Target = None,
    version: common.Version = None,
    release: Annotated[
        bool,
        typer.Option(
            "--release",
            help="Build a release: refuse uncommitted changes, an incomplete lock and direct URLs.",
        ),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the wheels, receipt and reports.  [default: dist/VARIANT]",
        ),
    ] = None,
    tag: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[:TAG]",
            help="The image's name in Docker.  [default: localhost/STACK:VARIANT]",
        ),
    ] = None,
    push: Annotated[
        str | None,
        typer.Option(
            metavar="REPO[:TAG]",
            help="Push the images to this repository once they pass the check.",
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option(help="Start and check a new image before tagging or pushing it.")
    ] = True,
    secret: common.Secrets = None,
    stores: StoreOptions = NO_STORES,
    sccache: common.Sccache = None,
    force: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Build this step even if it is stored.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The memory that the build may plan for, such as 64GiB.  [default: the builder's]",
        ),
    ] = None,
    jobs: common.Jobs = None,
    parallel: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most steps that may compile at once.")
    ] = 4,
    locked: common.Locked = False,
    as_json: common.Json = False,
    use: common.Use = None,
    stage: Annotated[
        bool,
        typer.Option(
            "--stage", help="Push the images to the staging repository, tagged by commit."
        ),
    ] = False,
    staging: common.Staging = None,
    sbom: Annotated[
        bool, typer.Option("--sbom", help="Attach an SPDX document to each image, through syft.")
    ] = False,
    sign: common.Sign = None,
    attach_toolchain: Annotated[
        bool,
        typer.Option(
            "--attach-toolchain", help="Push the toolchain image too, for kiln reproduce."
        ),
    ] = False,
    layer_cache: common.LayerCache = None,
    load_image: Annotated[
        bool, typer.Option("--load/--no-load", help="Load images that are not pushed into Docker.")
    ] = True,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Also write the reports to this folder, even after a failure."
        ),
    ] = None,
    annotate: common.Annotate = True,
    keep_going: Annotated[
        bool,
        typer.Option(
            "--keep-going",
            help="After a failure, finish the steps that do not need the failed one.",
        ),
    ] = False,
    wheels: Annotated[
        str | None,
        typer.Option(
            metavar="STEPS",
            help="Write only the wheels of these comma-separated steps, or none.  [default: all]",
        ),
    ] = None,
    python: common.Python = None,
) -> None:
    """Build a variant's wheels and images."""
    from kiln.commands.build import Job, run_job
    from kiln.commands.request import request_for
    from kiln.host import logins
    from kiln.release.images.layout import layouts
    from kiln.report.build_report import summary
    from kiln.stack.load import load

    loaded = load(stack, source, use or (), variant, platform, python)
    job = Job(
        stack=loaded,
        request=request_for(loaded, gpu_archs, target, version, release=release),
        out=out or Path("dist", variant),
        builder=builder,
        tag=tag,
        push=push,
        secrets=common.read_secrets(secret),
        **vars(stores),
        sccache=sccache,
        check=check,
        force=force or (),
        memory=_read_size(memory) if memory else None,
        jobs=jobs,
        parallel=parallel,
        locked=locked,
        stage=layouts(loaded, [variant], staging)[0] if stage or staging else None,
        extras=logins.attachment_extras(toolchain=attach_toolchain, sbom=sbom, key=sign),
        layer_cache=layer_cache,
        load=load_image,
        report=report,
        annotate=annotate,
        keep_going=keep_going,
        wheels=None if wheels in (None, "all") else _read_steps(wheels or ""),
    )
    try:
        receipt = common.run(lambda: run_job(job))
    except Exception as raised:
        if isinstance(error := first_leaf(raised), KilnError) and error.step:
            same = {"stack": stack, "gpu-archs": gpu_archs, "platform": platform, "python": python}
            words = ["kiln", "shell", error.step, "--variant", variant]
            words += [word for key, value in same.items() if value for word in (f"--{key}", value)]
            words += [f"--source={source}"] if source != Path() else []
            words += [f"--use={each}" for each in use or ()]
            common.say(f"To look around in that step: {shlex.join(words)}")
        raise
    print(receipt.text() if as_json else summary(receipt, job.out), end="")


def _read_steps(text: str) -> list[str]:
    return [] if text == "none" else text.replace(",", " ").split()


def _read_size(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from kiln.stack.fields import Memory

    try:
        return int(TypeAdapter(Memory).validate_python(text))
    except ValidationError:
        raise InputError(
            f"--memory {text} is not an amount of memory", "Write it as 64GiB."
        ) from None

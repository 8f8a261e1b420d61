"""kiln test"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.cli.groups import NO_STORES, StoreOptions, with_groups
from kiln.errors import InputError, KilnError


@with_groups
def run_tests(
    variant: common.OnlyVariant = None,
    area: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Run this test area, whether or not its sources changed."
        ),
    ] = None,
    shard: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Run only this shard of the area, counted from 0."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run every area.")] = False,
    base: Annotated[
        str | None,
        typer.Option(
            metavar="REF",
            help="Find changed files by comparing with the merge base of this ref.  "
            "[default: the pull request's base, or the main branch]",
        ),
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option(
            metavar="all|LIST", help="Give the tests these GPUs: all, or a list such as 0,1."
        ),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option("--image", metavar="IMAGE", help="Test this image instead of building one."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="IMAGE",
            help="Also run the tests and benchmarks in this image, and compare the results.",
        ),
    ] = None,
    max_broken: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="With --against: how many tests may be broken only in your image.",
        ),
    ] = 0,
    only_list: Annotated[
        bool, typer.Option("--list", help="Say which areas would run, and why.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for junit.xml and the logs.  [default: .kiln/tests/VARIANT]",
        ),
    ] = None,
    stack: common.Stack = None,
    source: common.Source = Path(),
    builder: common.Builder = None,
    gpu_archs: common.GpuArchs = None,
    platform: common.Platform = None,
    version: common.Version = None,
    use: common.Use = None,
    secret: common.Secrets = None,
    stores: StoreOptions = NO_STORES,
    sccache: common.Sccache = None,
    layer_cache: common.LayerCache = None,
    jobs: common.Jobs = None,
    locked: common.Locked = False,
    annotate: common.Annotate = True,
    as_json: common.Json = False,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENTS...]", help="Arguments for each area's command."),
    ] = None,
    python: common.Python = None,
) -> None:
    """Run the test areas whose sources changed, in the test image."""
    from kiln.commands.build import Job
    from kiln.commands.request import request_for
    from kiln.host.state import own_folder
    from kiln.stack.load import load
    from kiln.testing.run import TestOptions, TestRun

    if sum(map(bool, (area, everything, base))) > 1:
        raise InputError("--area, --all and --base each choose the areas", "Give one of them.")
    if max_broken and not against:
        raise InputError("--max-broken compares two images", "Pass --against.")
    loaded = load(stack, source, use or (), variant, platform)
    if variant is None and len(loaded.stack.variants) > 1:
        variant = loaded.stack.default_variant
        if variant is None:
            raise InputError(
                "the stack has several variants", f"Name one: {', '.join(loaded.stack.variants)}."
            )
        loaded = loaded.select(variant, platform)
    if python and loaded.with_python:
        loaded = loaded.with_python(python)
    job = Job(
        stack=loaded,
        request=request_for(loaded, gpu_archs, "test", version),
        out=out or own_folder("tests", loaded.variant),
        builder=builder,
        secrets=common.read_secrets(secret),
        **vars(stores),
        sccache=sccache,
        jobs=jobs,
        locked=locked,
        layer_cache=layer_cache,
        annotate=annotate,
    )
    options = TestOptions(
        area or (), shard, everything, base, gpus, image, against, max_broken, arguments or ()
    )
    run = TestRun(job, options, common.say)
    if only_list:
        lines = [
            f"{c.area}: {'runs' if c.runs else 'does not run'}, as {c.why}" for c in run.choices
        ]
        listed = json.dumps({"areas": [asdict(each) for each in run.choices]}, indent=2)
        print(listed if as_json else "\n".join(lines))
        return
    verdict = common.run(run.run, "The tests did not finish.")
    print(json.dumps(verdict.as_json(), indent=2) + "\n" if as_json else verdict.text(), end="")
    if verdict.problems:
        raise KilnError(
            "\n    ".join(verdict.problems[:20]), f"The logs are in {job.out / 'runs'}."
        )

"""The commands that work on a variant's steps: `build`, `plan`, `bake`, `shell` and `test`."""

import json
import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kiln import STARTED
from kiln.cli import common
from kiln.cli.common import Selection
from kiln.commands.options import BuildOptions, PlanOptions
from kiln.errors import InputError, KilnError, first_leaf

# The build options that each command takes, beside `build`, which takes all.
_BAKE = "gpu_archs version jobs locked"
_SHELL = "gpu_archs version store read_stores image_store read_image_stores secrets sccache jobs"
_TEST = f"{_SHELL} builder layer_cache locked annotate"


class WithArguments(TyperCommand):
    """Only what follows `--` goes to `arguments`, even if an earlier argument is left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        if ctx.params.get("arguments") and not ctx.resilient_parsing:
            ctx.fail(f"Put -- before the command's arguments: {' '.join(ctx.params['arguments'])}")
        ctx.params["arguments"] = args[end + 1 :]
        return rest


def build(
    variant: common.Variant,
    selection: Selection,
    options: BuildOptions,
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="I/N",
            help="Only compile share I of N, from 1, of the --target step's files into sccache.",
        ),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Build a variant's wheels and images."""
    if shard is not None:
        from kiln.commands.shard import run_shard

        whole_stack = selection.load(variant)
        said = common.run(lambda: run_shard(selection.host(), whole_stack, options, shard))
        print(json.dumps({"shard": shard, "summary": said}) if as_json else said)
        return

    from kiln.commands.build import output_folder, run_build
    from kiln.report.build_report import short_profile, summary
    from kiln.report.profile import Profile, recording, timed

    try:
        with recording(STARTED if _is_whole_process() else None) as whole:
            with timed("load the stack"):
                loaded = selection.load(variant)
            receipt = common.run(lambda: run_build(selection.host(), loaded, options))
    except Exception as raised:
        if isinstance(error := first_leaf(raised), KilnError) and error.step:
            command = _shell_command(error.step, variant, selection, options)
            common.say(f"To look around in that step: {command}")
        raise
    common.say(short_profile(Profile.of(whole)))
    print(receipt.text() if as_json else summary(receipt, output_folder(loaded, options)), end="")


def plan(
    variant: common.Variant,
    selection: Selection,
    options: PlanOptions,
    as_json: common.Json = False,
) -> None:
    """Show a variant's steps, and why each would run. Needs neither Docker nor Dagger."""
    from kiln.commands.plan import forecast

    loaded = selection.load(variant)
    found = common.run(lambda: forecast(selection.host(), loaded, options), "")
    for warning in found.warnings:
        common.say(f"warning: {warning}")
    document = {"steps": [*map(asdict, found.steps)], "skipped": found.skipped}
    print(json.dumps(document, indent=2) if as_json else found)


def bake(
    variant: common.Variant,
    selection: Selection,
    options: Annotated[BuildOptions, _BAKE],
    as_json: common.Json = False,
) -> None:
    """Print a variant's whole graph, for plain `docker buildx bake`.

    The graph builds from a snapshot of the sources, which is written to .kiln/bake/VARIANT.
    """
    from kiln import resources
    from kiln.builders.bakefile import render_graph
    from kiln.commands.build import pinned_plan, settings_for
    from kiln.commands.plan import request_for
    from kiln.files import own_folder
    from kiln.host import engines
    from kiln.stack.document import shown

    env, loaded = selection.host(), selection.load(variant)
    fetcher = env.fetcher(settings_for(env, options))
    request = request_for(env, loaded, options, with_changes=False)
    network = engines.build_network(engines.find_docker())

    async def render() -> str:
        plan = await pinned_plan(env, loaded, options, request, fetcher)
        return await render_graph(plan, fetcher, own_folder("bake", variant).absolute(), network)

    print(common.run(render), end="")
    allow = " --allow=network.host" if network == "host" else ""
    definition = shlex.quote(shown(resources.BAKE_FILE))
    common.say(f"Build this with: docker buildx bake{allow} -f {definition} -f GRAPH.json")


def shell(
    step: Annotated[
        str, typer.Argument(help="The step to open: a component's name, kernels or engine.")
    ],
    selection: Selection,
    options: Annotated[BuildOptions, _SHELL],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]", help="The command to run in the container.  [default: bash]"
        ),
    ] = None,
    variant: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The variant to use.  [default: the stack's first]"),
    ] = None,
    network: Annotated[
        bool,
        typer.Option("--network", help="Turn the network on, for example to install a debugger."),
    ] = False,
    mount: Annotated[
        bool,
        typer.Option(
            "--mount",
            help="Mount the step's checkout at /checkout, and install the tests' packages. "
            "`kiln-build` then builds your latest edits.",
        ),
    ] = False,
    keep: Annotated[
        bool,
        typer.Option("--keep", help="Keep the build folder and sccache for the next shell."),
    ] = False,
    gpus: Annotated[
        str | None,
        typer.Option(
            metavar="all|LIST", help="Give the shell these GPUs: all, or a list such as 0,1."
        ),
    ] = None,
) -> None:
    """Open a step's container on Docker, with its sources, needs and environment.

    There, `kiln-build` runs the step's build. Without --mount or --keep, nothing is kept.
    """
    from kiln.host.engines import work_folder
    from kiln.host.shell import open_shell
    from kiln.testing.sandbox import Gpus

    loaded, options = selection.load(variant), replace(options, target=step)
    given = Gpus.parse(gpus, loaded.toolchain.backend).options if gpus else []
    with work_folder() as work:
        opened = common.run(lambda: open_shell(selection.host(work), loaded, options, mount=mount))
        code = opened.enter(command or (), network=network, keep=keep, options=given)
    raise typer.Exit(code)


def run_tests(
    selection: Selection,
    options: Annotated[BuildOptions, _TEST],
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
    as_json: common.Json = False,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENTS...]", help="Arguments for each area's command."),
    ] = None,
) -> None:
    """Run the test areas whose sources changed, in the test image."""
    from kiln.commands.test import RUNS, TestOptions, TestRun
    from kiln.files import own_folder
    from kiln.host.test_images import open_sandboxes

    if sum(map(bool, (area, everything, base))) > 1:
        raise InputError("--area, --all and --base each choose the areas", "Give one of them.")
    if max_broken and not against:
        raise InputError("--max-broken compares two images", "Pass --against.")
    loaded = replace(selection, python=None).load(variant)
    if variant is None and len(loaded.stack.variants) > 1:
        variant = loaded.stack.default_variant
        if variant is None:
            raise InputError(
                "the stack has several variants", f"Name one: {', '.join(loaded.stack.variants)}."
            )
        loaded = loaded.select(variant, selection.platform)
    if selection.python and loaded.with_python:
        loaded = loaded.with_python(selection.python)
    wanted = TestOptions(
        area or (), shard, everything, base, gpus, image, against, max_broken, arguments or ()
    )
    out = out or own_folder("tests", loaded.variant)
    run = TestRun(selection.host(), loaded, options, wanted, out)
    if only_list:
        lines = [
            f"{c.area}: {'runs' if c.runs else 'does not run'}, as {c.why}" for c in run.choices
        ]
        listed = json.dumps({"areas": [asdict(each) for each in run.choices]}, indent=2)
        print(listed if as_json else "\n".join(lines))
        return
    verdict = common.run(lambda: run.run(open_sandboxes), "The tests did not finish.")
    print(json.dumps(verdict.as_json(), indent=2) + "\n" if as_json else verdict.text(), end="")
    if verdict.problems:
        raise KilnError("\n    ".join(verdict.problems[:20]), f"The logs are in {out / RUNS}.")


def _is_whole_process() -> bool:
    """Whether this process is the `kiln` program, and not another one that has called it."""
    main = getattr(sys.modules["__main__"], "main", None)
    return getattr(main, "__module__", "").startswith("kiln.")


def _shell_command(step: str, variant: str, selection: Selection, options: BuildOptions) -> str:
    """The command that opens a step of this build."""
    same = {
        "stack": selection.stack,
        "gpu-archs": options.gpu_archs,
        "platform": selection.platform,
        "python": selection.python,
    }
    words = ["kiln", "shell", step, "--variant", variant]
    words += [word for key, value in same.items() if value for word in (f"--{key}", value)]
    words += [f"--source={selection.source}"] if selection.source != Path() else []
    words += [f"--build-arg={name}={value}" for name, value in selection.build_args.items()]
    return shlex.join([*words, *(f"--use={each}" for each in selection.use)])

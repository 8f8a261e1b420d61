"""kiln shell"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.cli.groups import NO_STORES, StoreOptions, with_groups


@with_groups
def shell(
    step: Annotated[
        str, typer.Argument(help="The step to open: a component's name, kernels or engine.")
    ],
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
    stack: common.Stack = None,
    source: common.Source = Path(),
    gpu_archs: common.GpuArchs = None,
    platform: common.Platform = None,
    version: common.Version = None,
    use: common.Use = None,
    secret: common.Secrets = None,
    stores: StoreOptions = NO_STORES,
    sccache: common.Sccache = None,
    jobs: common.Jobs = None,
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
    python: common.Python = None,
) -> None:
    """Open a step's container on Docker, with its sources, needs and environment.

    There, `kiln-build` runs the step's build. Without --mount or --keep, nothing is kept.
    """
    from kiln.commands.request import request_for
    from kiln.commands.shell import open_shell
    from kiln.host.engines import work_folder
    from kiln.host.environment import build_settings
    from kiln.stack.load import load
    from kiln.testing.sandbox import Gpus

    loaded = load(stack, source, use or (), variant, platform, python)
    request = request_for(loaded, gpu_archs, step, version, with_changes=False)
    settings = build_settings(common.read_secrets(secret), jobs, sccache)
    given = Gpus.parse(gpus, loaded.toolchain.backend).options if gpus else []
    with work_folder() as work:
        opened = common.run(
            lambda: open_shell(loaded, request, settings, work, **vars(stores), mount=mount)
        )
        code = opened.enter(command or (), network=network, keep=keep, options=given)
    raise typer.Exit(code)

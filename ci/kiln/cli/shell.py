"""kiln shell"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common


def shell(
    step: Annotated[str, typer.Argument(help="A component, kernels or engine.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="[default: bash]")
    ] = None,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="[default: the stack's first]")
    ] = None,
    network: Annotated[
        bool, typer.Option("--network", help="Turn the network on, as to install a debugger.")
    ] = False,
    stack: common.Stack = None,
    source: common.Source = Path(),
    gpu_archs: common.GpuArchs = None,
    platform: common.Platform = None,
    version: common.Version = None,
    use: common.Use = None,
    secret: common.Secrets = None,
    store: common.Store = None,
    read_stores: common.ReadStores = None,
    image_store: common.ImageStore = None,
    read_image_stores: common.ReadImageStores = None,
    sccache: common.Sccache = None,
    jobs: common.Jobs = None,
) -> None:
    """Open a step's container on Docker, with its sources, needs and environment.

    There, `kiln-build` runs the step's build. Nothing that you do in it is kept.
    """
    from kiln.build.context import Context
    from kiln.build.runner import require_secrets
    from kiln.images.registry import Registries
    from kiln.machine import wiring
    from kiln.machine.checkout import revision_of
    from kiln.machine.shell import Shell, prepare_shell
    from kiln.machine.state import open_stores
    from kiln.plan.locking import locked_plan
    from kiln.plan.planner import Request
    from kiln.report.progress import Progress
    from kiln.stack.load import load
    from kiln.store.images import ImageStore

    loaded = load(stack, source, use or (), variant, platform)
    revision = revision_of(loaded, version, with_changes=False)
    request = Request(loaded.variant, gpu_archs, platform, step, revision=revision)
    settings = wiring.build_settings(common.read_secrets(secret), jobs, sccache)
    fetcher, stores = wiring.host_fetcher(settings), open_stores(store, read_stores)

    async def prepare(work: Path) -> Shell:
        plan = await locked_plan(loaded, request, fetcher, common.say)
        require_secrets(plan, settings)
        builder, logs = wiring.bake_builder(settings), wiring.new_log_folder("shell")
        async with Registries(settings.tls, fetcher.logins) as registries:
            images = ImageStore.open(registries, image_store, read_image_stores or ())
            context = Context(builder, stores, images, fetcher, Progress(), work, logs)
            return await prepare_shell(plan, context, builder)

    with wiring.work_folder() as work:
        code = common.run(lambda: prepare(work)).enter(command or (), network=network)
    raise typer.Exit(code)

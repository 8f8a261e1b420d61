"""kiln bake"""

import shlex
from pathlib import Path

from kiln.cli import common


def bake(
    variant: common.Variant,
    stack: common.Stack = None,
    source: common.Source = Path(),
    gpu_archs: common.GpuArchs = None,
    platform: common.Platform = None,
    version: common.Version = None,
    jobs: common.Jobs = None,
    locked: common.Locked = False,
    as_json: common.Json = False,
    use: common.Use = None,
    python: common.Python = None,
) -> None:
    """Print a variant's whole graph, for plain `docker buildx bake`.

    The graph builds from a snapshot of the sources, which is written to .kiln/bake/VARIANT.
    """
    from kiln import resources
    from kiln.builders.bakefile import render_graph
    from kiln.commands.request import request_for
    from kiln.host import engines
    from kiln.host.environment import host_fetcher
    from kiln.host.mirrors import host_settings
    from kiln.host.state import own_folder
    from kiln.lock import locked_plan
    from kiln.stack.document import shown
    from kiln.stack.load import load

    loaded = load(stack, source, use or (), variant, platform, python)
    fetcher = host_fetcher(host_settings(jobs=jobs))
    request = request_for(loaded, gpu_archs, None, version, with_changes=False)
    network = engines.build_network(engines.find_docker())

    async def render() -> str:
        plan = await locked_plan(loaded, request, fetcher, common.say, frozen=locked)
        return await render_graph(plan, fetcher, own_folder("bake", variant).absolute(), network)

    print(common.run(render), end="")
    allow = " --allow=network.host" if network == "host" else ""
    definition = shlex.quote(shown(resources.BAKE_FILE))
    common.say(f"Build this with: docker buildx bake{allow} -f {definition} -f GRAPH.json")

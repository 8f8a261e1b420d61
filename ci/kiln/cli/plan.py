"""kiln plan"""

import json
from dataclasses import asdict
from pathlib import Path

from kiln.cli import common
from kiln.cli.groups import NO_STORES, StoreOptions, with_groups


@with_groups
def plan(
    variant: common.Variant,
    stack: common.Stack = None,
    source: common.Source = Path(),
    gpu_archs: common.GpuArchs = None,
    platform: common.Platform = None,
    target: common.Target = None,
    version: common.Version = None,
    stores: StoreOptions = NO_STORES,
    as_json: common.Json = False,
    use: common.Use = None,
    python: common.Python = None,
) -> None:
    """Show a variant's steps, and why each would run. Needs neither Docker nor Dagger."""
    from kiln.commands.plan import forecast
    from kiln.commands.request import request_for
    from kiln.stack.load import load

    loaded = load(stack, source, use or (), variant, platform, python)
    request = request_for(loaded, gpu_archs, target, version, with_changes=False)
    found = common.run(lambda: forecast(loaded, request, **vars(stores)), "")
    for warning in found.warnings:
        common.say(f"warning: {warning}")
    document = {"steps": [*map(asdict, found.steps)], "skipped": found.skipped}
    print(json.dumps(document, indent=2) if as_json else found)

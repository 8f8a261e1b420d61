"""kiln plan"""

import json
from pathlib import Path

from kiln.cli import common


def plan(
    variant: common.Variant,
    stack: common.Stack = None,
    source: common.Source = Path(),
    gpu_archs: common.GpuArchs = None,
    platform: common.Platform = None,
    target: common.Target = None,
    version: common.Version = None,
    store: common.Store = None,
    read_stores: common.ReadStores = None,
    image_store: common.ImageStore = None,
    read_image_stores: common.ReadImageStores = None,
    as_json: common.Json = False,
    use: common.Use = None,
) -> None:
    """Show a variant's steps, and why each would run. Needs no engine."""
    from kiln.machine.checkout import revision_of
    from kiln.machine.state import HostState, open_stores
    from kiln.machine.stored import stored_images
    from kiln.plan.pending import pending
    from kiln.plan.planner import Request, make_plan
    from kiln.report.reasons import reasons
    from kiln.report.units import duration
    from kiln.stack.load import load
    from kiln.stack.lock import describe, read_locks
    from kiln.store import history

    loaded = load(stack, source, use or (), variant, platform)
    revision = revision_of(loaded, version, with_changes=False)
    request = Request(variant, gpu_archs, platform, target, revision=revision)
    made = make_plan(loaded, read_locks(loaded), request, HostState.load().stand_in_references())
    stores = open_stores(store, read_stores)
    images: list[str] = []
    if image_store or read_image_stores:
        others = read_image_stores or []
        images = common.run(lambda: stored_images(made, image_store, others, common.say))
    todo = pending(made, lambda step: step.name in images or stores.record(step.key) is not None)
    past = history.read(stores, made)
    why = {name: reasons(made.steps[name], past.get(name)) for name in todo}
    seconds = {name: past[name].seconds for name in past}
    if made.unlocked:
        more = f"; and {len(made.unlocked) - 3} more" if len(made.unlocked) > 3 else ""
        lacking = describe(made.unlocked[:3]) + more
        common.say(f"warning: keys will change once `kiln lock` pins {lacking}")
    if as_json:
        steps = [
            {"name": name, "key": step.key, "needs": step.needs, "cached": name not in todo}
            | {"reasons": why.get(name, []), "last_seconds": seconds.get(name)}
            for name, step in made.steps.items()
        ]
        print(json.dumps({"steps": steps, "skipped": made.skipped}, indent=2))
        return
    print("\n".join([str(made), *made.skips]))
    for name, step in made.steps.items():
        took = f" (last took {duration(last)})" if (last := seconds.get(name)) else ""
        state = ", ".join(why[name]) + took if name in todo else "cached"
        print(f"  {step.key[:12]}  {name}: {state}")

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
    store: common.Store = None,
    as_json: common.Json = False,
) -> None:
    """Show a variant's steps, and which of them would run. Needs no engine and no network."""
    from kiln.machine.state import HostState, open_store
    from kiln.plan.pending import pending
    from kiln.plan.planner import Request, make_plan
    from kiln.stack.load import load
    from kiln.stack.lock import describe, read_locks

    loaded = load(stack, source)
    request = Request(variant, gpu_archs, platform, target)
    made = make_plan(loaded, read_locks(loaded), request, HostState.load().stand_in_references())
    opened = open_store(store)
    todo = pending(made, lambda step: opened.holds(step.key))
    if made.unlocked:
        common.say(f"warning: keys will change once `kiln lock` pins {describe(made.unlocked)}")
    if as_json:
        steps = [
            {"name": name, "key": step.key, "needs": step.needs, "cached": name not in todo}
            for name, step in made.steps.items()
        ]
        print(json.dumps({"steps": steps}, indent=2))
        return
    print(made)
    width = max(map(len, made.steps), default=0)
    for name, step in made.steps.items():
        needs = f"needs {', '.join(step.needs)}" if step.needs else ""
        state = "to build" if name in todo else "cached"
        print(f"  {name:<{width}}  {step.key[:12]}  {state:<8}  {needs}".rstrip())

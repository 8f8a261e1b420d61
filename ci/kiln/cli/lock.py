"""kiln lock"""

from pathlib import Path

from kiln.cli import common


def lock(
    stack: common.Stack = None, source: common.Source = Path(), as_json: common.Json = False
) -> None:
    """Pin the images, git refs, releases and Python packages that the lock lacks."""
    from kiln.machine.mirrors import host_settings
    from kiln.machine.wiring import host_fetcher
    from kiln.plan.locking import lock_stack
    from kiln.stack.document import shown
    from kiln.stack.load import load

    loaded = load(stack, source)
    pins = common.run(lambda: lock_stack(loaded, host_fetcher(host_settings()), common.say))
    print(pins.model_dump_json(indent=2) if as_json else f"Wrote {shown(loaded.lock_file)}")

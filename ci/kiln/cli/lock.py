"""kiln lock"""

import json
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError, KilnError


def lock(
    stack: common.Stack = None,
    source: common.Source = Path(),
    as_json: common.Json = False,
    use: common.Use = None,
    update: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME]", help="Update the pins of this step or image. Without a name, all."
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Write nothing. Fail if a pin is missing, or a ref, tag or release has changed.",
        ),
    ] = False,
) -> None:
    """Pin the images, git refs, releases and Python packages that the lock lacks."""
    from kiln.host.environment import host_fetcher
    from kiln.host.mirrors import host_settings
    from kiln.lock import drift, lock_stack
    from kiln.stack.document import shown
    from kiln.stack.load import load

    if check and update:
        raise InputError("--check writes nothing, so it cannot --update", "Leave out one.")
    loaded, fetcher = load(stack, source, use or ()), host_fetcher(host_settings())
    file = shown(loaded.lock_file)
    if not check:
        pins = common.run(lambda: lock_stack(loaded, fetcher, common.say, update or ()))
        print(pins.model_dump_json(indent=2) if as_json else f"Wrote {file}")
        return
    found = common.run(lambda: drift(loaded, fetcher))
    if as_json or not found:
        print(json.dumps({"drift": found}, indent=2) if as_json else f"{file} is up to date")
    if found:
        raise KilnError(
            "\n    ".join([f"{file} is out of date:", *found]),
            "`kiln lock` adds missing pins, and `kiln lock --update NAME` moves a pin.",
        )

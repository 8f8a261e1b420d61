"""kiln store"""

import json
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError, KilnError

if TYPE_CHECKING:
    from kiln.store.history import Item

app = typer.Typer(no_args_is_help=True, help="List, verify and clean up the entries of a store.")


@app.command()
def ls(store: common.Store = None, as_json: common.Json = False) -> None:
    """List the store's entries."""
    from kiln.host.environment import open_stores
    from kiln.store import history

    _print(list(history.items(open_stores(store).own)), as_json)


@app.command()
def verify(
    store: common.Store = None,
    repair: Annotated[bool, typer.Option("--repair", help="Remove the damaged entries.")] = False,
    as_json: common.Json = False,
) -> None:
    """Hash every file, and list the damaged entries. Exits 1 if any is left."""
    from kiln.host.engines import work_folder
    from kiln.host.environment import open_stores
    from kiln.store import history

    opened = open_stores(store).own
    with work_folder() as work:
        items = list(history.items(opened, verify_in=work))
    damaged = [item for item in items if item.problem]
    _print(damaged, as_json)
    if damaged and not repair:
        raise KilnError(
            f"{len(damaged)} of {len(items)} entries are damaged", "Remove them with --repair."
        )
    for item in damaged:
        opened.discard(item.key)
    common.say(f"{len(items) - len(damaged)} entries are intact, and {len(damaged)} were removed.")


@app.command()
def gc(
    store: common.Store = None,
    days: Annotated[
        int, typer.Option(min=0, max=36500, help="Keep entries used within this many days.")
    ] = 30,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Remove old entries and abandoned uploads. The latest build of each variant stays."""
    from kiln.host.environment import open_stores
    from kiln.store import history

    old, size = history.collect(open_stores(store).own, timedelta(days=days), delete=not dry_run)
    _print(old, as_json)
    common.say(
        f"{'Would remove' if dry_run else 'Removed'} {len(old)} entries, {size / 1e6:.0f} MB."
    )


@app.command()
def rm(
    key: Annotated[str, typer.Argument(help="An entry's key, or the start of it.")],
    store: common.Store = None,
    dry_run: common.DryRun = False,
) -> None:
    """Remove one entry, so that the next build makes it again."""
    from kiln.host.environment import open_stores
    from kiln.store import history

    opened = open_stores(store).own
    matches = [each for each in opened.keys() if key and each.startswith(key)]  # noqa: SIM118
    if len(matches) != 1:
        raise InputError(
            f'{len(matches)} keys in {opened.location} start with "{key}"',
            "Take one from `kiln plan` or `kiln store ls`.",
        )
    if not dry_run:
        history.remove(opened, matches[0])
    common.say(f"{'Would remove' if dry_run else 'Removed'} {matches[0]}")


def _print(items: "list[Item]", as_json: bool) -> None:
    if as_json:
        shown = {"step", "builder", "created", "seconds", "size"}
        entries = [
            {"key": item.key, "problem": item.problem}
            | (item.record.model_dump(mode="json", include=shown) if item.record else {})
            for item in items
        ]
        print(json.dumps({"entries": entries}, indent=2))
        return
    for item in items:
        if record := item.record:
            size = f"{record.size / 1e6:.1f} MB"
            print(f"{item.key[:12]}  {record.created:%Y-%m-%d %H:%M}  {size:>11}  {record.step}")
        else:
            print(item.problem)

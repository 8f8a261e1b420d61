"""The commands for this machine and its store: `doctor`, `disk`, `host` and `store`."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from kiln.cli import common
from kiln.commands import options
from kiln.errors import InputError, KilnError
from kiln.host.environment import open_stores

if TYPE_CHECKING:
    from kiln.store.history import Item
    from kiln.store.protocol import Record


def doctor(as_json: common.Json = False) -> None:
    """Say what this machine lacks for a build, and how to get it. Exits 1 if nothing can build."""
    from kiln.host.setup import can_build, examine

    findings = examine()
    ready = can_build(findings)
    if as_json:
        print(json.dumps({"ready": ready, "checks": [*map(asdict, findings)]}, indent=2))
    else:
        for finding in findings:
            print(f"{'ok' if finding.ok else 'missing':<9}{finding.name}: {finding.detail}")
            if finding.next_step:
                print(f"{'':<9}{finding.next_step}")
        print("This machine can build." if ready else "This machine cannot build yet.")
    raise typer.Exit(0 if ready else 1)


def disk(
    projects: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROJECT...]", help="A stack's name.  [default: every project]"),
    ] = None,
    free: Annotated[
        bool, typer.Option("--free", help="Remove what only these projects use.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="With --free: every project, and what they share.")
    ] = False,
    store: options.Store = None,
    builder: Annotated[
        str,
        typer.Option(metavar="bake[:NAME]", help="The Buildx builder whose cache to include."),
    ] = "bake",
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Show what kiln holds on this machine's disk, by project, or free it."""
    from kiln.host.builders import parse_builder
    from kiln.host.disk import usage
    from kiln.report.text import size

    kind, name = parse_builder(builder)
    if kind != "bake":
        raise InputError("Dagger's cache cannot be listed by project", "Name a Buildx builder.")
    if projects and everything:
        raise InputError("--all is for every project", "Leave out --all, or the names.")
    if free and not (projects or everything):
        raise InputError("--free needs to know what to free", "Name projects, or pass --all.")
    found = usage(projects or (), str(store or ""), name, free=free, dry_run=dry_run)
    common.show(found, as_json)
    for note in found.notes:
        common.say(f"note: {note}")
    if found.freed is None:
        held = size(sum(row.size for row in found.rows))
        common.say(f"That is {held}. To free a project's share: kiln disk --free PROJECT")
    else:
        common.say(f"{'Would free' if dry_run else 'Freed'} {size(found.freed)}.")


def up(
    platforms: Annotated[
        list[str] | None,
        typer.Option("--platform", metavar="OS/ARCH", help="Set up emulation of this platform."),
    ] = None,
) -> None:
    """Start a local registry. Also start Docker and bootstrap a base image, if they are missing."""
    from kiln.host import setup

    setup.up(common.say, platforms or ())


def down() -> None:
    """Stop everything that `up` started. Images and caches stay on disk."""
    from kiln.host import setup

    setup.down(common.say)


def env() -> None:
    """Print the variables that point docker to kiln's private engine: eval "$(kiln host env)"."""
    from kiln.host import setup

    for name, value in setup.shell_env().items():
        print(f"export {name}={shlex.quote(value)}")


def dagger_env() -> None:
    """Print this machine's mirrors as defaults for `dagger call`: kiln host dagger-env > .env"""
    from kiln.host import setup

    for name, value in setup.dagger_defaults().items():
        print(f"{name}={shlex.quote(value)}")


def ls(store: options.Store = None, as_json: common.Json = False) -> None:
    """List the store's entries."""
    from kiln.store import history

    opened = open_stores(store).own
    items = list(history.items(opened))
    _print(items, as_json, history.variants_of(opened, items))


def verify(
    store: options.Store = None,
    repair: Annotated[bool, typer.Option("--repair", help="Remove the damaged entries.")] = False,
    as_json: common.Json = False,
) -> None:
    """Hash every file, and list the damaged entries. Exits 1 if any is left."""
    from kiln.host.engines import work_folder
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


def gc(
    store: options.Store = None,
    days: Annotated[
        int, typer.Option(min=0, max=36500, help="Keep entries used within this many days.")
    ] = 30,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Remove old entries and abandoned uploads. The latest build of each variant stays."""
    from kiln.store import history

    old, size = history.collect(open_stores(store).own, timedelta(days=days), delete=not dry_run)
    _print(old, as_json)
    common.say(
        f"{'Would remove' if dry_run else 'Removed'} {len(old)} entries, {size / 1e6:.0f} MB."
    )


def rm(
    key: Annotated[str, typer.Argument(help="An entry's key, or the start of it.")],
    store: options.Store = None,
    dry_run: common.DryRun = False,
) -> None:
    """Remove one entry, so that the next build makes it again."""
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


def _print(
    items: "list[Item]", as_json: bool, variants: Mapping[str, set[tuple[str, str]]] | None = None
) -> None:
    """`variants` has the projects and variants of entries whose records may name none."""

    def whose(key: str, record: "Record") -> dict[str, str | None]:
        project, variant = record.project, record.variant
        if project is None and variants and variants[key]:
            project, variant = min(variants[key])
        return {"project": project, "variant": variant, "version": record.version}

    if as_json:
        shown = {"step", "builder", "created", "seconds", "size"}
        entries = [
            {"key": item.key, "problem": item.problem}
            | (item.record.model_dump(mode="json", include=shown) if item.record else {})
            | (whose(item.key, item.record) if item.record else {})
            for item in items
        ]
        print(json.dumps({"entries": entries}, indent=2))
        return
    for item in items:
        if record := item.record:
            size = f"{record.size / 1e6:.1f} MB"
            line = (
                f"{item.key[:12]}  {record.created:%Y-%m-%d %H:%M}  {size:>11}  {record.step:<20}"
            )
            print(line, *filter(None, whose(item.key, record).values()), sep="  ")
        else:
            print(item.problem)

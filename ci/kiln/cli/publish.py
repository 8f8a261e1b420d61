"""kiln publish"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError
from kiln.release.channel import Channel

app = typer.Typer(no_args_is_help=True, help="Publish a build's wheels.")

Engine = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The project that users install.  [default: the engine]"),
]


@app.command()
def wheels(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A build's output, or any wheels.")],
    to: Annotated[
        str | None, typer.Option(metavar="DIR_OR_S3", help="[default: the stack's release.index]")
    ] = None,
    variant: Annotated[str | None, typer.Option(help="[default: the receipt's]")] = None,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="[default: the receipt's]")
    ] = None,
    channel: Annotated[
        Channel | None,
        typer.Option(
            metavar="nightly|release", help="Move this channel too, once every platform is there."
        ),
    ] = None,
    tag: common.GitTag = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Where users reach the index.")
    ] = None,
    platforms: Annotated[
        list[str] | None,
        typer.Option(
            "--expect", metavar="OS/ARCH", help="A platform to wait for.  [default: the receipt's]"
        ),
    ] = None,
    default: Annotated[
        bool, typer.Option("--default", help="Show it at the top of each view too.")
    ] = False,
    engine: Engine = None,
    rehearse: Annotated[bool, typer.Option(help="Try the install command with pip and uv.")] = True,
    stack: common.Stack = None,
    source: common.Source = Path(),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Add wheels to a static index, and print the command that installs them."""
    import os

    from kiln.index.offer import Offer
    from kiln.index.publishing import Order, publish
    from kiln.index.rehearsal import Rehearsal
    from kiln.index.shelf import open_shelf
    from kiln.machine.checkout import tags_of
    from kiln.machine.mirrors import host_settings
    from kiln.release.channel import refuse_pull_request
    from kiln.stack.load import load

    if channel:
        refuse_pull_request(os.environ, f"move the {channel} channel")
    offer = Offer.read(folder, engine)
    if stack or not to:
        loaded = load(stack, source, (), variant or offer.variant)
        if not to:
            to, url = loaded.index, url or loaded.stack.release.index_url
        if not offer.receipt:
            platforms = platforms or list(loaded.stack.variants[loaded.variant].platforms)
            default = default or loaded.variant == loaded.stack.default_variant
    if not to:
        raise InputError("there is no index", "Pass --to, or set release.index in the stack.")
    tags = tags_of(source, commit or offer.commit, tag) if channel is Channel.release else ()
    shelf = open_shelf(to)
    order = Order(variant, commit, channel, tags, platforms or (), default, url, dry_run)
    rehearsal = Rehearsal(host_settings(), url or shelf.url) if rehearse else None
    common.show(publish(shelf, offer, order, rehearsal), as_json)


@app.command()
def pypi(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="The default variant's output, for each platform."),
    ],
    tag: common.GitTag = None,
    repository_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="TWINE_REPOSITORY_URL", help="Upload there, not to PyPI."
        ),
    ] = None,
    index_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Its index.  [default: simple/ beside it]")
    ] = None,
    engine: Engine = None,
    source: common.Source = Path(),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Upload the tagged version's engine wheels through twine."""
    import os

    from kiln.index.offer import Offer
    from kiln.machine.checkout import tags_of
    from kiln.machine.mirrors import host_settings
    from kiln.release.channel import refuse_pull_request
    from kiln.release.pypi import Pypi

    refuse_pull_request(os.environ, "upload to PyPI")
    offers = [Offer.read(folder, engine) for folder in folders]
    commits = {offer.commit for offer in offers}
    if len(commits) > 1:
        raise InputError("these outputs were built from different commits", "Build them from one.")
    tags = tags_of(source, commits.pop(), tag)
    target = Pypi(host_settings(), repository_url, index_url)
    common.show(target.publish(offers, tags, dry_run=dry_run), as_json)

"""kiln publish"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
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
    from kiln.local.publish import publish_wheels
    from kiln.release.index.publishing import PublishOptions

    options = PublishOptions(variant, commit, channel, (), platforms or (), default, url, dry_run)
    published = publish_wheels(
        folder, to, options, stack=stack, source=source, tag=tag, engine=engine, rehearse=rehearse
    )
    common.show(published, as_json)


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
    from kiln.local.publish import publish_pypi

    uploaded = publish_pypi(
        folders,
        source=source,
        tag=tag,
        engine=engine,
        repository_url=repository_url,
        index_url=index_url,
        dry_run=dry_run,
    )
    common.show(uploaded, as_json)

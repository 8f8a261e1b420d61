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
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A build's output folder, or any folder of wheels."),
    ],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="DIR_OR_S3",
            help="The index to publish to.  [default: the stack's release.index]",
        ),
    ] = None,
    variant: Annotated[
        str | None, typer.Option(help="The wheels' variant.  [default: the receipt's]")
    ] = None,
    commit: Annotated[
        str | None,
        typer.Option(metavar="SHA", help="The wheels' commit.  [default: the receipt's]"),
    ] = None,
    channel: Annotated[
        Channel | None,
        typer.Option(
            metavar="nightly|release",
            help="Also move this channel, once every platform is published.",
        ),
    ] = None,
    tag: common.GitTag = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The address at which users reach the index."),
    ] = None,
    platforms: Annotated[
        list[str] | None,
        typer.Option(
            "--expect", metavar="OS/ARCH", help="A platform to wait for.  [default: the receipt's]"
        ),
    ] = None,
    default: Annotated[
        bool,
        typer.Option(
            "--default",
            help="Treat this as the default variant, which is also served without its name.",
        ),
    ] = False,
    engine: Engine = None,
    rehearse: Annotated[
        bool, typer.Option(help="Test the install command with pip and uv before moving a channel.")
    ] = True,
    stack: common.Stack = None,
    source: common.Source = Path(),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
    allow_older: Annotated[
        bool, typer.Option("--allow-older", help="Publish a nightly that sorts below the release.")
    ] = False,
    allow_dropped_kernels: common.AllowDroppedKernels = False,
) -> None:
    """Add wheels to a static index, and print the command that installs them."""
    from kiln.commands.publish import publish_wheels
    from kiln.release.index.publish import PublishOptions
    from kiln.release.kernel_loss import AllowedKernelLoss

    options = PublishOptions(
        variant,
        commit,
        channel,
        (),
        platforms or (),
        default,
        url,
        dry_run,
        allow_older,
        AllowedKernelLoss(everything=allow_dropped_kernels),
    )
    published = publish_wheels(
        folder, to, options, stack=stack, source=source, tag=tag, engine=engine, rehearse=rehearse
    )
    common.show(published, as_json)


@app.command()
def pypi(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR...", help="The default variant's output folders, one for each platform."
        ),
    ],
    tag: common.GitTag = None,
    repository_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="TWINE_REPOSITORY_URL",
            help="Upload to this server instead of PyPI.",
        ),
    ] = None,
    index_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The package index of the server to upload to.  "
            "[default: simple/ next to the upload address]",
        ),
    ] = None,
    engine: Engine = None,
    source: common.Source = Path(),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Upload the tagged version's engine wheels through twine."""
    from kiln.commands.publish import publish_pypi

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

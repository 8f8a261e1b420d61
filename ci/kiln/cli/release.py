"""The commands that release builds: `manifest`, `promote`, `prune` and `publish`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.cli.common import Project
from kiln.commands import options
from kiln.release.channel import Channel

Variants = Annotated[
    list[str] | None,
    typer.Argument(metavar="[VARIANT]...", help="The variants to handle.  [default: all]"),
]
Commit = Annotated[
    str | None,
    typer.Option(
        metavar="SHA", help="The commit whose staged images to use.  [default: the checkout's HEAD]"
    ),
]
GitTag = Annotated[
    str | None,
    typer.Option("--tag", metavar="TAG", help="The release's git tag.  [default: the commit's]"),
]
Repositories = Annotated[
    list[str] | None,
    typer.Option(
        "--to",
        metavar="REPO",
        help="A public repository.  [default: the stack's release.repositories]",
    ),
]
AllowDroppedKernels = Annotated[
    bool,
    typer.Option(
        "--allow-dropped-kernels", help="Release even if a GPU has fewer kernels than last time."
    ),
]
Engine = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The project that users install.  [default: the engine]"),
]


def manifest(
    project: Project,
    variants: Variants = None,
    commit: Commit = None,
    if_ready: Annotated[
        bool,
        typer.Option(
            "--if-ready", help="Skip a variant that lacks a platform, instead of failing."
        ),
    ] = False,
    add: Annotated[
        list[str] | None,
        typer.Option(
            metavar="IMAGE",
            help="First stage this runtime image, such as one that plain Bake pushed.",
        ),
    ] = None,
    add_base: Annotated[
        list[str] | None, typer.Option(metavar="IMAGE", help="First stage this base image.")
    ] = None,
    version: options.Version = None,
    staging: options.Staging = None,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Join a commit's staged platforms under one tag for each variant."""
    from kiln.commands import release

    job = partial(
        release.manifest,
        project.host(),
        variants or (),
        commit=commit,
        staging=staging,
        add=add or (),
        add_base=add_base or (),
        version=version,
        if_ready=if_ready,
        dry_run=dry_run,
    )
    common.show(common.run(job, common.RESUME), as_json)


def promote(
    channel: Annotated[
        Channel,
        typer.Option(metavar="nightly|release", help="The channel whose tags the images get."),
    ],
    project: Project,
    variants: Variants = None,
    commit: Commit = None,
    tag: GitTag = None,
    rollback: Annotated[
        bool,
        typer.Option(
            "--rollback",
            help="Move the aliases back to --commit or --tag, or else to the previous build.",
        ),
    ] = False,
    staging: options.Staging = None,
    to: Repositories = None,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
    sign: options.Sign = None,
    allow_dropped_kernels: AllowDroppedKernels = False,
) -> None:
    """Give a commit's staged images their public names, and move the aliases forward."""
    from kiln.commands import release

    job = partial(
        release.promote,
        project.host(),
        variants or (),
        channel,
        commit=commit,
        tag=tag,
        rollback=rollback,
        staging=staging,
        to=to or (),
        sign=sign,
        dry_run=dry_run,
        allow_dropped_kernels=allow_dropped_kernels,
    )
    common.show(common.run(job, common.RESUME), as_json)


def prune(
    project: Project,
    variants: Variants = None,
    keep: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="How many nightlies of each variant to keep.  "
            "[default: the stack's release.keep, or 14]",
        ),
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="SHA", help="Also keep this commit's nightly.")
    ] = None,
    index: Annotated[
        str | None,
        typer.Option(metavar="DIR_OR_S3", help="Prune this wheel index instead of the stack's."),
    ] = None,
    to: Repositories = None,
    staging: options.Staging = None,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Delete the images and wheels of old nightlies."""
    from kiln.commands import release

    job = partial(
        release.prune,
        project.host(),
        variants or (),
        keep=keep,
        pin=pin or (),
        index=index,
        to=to or (),
        staging=staging,
        dry_run=dry_run,
    )
    common.show(common.run(job, common.RESUME), as_json)


def wheels(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A build's output folder, or any folder of wheels."),
    ],
    project: Project,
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
    tag: GitTag = None,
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
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
    allow_older: Annotated[
        bool, typer.Option("--allow-older", help="Publish a nightly that sorts below the release.")
    ] = False,
    allow_dropped_kernels: AllowDroppedKernels = False,
) -> None:
    """Add wheels to a static index, and print the command that installs them."""
    from kiln.commands.release import publish_wheels
    from kiln.release.index.publish import PublishOptions
    from kiln.release.kernel_loss import AllowedKernelLoss

    wanted = PublishOptions(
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
        project.host(), folder, to, wanted, tag=tag, engine=engine, rehearse=rehearse
    )
    common.show(published, as_json)


def pypi(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR...", help="The default variant's output folders, one for each platform."
        ),
    ],
    tag: GitTag = None,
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
    source: options.Source = Path(),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Upload the tagged version's engine wheels and sdist through twine."""
    from kiln.commands.release import publish_pypi

    uploaded = publish_pypi(
        Project(source=source).host(),
        folders,
        tag=tag,
        engine=engine,
        repository_url=repository_url,
        index_url=index_url,
        dry_run=dry_run,
    )
    common.show(uploaded, as_json)

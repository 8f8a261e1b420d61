"""The options that commands share, and how a command runs async code."""

import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from kiln.errors import InputError, KilnError

T = TypeVar("T")
RESUME = "Run the same command again to finish."


class BuilderName(StrEnum):
    dagger = "dagger"
    bake = "bake"


def _variants(context: typer.Context) -> list[str]:
    """For the shell's completion, which must never fail."""
    from kiln.stack.load import load

    with suppress(KilnError, OSError):
        given = context.params
        return list(load(given.get("stack"), Path(given.get("source") or ".")).stack.variants)
    return []


Builder = Annotated[
    str | None,
    typer.Option(
        metavar="bake[:NAME]|dagger[:ADDRESS]",
        autocompletion=lambda: [name.value for name in BuilderName],
        help="With a Buildx builder's name, or a remote engine's address.  "
        "[default: Dagger where an engine answers, else Bake]",
    ),
]
LayerCache = Annotated[
    str | None,
    typer.Option(
        metavar="REPO", envvar="KILN_LAYER_CACHE", help="Keep Bake's layers there, by branch."
    ),
]
Annotate = Annotated[bool, typer.Option(help="Post the summary, if this is Buildkite or GitHub.")]
Secrets = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME[=FILE]", help="A secret, from the variable NAME or from a file."),
]
Sccache = Annotated[
    str | None,
    typer.Option(
        metavar="S3",
        envvar="KILN_SCCACHE",
        help="Keep sccache's cache there, and not in the builder.",
    ),
]
Sign = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Sign the images with this cosign key."),
]
ImagePlatform = Annotated[
    str | None,
    typer.Option(metavar="OS/ARCH", help="Of an image that has several.  [default: linux/amd64]"),
]
Variant = Annotated[
    str,
    typer.Argument(
        help="A variant of the stack, such as rocm, cuda or cpu.", autocompletion=_variants
    ),
]
OnlyVariant = Annotated[
    str | None,
    typer.Argument(help="[default: the stack's default or only one]", autocompletion=_variants),
]
Stack = Annotated[
    str | None,
    typer.Option(
        metavar="FILE_OR_NAME", help="A stack file, or a shipped stack.  [default: kiln.yaml]"
    ),
]
Source = Annotated[
    Path,
    typer.Option(
        metavar="DIR", help="The project's folder: --stack and a shipped stack's paths start there."
    ),
]
Use = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[=SOURCE]",
        help="Turn an optional component on, or switch one or the engine to ref:REF, path:DIR, "
        "git:URL#REF, url:ARCHIVE, sdist:NAME==VERSION or wheel:NAME==VERSION@INDEX.",
    ),
]
GpuArchs = Annotated[
    str | None,
    typer.Option(
        metavar="LIST", help='Instead of the stack\'s: "gfx90a;gfx942" or "8.0 9.0a+PTX".'
    ),
]
Platform = Annotated[
    str | None,
    typer.Option(metavar="OS/ARCH", help="One of the variant's platforms.  [default: its first]"),
]
Target = Annotated[
    str | None,
    typer.Option(metavar="STEP", help="Stop at base, at wheels (no images), or at any step."),
]
Version = Annotated[
    str | None,
    typer.Option("--version", metavar="VERSION", help="The engine's.  [default: from git's tags]"),
]
Store = Annotated[
    str | None,
    typer.Option(
        metavar="DIR_OR_S3",
        envvar="KILN_STORE",
        help="Where outputs are kept.  [default: the user's cache folder]",
    ),
]
ReadStores = Annotated[
    list[str] | None,
    typer.Option("--read-store", metavar="DIR_OR_S3", help="A further store, which is only read."),
]
ImageStore = Annotated[
    str | None,
    typer.Option(
        metavar="REPO",
        envvar="KILN_IMAGE_STORE",
        help="A repository in which the toolchain and the other images are kept.",
    ),
]
ReadImageStores = Annotated[
    list[str] | None,
    typer.Option("--read-image-store", metavar="REPO", help="A further one, which is only read."),
]
Jobs = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Compilers at once in a step.  [default: the CPUs]"),
]
Locked = Annotated[
    bool, typer.Option("--locked", help="Refuse a stack that the lock does not cover.")
]
Variants = Annotated[
    list[str] | None, typer.Argument(metavar="[VARIANT]...", help="[default: all of the stack's]")
]
Commit = Annotated[str | None, typer.Option(metavar="SHA", help="[default: the checkout's HEAD]")]
GitTag = Annotated[
    str | None,
    typer.Option("--tag", metavar="TAG", help="The release's git tag.  [default: the commit's]"),
]
Repositories = Annotated[
    list[str] | None,
    typer.Option("--to", metavar="REPO", help="Instead of the stack's release.repositories."),
]
Staging = Annotated[
    str | None, typer.Option(metavar="REPO", help="Instead of the stack's release.staging.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


def read_secrets(arguments: list[str] | None) -> dict[str, str]:
    return dict(map(_read_secret, arguments or []))


def _read_secret(argument: str) -> tuple[str, str]:
    name, from_file, file = argument.partition("=")
    # The argument is never quoted back: by mistake, it may hold the value itself.
    try:
        return name, Path(file).read_text().removesuffix("\n") if from_file else os.environ[name]
    except (KeyError, OSError, UnicodeDecodeError):
        problem = "its file cannot be read as text" if from_file else "no such variable is set"
        raise InputError(
            f"--secret {name}: {problem}",
            "Write --secret NAME to pass a variable, or --secret NAME=FILE to pass a file.",
        ) from None


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(outcome: Any, as_json: bool) -> None:
    """Print a dataclass, as JSON or in its own words."""
    print(json.dumps(asdict(outcome), indent=2) + "\n" if as_json else outcome, end="")


def run(
    job: Callable[[], Awaitable[T]],
    if_stopped: str = "Finished steps are in the store, and no output was written.",
) -> T:
    """Run a job. Ctrl-C and SIGTERM cancel it, and kiln exits once it has cleaned up."""
    import anyio
    import anyio.abc

    received: list[int] = []

    async def watch(scope: anyio.CancelScope, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            async for number in signals:
                received.append(number)
                scope.cancel()

    async def supervised() -> list[T]:
        outcome = []
        async with anyio.create_task_group() as tasks:
            with anyio.CancelScope() as scope:
                await tasks.start(watch, scope)
                outcome.append(await job())
            tasks.cancel_scope.cancel()
        return outcome

    try:
        outcome = anyio.run(supervised)
    except Exception:
        # A terminal interrupts the builder's process too, which then looks like a failed step.
        if not received:
            raise
        outcome = []
    if not outcome:
        say(f"Interrupted. {if_stopped}")
        raise typer.Exit(128 + received[0])
    return outcome[0]

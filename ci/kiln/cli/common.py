"""The options that commands share, and how a command runs async code."""

import json
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from kiln.errors import InputError, KilnError

T = TypeVar("T")

_SECONDS_TO_STOP = 8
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
        help="The builder to use, with an optional Buildx builder name or Dagger engine "
        "address.  "
        "[default: Dagger if it is running, else Bake]",
    ),
]
LayerCache = Annotated[
    str | None,
    typer.Option(
        metavar="REPO",
        envvar="KILN_LAYER_CACHE",
        help="A repository for Bake's layer caches, one for each branch.",
    ),
]
Annotate = Annotated[
    bool, typer.Option(help="On Buildkite or GitHub, post the summary to the build's page.")
]
Secrets = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[=FILE]", help="Pass a secret, from the variable NAME or from a file."
    ),
]
Sccache = Annotated[
    str | None,
    typer.Option(
        metavar="S3",
        envvar="KILN_SCCACHE",
        help="Keep sccache's cache at this S3 address, instead of in the builder.",
    ),
]
Sign = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Sign the images with this cosign key."),
]
ImagePlatform = Annotated[
    str | None,
    typer.Option(
        metavar="OS/ARCH",
        help="The platform to take from a multi-arch image.  [default: linux/amd64]",
    ),
]
Variant = Annotated[
    str,
    typer.Argument(
        help="A variant of the stack, such as rocm, cuda or cpu.", autocompletion=_variants
    ),
]
OnlyVariant = Annotated[
    str | None,
    typer.Argument(
        help="The variant to use.  [default: the stack's default variant, or its only one]",
        autocompletion=_variants,
    ),
]
Stack = Annotated[
    str | None,
    typer.Option(
        metavar="FILE_OR_NAME",
        help="A stack file, or the name of a shipped stack.  [default: kiln.yaml]",
    ),
]
Source = Annotated[
    Path,
    typer.Option(
        metavar="DIR",
        help="The project's folder. --stack and a shipped stack's paths are relative to it.",
    ),
]
Use = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[=SOURCE]",
        help="Turn on an optional component, or switch the source of a component or the "
        "engine. SOURCE is ref:REF, path:DIR, git:URL#REF, url:ARCHIVE, "
        "sdist:NAME==VERSION or wheel:NAME==VERSION@INDEX. `prebuilt` or `prebuilt@INDEX` takes "
        "every base as a wheel, at the version that the engine asks for.",
    ),
]
GpuArchs = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help='The GPU architectures to compile for, such as "gfx90a;gfx942" or "8.0 '
        '9.0a+PTX".  '
        "[default: the variant's]",
    ),
]
Platform = Annotated[
    str | None,
    typer.Option(
        metavar="OS/ARCH", help="The platform to build for.  [default: the variant's first]"
    ),
]
Python = Annotated[
    str | None,
    typer.Option(
        metavar="3.N",
        help="One of the variant's Pythons.  [default: its first; a build adds the others' wheels]",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        metavar="STEP",
        help='Build only this step and what it needs. "wheels" builds the wheels and no image.',
    ),
]
Version = Annotated[
    str | None,
    typer.Option(
        "--version", metavar="VERSION", help="The engine's version.  [default: from git's tags]"
    ),
]
Store = Annotated[
    str | None,
    typer.Option(
        metavar="DIR_OR_S3",
        envvar="KILN_STORE",
        help="The store, which caches each step's output.  [default: the user's cache folder]",
    ),
]
ReadStores = Annotated[
    list[str] | None,
    typer.Option(
        "--read-store",
        metavar="DIR_OR_S3",
        help="Also read from this store, but never write to it.",
    ),
]
ImageStore = Annotated[
    str | None,
    typer.Option(
        metavar="REPO",
        envvar="KILN_IMAGE_STORE",
        help="A repository that caches the toolchain and the other images.",
    ),
]
ReadImageStores = Annotated[
    list[str] | None,
    typer.Option(
        "--read-image-store",
        metavar="REPO",
        help="Also read from this image store, but never write to it.",
    ),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="The most compiler jobs that a step may run.  [default: the number of CPUs]",
    ),
]
Locked = Annotated[
    bool, typer.Option("--locked", help="Fail if the lock lacks a pin, instead of adding it.")
]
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
Staging = Annotated[
    str | None,
    typer.Option(
        metavar="REPO", help="The staging repository.  [default: the stack's release.staging]"
    ),
]
AllowDroppedKernels = Annotated[
    bool,
    typer.Option(
        "--allow-dropped-kernels", help="Release even if a GPU has fewer kernels than last time."
    ),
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

    def leave() -> None:
        """A thread that cannot be cancelled holds the job up. Kiln's watchers clean up for it."""
        show_cursor = "\x1b[?25h\n" if sys.stderr.isatty() else ""
        say(f"{show_cursor}Interrupted. {if_stopped}")
        os._exit(128 + received[0])

    deadline = threading.Timer(_SECONDS_TO_STOP, leave)

    async def watch(scope: anyio.CancelScope, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            async for number in signals:
                received.append(number)
                scope.cancel()
                if len(received) == 1:
                    deadline.start()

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
    finally:
        deadline.cancel()
    if not outcome:
        say(f"Interrupted. {if_stopped}")
        raise typer.Exit(128 + received[0])
    return outcome[0]

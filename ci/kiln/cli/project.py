"""The commands that write a project's own files: `init`, `schema`, `lock` and `pin`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kiln.cli import common
from kiln.cli.common import Project, Selection
from kiln.commands import options
from kiln.errors import InputError


class WithBareUpdate(TyperCommand):
    """`--update` without a name stands for `--update '*'`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = zip(args, [*args[1:], "-"], strict=False)
        words = ["--update=*" if a == "--update" and b.startswith("-") else a for a, b in pairs]
        return super().parse_args(ctx, words)


def init(
    backends: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[rocm|cuda|cpu]...",
            help="The variants to write.  [default: detected from the sources]",
        ),
    ] = None,
    gpu_archs: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help='The GPU architectures to build for, such as "gfx942 9.0".'
        ),
    ] = None,
    source: options.Source = Path(),
    pythons: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            show_default=False,
            help='Build manylinux_2_28 wheels for these Pythons, such as "3.12 3.13".',
        ),
    ] = "",
) -> None:
    """Write a kiln.yaml for the Python project in this folder."""
    from kiln.commands.init import write_stack

    file, chosen = write_stack(Project(source=source).host(), backends or (), gpu_archs, pythons)
    where = f" --source {source}" if source != Path() else ""
    print(f"Wrote {file}. Check {'it' if chosen == ['cpu'] else 'its GPUs'}, and then:")
    print(f"  kiln lock{where}\n  kiln build {chosen[0]}{where}")


def schema() -> None:
    """Print the JSON Schema of a stack file, for editors."""
    from kiln.stack.schema import render

    print(render(), end="")


def lock(
    selection: Annotated[Selection, "stack source use build_args"],
    as_json: common.Json = False,
    update: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME]",
            help="Update this Python package, step, image or archive. Without a name, all.",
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
    from kiln.commands import lock as locking
    from kiln.stack.document import shown

    if check and update:
        raise InputError("--check writes nothing, so it cannot --update", "Leave out one.")
    env, loaded = selection.host(), selection.load(None)
    file = shown(loaded.lock_file)
    if not check:
        pins = common.run(lambda: locking.lock(env, loaded, update or ()))
        print(pins.model_dump_json(indent=2) if as_json else f"Wrote {file}")
        return
    found = common.run(lambda: locking.find_drift(env, loaded))
    if as_json or not found:
        print(json.dumps({"drift": list(found)}, indent=2) if as_json else f"{file} is up to date")
    locking.refuse_drift(loaded, found)


def pin(
    file: Annotated[Path, typer.Argument(metavar="REQUIREMENTS", help="A requirements file.")],
    wheels: Annotated[
        Path, typer.Option(metavar="DIR", help="A build's output folder, or any folder of wheels.")
    ],
    public: Annotated[
        bool, typer.Option("--public", help="Pin the public versions, without their local parts.")
    ] = False,
    release: Annotated[
        bool, typer.Option("--release", help="Fail if a requirement on a direct URL remains.")
    ] = False,
) -> None:
    """Print a requirements file with these wheels pinned, adding any that it lacks."""
    from kiln.wheels import folder, requirements
    from kiln.wheels.pins import Pinner

    pinner = Pinner.of_wheels(
        folder.base_wheels(wheels), lambda text: common.say(f"warning: {text}"), public=public
    )
    print(requirements.pin_with_includes(file, pinner, release=release), end="")

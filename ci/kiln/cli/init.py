"""kiln init and kiln schema"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError, choices

_BACKENDS = ("rocm", "cuda", "cpu")


def init(
    backends: Annotated[
        list[str] | None,
        typer.Argument(metavar="[rocm|cuda|cpu]...", help="[default: what the sources are for]"),
    ] = None,
    gpu_archs: Annotated[
        str | None, typer.Option(metavar="LIST", help='The GPUs to build for: "gfx942 9.0".')
    ] = None,
    source: common.Source = Path(),
) -> None:
    """Write a kiln.yaml for the Python project in this folder."""
    from kiln.adopt.draft import SCHEMA, draft
    from kiln.adopt.survey import survey
    from kiln.files import write_text
    from kiln.machine.wiring import own_folder
    from kiln.stack import archs
    from kiln.stack import schema as stack_schema
    from kiln.stack.load import DEFAULT_STACK, load

    file = source / DEFAULT_STACK
    if file.exists() or file.is_symlink():
        raise InputError(f"{file} exists", "Edit it, or move it away to start again.")
    for name in backends or ():
        if name not in _BACKENDS:
            raise InputError(f'"{name}" is no back end', choices(name, _BACKENDS))
    try:
        by_maker = archs.by_backend(archs.normalise(gpu_archs or ""))
    except ValueError as error:
        raise InputError.of_value("--gpu-archs", error) from None
    found = survey(source.resolve())
    chosen = list(dict.fromkeys([*(backends or by_maker or found.backends), *by_maker]))
    write_text(file, draft(found, chosen, {name: " ".join(own) for name, own in by_maker.items()}))
    try:
        for variant in chosen:
            load(None, source, variant=variant)
    except InputError as error:
        raise InputError(error.cause, f"{error.next_step} The file is there to edit.") from None
    own_folder(inside=source)
    write_text(source / SCHEMA, stack_schema.render())
    for each in found.dependencies:
        if each.url:
            common.say(f"warning: {each.name} is asked for by URL. Add it as a component")
    where = f" --source {source}" if source != Path() else ""
    print(f"Wrote {file}. Check its GPUs, and then:")
    print(f"  kiln lock{where}\n  kiln build {chosen[0]}{where}")


def schema() -> None:
    """Print the JSON Schema of a stack file, for editors."""
    from kiln.stack.schema import render

    print(render(), end="")

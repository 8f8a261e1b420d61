"""`kiln init`: writes the stack that `adopt` drafts, and checks that it loads."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kiln.adopt.draft import SCHEMA, draft
from kiln.adopt.survey import survey
from kiln.binaries import archs
from kiln.errors import InputError, choices
from kiln.files import write_text
from kiln.host.folders import own_folder
from kiln.stack import schema as stack_schema
from kiln.stack.load import DEFAULT_STACK, load

_BACKENDS = ("rocm", "cuda", "cpu")


def write_stack(
    source: Path, backends: Sequence[str], gpu_archs: str | None, say: Callable[[str], None]
) -> tuple[Path, list[str]]:
    """Returns the file and its variants."""
    file = source / DEFAULT_STACK
    if file.exists() or file.is_symlink():
        raise InputError(f"{file} exists", "Edit it, or move it away to start again.")
    for name in backends:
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
            say(f"warning: {each.name} is asked for by URL. Add it as a component")
    return file, chosen

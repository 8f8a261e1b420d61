"""`init`: writes the stack that `kiln.init` drafts for a project, and checks that it loads."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from kiln.binaries import archs
from kiln.commands.environment import Environment
from kiln.errors import InputError, choices, hints
from kiln.files import own_folder, write_text
from kiln.init.cibuildwheel import Cibuildwheel
from kiln.init.draft import SCHEMA, Draft
from kiln.init.survey import survey
from kiln.stack import schema as stack_schema
from kiln.stack.load import DEFAULT_STACK
from kiln.stack.loaded import shipped_definition

_BACKENDS = ("rocm", "cuda", "cpu")


def write_stack(
    env: Environment, backends: Sequence[str], gpu_archs: str | None, pythons: str = ""
) -> tuple[Path, list[str]]:
    """Returns the file and its variants."""
    source, say = env.source, env.say
    file = source / DEFAULT_STACK
    if file.exists() or file.is_symlink():
        raise InputError(f"{hints().path(file)} exists", "Edit it, or move it away to start again.")
    for name in backends:
        if name not in _BACKENDS:
            raise InputError(f'"{name}" is no back end', choices(name, _BACKENDS))
    try:
        by_maker = archs.by_backend(archs.normalise(gpu_archs or ""))
    except ValueError as error:
        raise InputError.of_value("--gpu-archs", error) from None
    versions, known = archs.split(pythons), (shipped_definition("manylinux-cpu") or {})["pythons"]
    for version in {*versions} - {*known}:
        raise InputError(f'--pythons: there is no Python "{version}"', choices(version, known))
    found = survey(source.resolve())

    def other_pythons(first: str = "") -> str:
        if not (fitting := " ".join(filter(found.runs_on, known))):
            return "Give the stack a toolchain of your own with such a Python."
        options = [*(["--gpu-archs", gpu_archs] if gpu_archs else []), "--pythons", fitting]
        return f"Start again with: {first}{hints().init(backends, *options)}"

    if unfit := [version for version in versions if not found.runs_on(version)]:
        raise InputError(
            f"the project requires Python {found.requires_python}, and so not {', '.join(unfit)}",
            other_pythons(),
        )
    chosen = list(dict.fromkeys([*(backends or by_maker or found.backends), *by_maker]))
    listed = {name: " ".join(own) for name, own in by_maker.items()}
    settings = Cibuildwheel.of(found)
    if settings:
        selected = settings.pythons(known, found.runs_on)
        versions = versions or selected
    draft = Draft(found, chosen, listed, versions, settings)
    write_text(file, draft.text())
    try:
        used = {env.load_stack(variant).toolchain.python for variant in chosen}
    except InputError as error:
        raise InputError(error.cause, f"{error.next_step} The file is there to edit.") from None
    own_folder(inside=source)
    write_text(source / SCHEMA, stack_schema.render())
    for each in found.dependencies:
        if each.url:
            say(f"warning: {each.name} is asked for by URL. Add it as a component")
    for note in dict.fromkeys(draft.notes):
        say(f"note: {note}")
    for script in found.gpu.read_epoch:
        say(f"note: kiln sets SOURCE_DATE_EPOCH. See what {script} turns off for that")
    for version in sorted(each for each in used if not found.runs_on(each)):
        advice = other_pythons(f"rm -f {shlex.quote(hints().path(file))} && ")
        say(
            f"warning: the project requires Python {found.requires_python}, and the toolchain has "
            f"{version}. {advice}"
        )
    if versions and "rocm" in chosen:
        say("note: the rocm variant has its toolchain's Python alone")
    return file, chosen

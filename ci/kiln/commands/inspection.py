"""`inspect` and `diff`: describe what was built, and change nothing."""

from pathlib import Path
from typing import TYPE_CHECKING

from kiln.commands.environment import Environment
from kiln.report.inspection import Inspection

if TYPE_CHECKING:
    from kiln.reproduce.diff import Diff


def inspect(path: Path, gpu: str | None = None, require_archs: str | None = None) -> Inspection:
    """Reads the GPU code and the ABI needs of a wheel, a library or a folder."""
    return Inspection.of(path, gpu, require_archs)


def refuse_unfit(found: Inspection, path: Path, gpu: str | None, *, strict: bool) -> None:
    """Raises if the files lack the GPU code that was asked for or, with `strict`, cannot load."""
    found.require_fit(path.name, gpu)
    if strict:
        found.require_loadable()


async def diff(env: Environment, old: str, new: str, platform: str | None = None) -> "Diff":
    """Compares two builds, each named by an image or by its receipt."""
    # These import the registry client, which `inspect` does without.
    from kiln.reproduce.diff import diff as compare
    from kiln.reproduce.original import find

    async with env.registries(env.settings()) as registries:
        return compare(*[await find(name, registries, platform) for name in (old, new)])

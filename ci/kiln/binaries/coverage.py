"""Which libraries lack code for a GPU. Each library is judged alone: a union would hide a gap."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kiln.binaries.archs import best_for, gpu_of, is_amd, lacking
from kiln.binaries.library import Library, in_order


@dataclass(frozen=True)
class Unit:
    """A library with GPU code, or all loose code objects together, as a program picks one."""

    name: str
    paths: list[str]
    targets: list[str]
    is_loose: bool = False


def gaps(
    libraries: Sequence[Library],
    asked: Sequence[str],
    excused: Mapping[str, Collection[str]],
    *,
    exact: bool = True,
) -> Iterator[str]:
    """A sentence for each library that lacks an arch of `asked`.

    `excused` maps a path pattern to the archs that its libraries may lack. Without `exact`, any
    code that the GPU would load counts.
    """

    def is_excused(path: str, arch: str) -> bool:
        spellings = {"*", arch, arch.removesuffix("+PTX")}
        return any(fnmatchcase(path, p) and spellings & {*archs} for p, archs in excused.items())

    # Loose code for the other vendor is never picked, so it is only data.
    vendors = set(map(is_amd, asked))
    relevant = [e for e in libraries if e.machine or vendors & {*map(is_amd, e.gpu_code)}]
    for unit in _units(relevant):
        due = [arch for arch in asked if not all(is_excused(path, arch) for path in unit.paths)]
        if not exact:
            due = [a for a in due if not best_for(gpu_of(a), unit.targets)]
        # A cubin does not record that it is for a family.
        held = [*unit.targets, *(f"{target}f" for target in unit.targets if unit.is_loose)]
        if missing := lacking(due, held):
            yield f"{unit.name} lacks {' '.join(missing)}: it holds {' '.join(unit.targets)}"


def loaded_on(gpu: str, libraries: Sequence[Library]) -> dict[str, str | None]:
    """For each library with code for this GPU's vendor, the code that the GPU would load."""
    return {
        unit.name: best_for(gpu, unit.targets)
        for unit in _units(libraries)
        if is_amd(gpu) in map(is_amd, unit.targets)
    }


def counts_by_library(libraries: Sequence[Library]) -> dict[str, dict[str, int]]:
    """`counts` for each library. A package's loose code objects count as one, as names vary."""
    groups: dict[str, list[Library]] = {}
    for each in (each for each in libraries if each.gpu_code):
        name = each.path if each.machine else f"{each.path.lstrip('/').partition('/')[0]}/*"
        groups.setdefault(name, []).append(each)
    return {name: counts(group) for name, group in groups.items()}


def counts(libraries: Sequence[Library]) -> dict[str, int]:
    """The number of code objects for each target."""
    held = in_order({target for each in libraries for target in each.gpu_code})
    return {t: sum(e.gpu_code[t].count for e in libraries if t in e.gpu_code) for t in held}


def _units(libraries: Sequence[Library]) -> Iterator[Unit]:
    for each in libraries:
        if each.machine and each.gpu_code:
            yield Unit(each.path, [each.path], list(each.gpu_code))
    if loose := [each for each in libraries if not each.machine]:
        more = f" and {len(loose) - 1} more code objects" if len(loose) > 1 else ""
        held = in_order({target for each in loose for target in each.gpu_code})
        yield Unit(loose[0].path + more, [each.path for each in loose], held, is_loose=True)

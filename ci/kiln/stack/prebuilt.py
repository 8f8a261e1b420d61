"""Compares the stack's base wheels with what the engine's own files require of them.

`--use prebuilt` takes each base as a prebuilt wheel, at the version that the engine asks for.
"""

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kiln.errors import InputError
from kiln.sources import declared
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.model import Component, Installable

# Returns the entries of a file of a part's pinned source, as far as the lock has them.
Locked = Callable[[Part, str], Iterable[str]]

WORD = "prebuilt"


@dataclass(frozen=True)
class Demand:
    """A requirement of the engine, and the file that holds it."""

    requirement: Requirement
    file: str

    @property
    def exact_version(self) -> str | None:
        exact = (each.version for each in self.requirement.specifier if each.operator == "==")
        return next((version for version in exact if "*" not in version), None)

    def allows(self, version: str) -> bool:
        """Ignores the requirement's local version, as kiln gives its wheels one of their own."""
        public = ",".join(str(each).partition("+")[0] for each in self.requirement.specifier)
        return SpecifierSet(public).contains(version, prereleases=True)

    def __str__(self) -> str:
        return f"{self.requirement.name}{self.requirement.specifier}"


def changes(loaded: LoadedStack, index: str) -> dict[str, Any]:
    """Returns what `--use prebuilt` lays over the stack.

    A component that another `--use` names keeps its source.
    """
    engine = loaded.stack.engine
    if not (engine and engine.source.path):
        raise InputError(
            f"--use {WORD} reads the versions from the engine's checkout, and the stack has none",
            "Add --use engine=path:DIR.",
        )
    demands = _engine_demands(loaded)
    needed = {*engine.needs, *(engine.kernels.needs if engine.kernels else ())}
    parts = [part for part in _wheel_components(loaded) if part.name not in loaded.used]
    wanted = [p for p in parts if p.name in needed or _package_of(p) in demands]
    versions = _versions(loaded, wanted, demands)
    unwanted = {p.name for p in parts if p.name not in versions and not p.spec.source.wheel}
    unwanted |= _only_for(loaded, unwanted | versions.keys())
    releases = {p.name: f"{_package_of(p)}=={versions[p.name]}" for p in wanted}
    components: dict[str, Any] = {name: {"optional": "true"} for name in unwanted}
    for part in wanted:
        place = index or part.spec.source.index
        source = {"wheel": releases[part.name]} | ({"index": place} if place else {})
        components[part.name] = {"source": source}
    notice = f"Prebuilt: {', '.join(releases.values()) or 'nothing'}."
    if unwanted:
        notice += f" Left out, as the engine does not ask for them: {', '.join(sorted(unwanted))}."
    return {"notice": notice} | ({"components": components} if components else {})


def contradictions(loaded: LoadedStack, locked: Locked) -> Iterator[str]:
    """Yields a message for each base whose version the engine's requirements exclude."""
    known = {part.name: (part, v) for part in _wheel_components(loaded) if (v := _version_of(part))}
    asked = _engine_demands(loaded, locked) if known else {}
    for name, (part, version) in known.items():
        if unmet := [each for each in asked.get(_package_of(part), ()) if not each.allows(version)]:
            yield f'"{name}" is at {version}, but the engine\'s {unmet[0].file} asks for {unmet[0]}'


def _wheel_components(loaded: LoadedStack) -> Iterator[Part]:
    return (p for p in loaded.parts() if isinstance(p.spec, Component) and not p.spec.prefix)


def _package_of(part: Part) -> str:
    """Returns the package name of a component's wheel."""
    assert isinstance(part.spec, Installable)
    if release := part.spec.source.wheel or part.spec.source.sdist:
        return canonicalize_name(Requirement(release).name)
    return canonicalize_name(next(iter(part.spec.provides), part.name))


def _version_of(part: Part) -> str | None:
    """Returns the version that a component builds, if the stack shows it."""
    source = part.spec.source
    release, ref = source.wheel or source.sdist or "", source.ref or ""
    # A commit's id is no version, even if it is all digits.
    tag = ref if "." in ref or ref.startswith("v") else ""
    try:
        return str(Version(source.version or release.partition("==")[2] or tag))
    except InvalidVersion:
        return None


def _engine_demands(loaded: LoadedStack, locked: Locked = lambda *_: ()) -> dict[str, list[Demand]]:
    """Returns, by package, what the engine and its kernels require in this variant."""
    found: dict[str, list[Demand]] = {}
    for part in (each for each in loaded.parts() if each.name in ("kernels", "engine")):
        for file, text in _listed(loaded, part, locked):
            requirement = Requirement(text)
            if loaded.target.needs(requirement) and requirement.name not in part.spec.without:
                found.setdefault(requirement.name, []).append(Demand(requirement, file))
    return found


def _listed(loaded: LoadedStack, part: Part, locked: Locked) -> Iterator[tuple[str, str]]:
    spec = part.spec
    to_run = spec.runtime.requirements if isinstance(spec, Installable) else ()
    for name in () if spec.source.wheel else (*to_run, *spec.requirements, declared.PYPROJECT):
        file = posixpath.normpath(posixpath.join(spec.subdirectory, name))
        if spec.source.path:
            files = declared.in_folder(loaded.source_folder(part))
            listed = declared.entries(files, file, f"path {spec.source.path}")
        else:
            listed = list(locked(part, file))
        for text in (*declared.packages(listed), *declared.values(listed, declared.DEPENDENCY)):
            yield file, text


def _versions(
    loaded: LoadedStack, parts: list[Part], demands: dict[str, list[Demand]]
) -> dict[str, str]:
    """Chooses each base's version: the engine's exact one, or else the stack's.

    The stack's versions fit each other, so they are used only if the engine allows them all.
    """
    asked = {part.name: demands.get(_package_of(part), []) for part in parts}
    own = {part.name: _version_of(part) for part in parts}
    agree = all(each.allows(v) for name, v in own.items() if v for each in asked[name])
    found = {}
    for part in parts:
        exact = filter(None, (each.exact_version for each in asked[part.name]))
        if not (version := next(exact, own[part.name] if agree else None)):
            raise InputError(
                f'--use {WORD}: the engine does not pin "{part.name}" for {loaded.variant}',
                f"Add --use {part.name}=wheel:{_package_of(part)}==VERSION.",
            )
        found[part.name] = version
    return found


def _only_for(loaded: LoadedStack, uncompiled: Collection[str]) -> set[str]:
    """Returns the install prefixes that only the `uncompiled` steps need."""
    parts = list(loaded.parts())
    prefixes = {p.name for p in parts if isinstance(p.spec, Component) and p.spec.prefix}
    theirs = {need for part in parts if part.name in uncompiled for need in part.spec.needs}
    others = {need for part in parts if part.name not in uncompiled for need in part.spec.needs}
    return prefixes & theirs - others - loaded.used

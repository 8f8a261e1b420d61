"""What the engine's own files ask of the stack's base wheels."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kiln.sources import declared
from kiln.stack.fields import PLATFORMS
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.model import Component, Installed
from kiln.wheels.target import Target

# A part and a file of its pinned source -> the requirements there, as far as they are known.
Locked = Callable[[Part, str], Iterable[str]]


@dataclass(frozen=True)
class Demand:
    requirement: Requirement
    file: str

    @property
    def pin(self) -> str | None:
        exact = (each.version for each in self.requirement.specifier if each.operator == "==")
        return next((version for version in exact if "*" not in version), None)

    def allows(self, version: str) -> bool:
        """Kiln gives its wheels a local version of their own, so that part does not count."""
        public = ",".join(str(each).partition("+")[0] for each in self.requirement.specifier)
        return SpecifierSet(public).contains(version, prereleases=True)

    def __str__(self) -> str:
        return f"{self.requirement.name}{self.requirement.specifier}"


def wheel_components(loaded: LoadedStack) -> Iterator[Part]:
    return (p for p in loaded.parts() if isinstance(p.spec, Component) and not p.spec.prefix)


def package_of(part: Part) -> str:
    """The name that a requirement knows a component's wheel by."""
    assert isinstance(part.spec, Installed)
    if release := part.spec.source.wheel or part.spec.source.sdist:
        return canonicalize_name(Requirement(release).name)
    return canonicalize_name(next(iter(part.spec.provides), part.name))


def version_of(part: Part) -> str | None:
    """The version that a component builds, if the stack shows it."""
    source = part.spec.source
    release, ref = source.wheel or source.sdist or "", source.ref or ""
    # A commit's id is no version, even if it is all digits.
    tag = ref if "." in ref or ref.startswith("v") else ""
    try:
        return str(Version(source.version or release.partition("==")[2] or tag))
    except InvalidVersion:
        return None


def demands(loaded: LoadedStack, locked: Locked = lambda *_: ()) -> dict[str, list[Demand]]:
    """By package, the requirements of the engine and its kernels that apply to this variant."""
    target = Target.of(loaded.toolchain.python, PLATFORMS[loaded.platform])
    found: dict[str, list[Demand]] = {}
    for part in (each for each in loaded.parts() if each.name in ("kernels", "engine")):
        for file, text in _listed(loaded, part, locked):
            requirement = Requirement(text)
            if target.needs(requirement) and requirement.name not in part.spec.without:
                found.setdefault(requirement.name, []).append(Demand(requirement, file))
    return found


def _listed(loaded: LoadedStack, part: Part, locked: Locked) -> Iterator[tuple[str, str]]:
    spec = part.spec
    to_run = spec.runtime.requirements if isinstance(spec, Installed) else ()
    for name in () if spec.source.wheel else (*to_run, *spec.requirements, declared.PYPROJECT):
        file = posixpath.normpath(posixpath.join(spec.subdirectory, name))
        if not spec.source.path:
            yield from ((file, text) for text in locked(part, file))
            continue
        where = declared.in_folder(loaded.source_folder(part)), file, f"path {spec.source.path}"
        yield from ((file, text) for text in declared.requirements(*where))
        if name == declared.PYPROJECT:
            yield from ((file, text) for text in declared.dependencies(*where))


def contradictions(loaded: LoadedStack, locked: Locked) -> Iterator[str]:
    known = {part.name: (part, v) for part in wheel_components(loaded) if (v := version_of(part))}
    asked = demands(loaded, locked) if known else {}
    for name, (part, version) in known.items():
        if unmet := [each for each in asked.get(package_of(part), ()) if not each.allows(version)]:
            yield f'"{name}" is at {version}, but the engine\'s {unmet[0].file} asks for {unmet[0]}'

"""`--use prebuilt`: each base as a prebuilt wheel, at the version that the engine asks for."""

from collections.abc import Collection
from typing import Any

from kiln.errors import InputError
from kiln.stack import bases
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.model import Component

WORD = "prebuilt"


def changes(loaded: LoadedStack, index: str) -> dict[str, Any]:
    """What to lay over the stack. A component that `--use` names keeps its source."""
    engine = loaded.stack.engine
    if not (engine and engine.source.path):
        raise InputError(
            f"--use {WORD} reads the versions from the engine's checkout, and the stack has none",
            "Add --use engine=path:DIR.",
        )
    demands = bases.demands(loaded)
    needed = {*engine.needs, *(engine.kernels.needs if engine.kernels else ())}
    parts = [part for part in bases.wheel_components(loaded) if part.name not in loaded.used]
    wanted = [p for p in parts if p.name in needed or bases.package_of(p) in demands]
    versions = _versions(loaded, wanted, demands)
    unwanted = {p.name for p in parts if p.name not in versions and not p.spec.source.wheel}
    unwanted |= _only_for(loaded, unwanted | versions.keys())
    releases = {p.name: f"{bases.package_of(p)}=={versions[p.name]}" for p in wanted}
    components: dict[str, Any] = {name: {"optional": "true"} for name in unwanted}
    for part in wanted:
        place = index or part.spec.source.index
        source = {"wheel": releases[part.name]} | ({"index": place} if place else {})
        components[part.name] = {"source": source}
    notice = f"Prebuilt: {', '.join(releases.values()) or 'nothing'}."
    if unwanted:
        notice += f" Left out, as the engine does not ask for them: {', '.join(sorted(unwanted))}."
    return {"notice": notice} | ({"components": components} if components else {})


def _versions(
    loaded: LoadedStack, parts: list[Part], demands: dict[str, list[bases.Demand]]
) -> dict[str, str]:
    """The stack's versions fit each other, so they fill the gaps if the engine allows them all."""
    asked = {part.name: demands.get(bases.package_of(part), []) for part in parts}
    own = {part.name: bases.version_of(part) for part in parts}
    agree = all(each.allows(v) for name, v in own.items() if v for each in asked[name])
    found = {}
    for part in parts:
        pins = (each.pin for each in asked[part.name] if each.pin)
        if not (version := next(pins, own[part.name] if agree else None)):
            raise InputError(
                f'--use {WORD}: the engine does not pin "{part.name}" for {loaded.variant}',
                f"Add --use {part.name}=wheel:{bases.package_of(part)}==VERSION.",
            )
        found[part.name] = version
    return found


def _only_for(loaded: LoadedStack, uncompiled: Collection[str]) -> set[str]:
    """The install prefixes that only these steps were to be compiled against."""
    parts = list(loaded.parts())
    prefixes = {p.name for p in parts if isinstance(p.spec, Component) and p.spec.prefix}
    theirs = {need for part in parts if part.name in uncompiled for need in part.spec.needs}
    others = {need for part in parts if part.name not in uncompiled for need in part.spec.needs}
    return prefixes & theirs - others - loaded.used

"""Measures which Pythons can load a wheel's extensions. A tag is narrowed, and never widened."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from kiln.binaries.library import Library

_FOR_ONE = re.compile(r"(.+)\.cpython-(3[0-9]+t?)-[\w-]+\.so")
_ABI3 = ".abi3.so"
_FIRST_STABLE = 2


def table_files() -> list[Path]:
    """The package that lists Python's stable ABI."""
    spec = find_spec("abi3info")
    assert spec is not None
    assert spec.origin
    return sorted(Path(spec.origin).parent.glob("*.py"))


def measure(
    libraries: Sequence[Library], pythons: str, abis: str, built_with: str
) -> tuple[str, str, str | None]:
    """The Python and ABI tags, and if the project claimed abi3 and cannot have it, why."""
    own = built_with.replace(".", "")
    if abis not in ("none", "abi3"):
        return pythons, abis, None
    # A module may come once for each Python. Each entry has the versions and a reason.
    modules: dict[str, tuple[set[str], str]] = {}
    stable: dict[str, int] = {}
    for each in libraries:
        if found := _FOR_ONE.fullmatch(each.path):
            reason = f"{each.path} is for one Python"
            modules.setdefault(found[1], (set(), reason))[0].add(found[2])
        elif each.python_symbols or each.path.endswith(_ABI3):
            module = each.path.removesuffix(_ABI3).removesuffix(".so")
            since, problem = _stable_since(each, is_claimed=abis == "abi3")
            if problem:
                modules.setdefault(module, (set(), problem))[0].add(own)
            else:
                stable[module] = since
    oldest = max(stable.values(), default=0)
    if bound := [entry for module, entry in modules.items() if module not in stable]:
        versions = sorted(set.intersection(*(each for each, _ in bound)) or {own})
        versions = [v for v in versions if int(v[1:].rstrip("t")) >= oldest] or [own]
        pythons = ".".join(dict.fromkeys(f"cp{each.rstrip('t')}" for each in versions))
        reason = f"it cannot be abi3, as {bound[0][1]}" if abis == "abi3" else ""
        return pythons, ".".join(f"cp{each}" for each in versions), reason or None
    if not stable:
        return pythons, abis, None
    claimed = min(map(int, re.findall(r"(?:cp|py)3([0-9]+)", pythons)), default=0)
    if abis == "none" and pythons.startswith("cp"):
        return pythons, abis, None
    later = abis == "abi3" and oldest > claimed
    problem = f"it uses functions that are stable only since 3.{oldest}" if later else None
    return f"cp3{max(oldest, claimed)}", "abi3", problem


def _stable_since(library: Library, *, is_claimed: bool) -> tuple[int, str | None]:
    """The minor version of Python 3 whose stable ABI has all that it needs, or why none has."""
    # It takes long to import.
    from abi3info import DATAS, FUNCTIONS

    if not (is_claimed or library.path.endswith(_ABI3)):
        return 0, f"{library.path} is not built for the stable ABI"
    for name in library.needed:
        if re.match(r"libpython3\.[0-9]|libtorch_python\.", name):
            return 0, f"{library.path} needs {name}"
    added = {each.symbol.name: each.added.minor for each in (*FUNCTIONS.values(), *DATAS.values())}
    if outside := [name for name in library.python_symbols if name not in added]:
        return 0, f"{library.path} uses {outside[0]}, which is not in the stable ABI"
    return max((added[name] for name in library.python_symbols), default=_FIRST_STABLE), None

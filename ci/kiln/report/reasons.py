"""Why a step would run: the inputs that differ from those of its latest build."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from kiln.binaries import archs
from kiln.masking import find_logins, without_logins
from kiln.plan.steps import BuildStep, Step
from kiln.store.history import LastBuild

_SHOWN_FILES = 3
_UPGRADED = "kiln was upgraded, and its keys have changed"
_CODE = ("install", "build", "download", "stamp", "repair", "layer", "image")
_INSTALLED = ("early_files", "before_packages", "conda_environments", "python_packages", "setup")
# Variables that follow from the GPU list, which is named once instead.
_GPU_VARIABLES = {*archs.environment("rocm", []), *archs.environment("cuda", [])}


def reasons(step: Step, past: LastBuild | None) -> list[str]:
    if past is None:
        return ["first build"]
    if past.key == step.key:
        return ["other steps run in it" if step.name == "toolchain" else "not in the store"]
    now = LastBuild.of(step)
    if "docker" in past.inputs or any("docker" in each for each in past.inputs.get("layers", ())):
        return [_UPGRADED]
    found: list[str] = []
    before, after = without_logins(past.inputs), without_logins(now.inputs)
    for name in _differing(before, after):
        old, new = before.get(name), after.get(name)
        if name == "source" and past.files and now.files:
            found += _files(now.folder, past.files, now.files)
        elif name in ("source", "image"):
            found.append(f"{name} {_short(old)} -> {_short(new)}")
        elif name == "needs":
            found += _needs(step, old or {}, new or {})
        elif name == "pins":
            found += _pins(
                now.inputs.get("needs", {}) | past.inputs.get("needs", {}), old or {}, new or {}
            )
        elif name == "stamp":
            found += _stamp(old or {}, new or {})
        elif name in ("toolchain", "system"):
            found.append(f"needs {name}")
        elif name in ("layers", "additions"):
            found += _layers(old or [], new or [])
        elif name == "env":
            found += _env(old or {}, new or {})
        elif name == "inputs":
            old, new = old or {}, new or {}
            found += [f"input {each} {_verb(each, old, new)}" for each in _differing(old, new)]
        elif name == "kiln":
            found += _kiln(old or {}, new or {})
        elif name != "layer order" or set(old or ()) == set(new or ()):
            found.append(f"{name} changed")
    if before == after and find_logins(json.dumps(step.inputs)):
        return ["a login in the stack changed"]
    return list(dict.fromkeys(found)) or [_UPGRADED]


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]


def _verb(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    return "added" if name not in old else "removed" if name not in new else "changed"


def _short(pin: object) -> str:
    text = str(pin).removeprefix("sha256:")
    return text[:8] if text.isalnum() else text


def _files(folder: str, old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    names = sorted(_differing(old, new))
    for name in names[:_SHOWN_FILES]:
        yield f"{posixpath.normpath(posixpath.join(folder, name))} {_verb(name, old, new)}"
    if len(names) > _SHOWN_FILES:
        yield f"{len(names) - _SHOWN_FILES} more files"


def _needs(step: Step, old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    names = _differing(old, new)
    # A change far down shows in every key above it, so the nearest steps are named.
    direct = step.direct_dependencies if isinstance(step, BuildStep) else step.needs
    for name in [name for name in names if name in direct] or names:
        yield f"needs {name}" if name in new else f"no longer needs {name}"


def _pins(needs: dict[str, str], old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for name in _differing(old, new):
        if name not in needs:
            yield f"pins {name}" if name in new else f"no longer pins {name}"


def _stamp(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in _differing(old, new):
        if name in ("version", "local"):
            label = "version" if name == "version" else "local version"
            yield f"{label} {old.get(name) or 'none'} -> {new.get(name) or 'none'}"
        elif name == "external_libraries":
            yield f"{name} changed"
        elif name == "repairs" and name in old:
            yield "image_only changed"


def _env(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    gpus = old.get("KILN_GPU_ARCHS"), new.get("KILN_GPU_ARCHS")
    if gpus[0] != gpus[1]:
        yield f"GPU list {gpus[0]} -> {gpus[1]}"
    for name in _differing(old, new):
        if gpus[0] == gpus[1] or name not in _GPU_VARIABLES:
            yield f"env {name} {_verb(name, old, new)}"


def _kiln(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in _differing(old, new):
        if name == "zlib" and name in old and name in new:
            yield "this machine's zlib compresses in another way"
        elif name in old and name in new:
            yield f"kiln's {name} {'code ' if name in _CODE else ''}changed"


def _layers(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> Iterator[str]:
    for before, after in zip_longest(old, new, fillvalue=dict[str, Any]()):
        for name in _differing(before, after):
            if name == "packages":
                was, now = set(before.get(name, ())), set(after.get(name, ()))
                yield from (f"package {package} added" for package in sorted(now - was))
                yield from (f"package {package} removed" for package in sorted(was - now))
            elif name == "kiln" and before and after:
                yield from _kiln(before.get(name, {}), after.get(name, {}))
            # For a layer that was added or removed, report only what it installs.
            elif (before and after) or (name in _INSTALLED and (before or after).get(name)):
                yield f"{name} changed"

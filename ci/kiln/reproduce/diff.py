"""What changed between two builds, from their receipts."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from kiln.binaries.elf import printable
from kiln.oci.image import PACKAGES
from kiln.receipt import Receipt, WheelReceipt
from kiln.report.text import size
from kiln.reproduce import original
from kiln.reproduce.original import Original

_TITLES = {
    "pins": "Pins",
    "packages": "Packages in the image",
    "build_packages": "Packages that it was built with",
    "gpu_code": "GPU code objects",
    "abi": "ABI needs",
    "sizes": "Sizes",
}

Value = str | int | None


@dataclass(frozen=True)
class Change:
    name: str
    old: Value
    new: Value

    def __str__(self) -> str:
        old, new = (_short(value) for value in (self.old, self.new))
        return f"{self.name} {old} -> {new}"


@dataclass
class Diff:
    pins: list[Change]
    packages: list[Change]
    build_packages: list[Change]
    gpu_code: list[Change]
    abi: list[Change]
    sizes: list[Change]
    # The bytes that a user of the first image downloads for the second, the second's total size,
    # and the layers to download.
    pull: int | None
    total: int | None
    layers: list[str]
    notes: list[str]

    def __str__(self) -> str:
        lines = []
        for key, title in _TITLES.items():
            if changes := getattr(self, key):
                lines += [title, *(f"  {_line(key, change)}" for change in changes)]
        lines = lines or ["No pin, package, GPU code, ABI need or size differs."]
        if self.pull is not None and self.total is not None:
            lines.append(f"To pull: {size(self.pull)} of {size(self.total)}")
            lines += [f"  {layer}" for layer in self.layers]
        return "".join(f"{printable(line)}\n" for line in (*lines, *self.notes))


def diff(first: Original, second: Original) -> Diff:
    old, new = first.receipt, second.receipt
    notes, listed = [], [_image_packages(each) for each in (first, second)]
    for side, packages in zip((first, second), listed, strict=True):
        if packages is None and "system" in side.receipt.images:
            notes.append(f"{side.name} does not list the packages of its system image.")
        if side.receipt.blueprint is None:
            notes.append(f"{side.name} is from a kiln that recorded no ABI needs.")
    comparable = old.blueprint is not None and new.blueprint is not None
    held, image = old.images.get(first.target), new.images.get(second.target)
    have = {layer.digest for layer in held.layers} if held else set()
    layers = {layer.digest: layer for layer in image.layers} if image else {}
    missing = [layer for digest, layer in layers.items() if digest not in have]
    return Diff(
        pins=_changes(_pins(old), _pins(new)),
        packages=[
            *_changes(*({w.name: w.version for w in _wheels(each)} for each in (first, second))),
            *(version_changes(listed[0] or [], listed[1] or []) if None not in listed else ()),
        ],
        build_packages=version_changes(_built_with(old), _built_with(new)),
        gpu_code=_changes(_gpu_code(first), _gpu_code(second)),
        abi=_changes(_abi(first), _abi(second)) if comparable else [],
        sizes=_changes(_sizes(first), _sizes(second)),
        pull=sum(layer.size for layer in missing) if image else None,
        total=sum(layer.size for layer in layers.values()) if image else None,
        layers=[f"{size(layer.size)}  {layer.content}" for layer in missing],
        notes=notes,
    )


def version_changes(old: Iterable[str], new: Iterable[str]) -> list[Change]:
    """The changes between two lists of NAME=VERSION or NAME==VERSION."""

    def versions(packages: Iterable[str]) -> dict[str, str]:
        found: dict[str, set[str]] = {}
        for package in packages:
            name, _, version = package.partition("=")
            found.setdefault(name, set()).add(version.removeprefix("="))
        return {name: ", ".join(sorted(each)) for name, each in sorted(found.items())}

    return _changes(versions(old), versions(new))


def _changes(old: Mapping[str, Value], new: Mapping[str, Value]) -> list[Change]:
    return [Change(n, old.get(n), new.get(n)) for n in {**old, **new} if old.get(n) != new.get(n)]


def _pins(receipt: Receipt) -> dict[str, Value]:
    pins: dict[str, Value] = {
        "commit": receipt.commit and receipt.commit + (" with changes" if receipt.dirty else ""),
        "variant": receipt.variant,
        "platform": receipt.platform,
        "GPUs": " ".join(receipt.gpu_archs) or None,
        "kiln": receipt.kiln,
        "kiln's files": original.revision_of(receipt).files[:12],
    }
    for step in receipt.steps:
        inputs = step.inputs
        if pin := inputs.get("source") or inputs.get("image"):
            # A source folder's path does not affect the output.
            kind = re.sub("^path .*", "files", step.source or "")
            pins[step.name] = f"{kind} {str(pin).removeprefix('sha256:')}"
        for key in ("patches", "inputs", "env", "build"):
            pins |= dict(_settings(f"{step.name} {key}", inputs.get(key)))
    return pins


def _settings(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, each in value.items():
            # The GPU list is named once, and not in each variable that follows from it.
            if not re.search("ARCH|_TARGETS$", key):
                yield from _settings(f"{name} {key}", each)
    elif value:
        yield (
            name,
            " ".join(map(str, filter(None, value))) if isinstance(value, list) else str(value),
        )


def _wheels(side: Original) -> list[WheelReceipt]:
    """The wheels in this side's target. A base image's receipt lists the engine's wheel too."""
    return [w for w in side.receipt.wheels if side.target != "base" or w.step != "engine"]


def _image_packages(side: Original) -> list[str] | None:
    system = side.receipt.images.get("system")
    listed = (system.config or {}).get(PACKAGES) if system else None
    return list(map(str, listed)) if isinstance(listed, list) else None


def _built_with(receipt: Receipt) -> set[str]:
    own = {wheel.version for wheel in receipt.wheels}
    packages = (p for step in receipt.steps for p in step.system_packages + step.python_packages)
    return {package for package in packages if package.rpartition("=")[2] not in own}


def _gpu_code(side: Original) -> dict[str, Value]:
    steps = {
        s: c for s, c in side.receipt.gpu_code.items() if (side.target, s) != ("base", "engine")
    }
    return {f"{step} {gpu}": count for step, code in steps.items() for gpu, count in code.items()}


def _abi(side: Original) -> dict[str, Value]:
    return {f"{w.step} {family}": need for w in _wheels(side) for family, need in w.abi.items()}


def _sizes(side: Original) -> dict[str, Value]:
    sizes: dict[str, Value] = {wheel.step: wheel.size for wheel in _wheels(side)}
    if image := side.receipt.images.get(side.target):
        sizes["the image"] = sum({layer.digest: layer.size for layer in image.layers}.values())
    return sizes


def _line(section: str, change: Change) -> str:
    old, new = (value if isinstance(value, int) else 0 for value in (change.old, change.new))
    if section == "sizes":
        shown = replace(change, old=change.old and size(old), new=change.new and size(new))
        return f"{shown} ({'+' if new > old else '-'}{size(abs(new - old))})"
    if section == "gpu_code" and new < old:
        return f"{change} (LOST {old - new} of {old})"
    return str(change)


def _short(value: Value) -> str:
    return "none" if value is None else re.sub("([0-9a-f]{12})[0-9a-f]{28,}", r"\1", str(value))

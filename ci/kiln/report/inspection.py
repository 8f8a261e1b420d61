"""What `kiln inspect` found, as text and as JSON."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from kiln.binaries import archs
from kiln.binaries.library import Library, gpu_code_loaded_on, gpu_gaps, of_path, of_wheel
from kiln.errors import InputError, KilnError
from kiln.report.text import size
from kiln.wheels import linking
from kiln.wheels.linking import Problem

# Libraries that differ only in the release or the GPU that they name are alternatives.
_RELEASE = re.compile(r"(?i)(?<=[_./-])(cuda|cu|rocm|hip|sm|gfx)_?[0-9]\w*")


@dataclass(frozen=True)
class Inspection:
    libraries: list[Library]
    gpu: str | None
    gaps: list[str]
    # The architectures that each library was required to have.
    required: tuple[str, ...] = ()
    unloadable: tuple[Problem, ...] = ()

    @classmethod
    def of(cls, path: Path, gpu: str | None, require_archs: str | None) -> "Inspection":
        try:
            device = None if gpu is None else archs.gpu_named(gpu)
        except ValueError as error:
            raise InputError.of_value("--gpu", error) from None
        try:
            asked = archs.normalise(require_archs or "")
        except ValueError as error:
            raise InputError.of_value("--require-archs", error) from None
        if require_archs is not None and not asked:
            raise InputError(
                "--require-archs is empty", 'Write it as "gfx90a;gfx942" or "8.0 9.0a".'
            )
        libraries = of_path(path, linkage=path.suffix == ".whl")
        gaps = list(gpu_gaps(libraries, asked, {}))
        return cls(libraries, device, gaps, asked, _unloadable(path, libraries))

    def require_loadable(self) -> None:
        if certain := [str(each) for each in self.unloadable if each.is_certain]:
            raise KilnError("\n".join(certain), "Build it again, or ask those who made it.")

    def require_fit(self, name: str, gpu_name: str | None) -> None:
        """Fail unless the file `name` has the code that was asked for."""
        vendors = set(map(archs.is_amd, self.required))
        held = {archs.is_amd(target) for each in self.libraries for target in each.gpu_code}
        if held and vendors - held and not self.gaps:
            raise KilnError(f"{name} holds code for another vendor only", "Build it again.")
        if (self.required or self.gpu) and not held:
            raise KilnError(
                f"{name} holds no GPU code",
                "It was built for the CPU alone, or it compiles its kernels when it runs.",
            )
        if self.gaps:
            raise KilnError("\n".join(self.gaps), "Build it again for the whole list.")
        if self.gpu and self.verdict == "some" and not self.runs:
            raise KilnError(
                f"{name} runs on {gpu_name} only if it does without {', '.join(self.lacking)}",
                f"If it needs one of those there, build it again with {self.gpu} in its GPU list.",
            )
        if self.gpu and self.verdict == "none":
            raise KilnError(
                f"{name} will not run on {gpu_name}",
                f"Build it again with {self.gpu} in its GPU list.",
            )

    @cached_property
    def loaded(self) -> dict[str, str | None]:
        return gpu_code_loaded_on(self.gpu, self.libraries) if self.gpu else {}

    @property
    def runs(self) -> bool:
        return bool(self.loaded) and not self.lacking

    @property
    def lacking(self) -> list[str]:
        """The libraries without code for the GPU, unless an alternative to one has it."""
        served = {_RELEASE.sub("", name) for name, target in self.loaded.items() if target}
        return [name for name in self.loaded if _RELEASE.sub("", name) not in served]

    @property
    def verdict(self) -> str:
        """How many of the libraries have code for the GPU. A package may need only one of them."""
        found = self.loaded.values()
        return "none" if not any(found) else "all" if all(found) else "some"

    def document(self) -> dict[str, object]:
        libraries = [
            each.document() | {"gpu_archs": list(each.gpu_code), "abi": each.abi}
            for each in self.libraries
        ]
        verdict = {"target": self.gpu, "runs": self.runs, "loads": self.loaded}
        return {
            "libraries": libraries,
            "missing": self.gaps,
            "gpu": verdict | {"libraries_with_code": self.verdict} if self.gpu else None,
            "unloadable": list(map(asdict, self.unloadable)),
        }

    def text(self) -> str:
        lines = [line for each in self.libraries for line in _describe(each)]
        if self.gpu:
            served = f"{sum(map(bool, self.loaded.values()))} of its {len(self.loaded)}"
            rest = "it runs, as it picks one" if self.runs else "it runs if it uses only those"
            some = f"{served} libraries have code for it, so {rest}"
            said = {"all": "it runs", "some": some, "none": "it does NOT run"}[self.verdict]
            lines.append(f"On {self.gpu}: {said}")
            lines += [f"  {name}: {_how(target)}" for name, target in self.loaded.items()]
        lines += map(str, self.unloadable)
        return "\n".join(lines) or "It holds no library and no GPU code."


def _unloadable(path: Path, libraries: list[Library]) -> tuple[Problem, ...]:
    """Why a wheel's libraries cannot load. Required wheels count if they lie beside it."""
    if not any(each.linkage for each in libraries):
        return ()
    try:
        required = linking.required_by(path)
    except InputError:
        return ()
    machine, beside = path.stem.rpartition("_")[2], dict[str, list[Path]]()
    for wheel in sorted(path.parent.glob("*.whl")):
        if wheel.stem.endswith((machine, "-any")):
            beside.setdefault(canonicalize_name(wheel.name.partition("-")[0]), []).append(wheel)
    others = [found[0] for name, found in beside.items() if name in required and len(found) == 1]
    held = {wheel: of_wheel(wheel, gpu=False) for wheel in others}
    return tuple(linking.problems(path, libraries, held))


def _describe(library: Library) -> Iterator[str]:
    yield f"{library.path}  ({library.machine or 'code object'}, {size(library.size)})"
    if library.abi:
        yield "  needs " + ", ".join(f"{name}_{number}" for name, number in library.abi.items())
    if library.changes_float_mode:
        yield "  changes the floating-point mode of the process that loads it, as -ffast-math does"
    for target, code in library.gpu_code.items():
        yield f"  {target:<24}{code.count:>6}  {size(code.size):>9}"


def _how(target: str | None) -> str:
    if target is None:
        return "no code for it"
    return f"{target}, compiled as it loads" if archs.is_compiled_on_load(target) else target

"""What `kiln inspect` found, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property

from kiln.binaries import coverage, targets
from kiln.binaries.library import Library
from kiln.report.units import size


@dataclass(frozen=True)
class Inspection:
    libraries: list[Library]
    gpu: str | None
    gaps: list[str]

    @cached_property
    def loaded(self) -> dict[str, str | None]:
        return coverage.loaded_on(self.gpu, self.libraries) if self.gpu else {}

    @property
    def runs(self) -> bool:
        return bool(self.loaded) and all(self.loaded.values())

    def document(self) -> dict[str, object]:
        libraries = [
            asdict(each) | {"gpu_archs": list(each.gpu_code), "abi": each.abi}
            for each in self.libraries
        ]
        verdict = {"target": self.gpu, "runs": self.runs, "loads": self.loaded}
        return {"libraries": libraries, "missing": self.gaps, "gpu": verdict if self.gpu else None}

    def text(self) -> str:
        lines = [line for each in self.libraries for line in _describe(each)]
        if self.gpu:
            lines.append(f"On {self.gpu}: {'it runs' if self.runs else 'it does NOT run'}")
            lines += [f"  {name}: {_how(target)}" for name, target in self.loaded.items()]
        return "\n".join(lines) or "It holds no library and no GPU code."


def _describe(library: Library) -> Iterator[str]:
    yield f"{library.path}  ({library.machine or 'code object'}, {size(library.size)})"
    if library.abi:
        yield "  needs " + ", ".join(f"{name}_{number}" for name, number in library.abi.items())
    for target, code in library.gpu_code.items():
        yield f"  {target:<24}{code.count:>6}  {size(code.size):>9}"


def _how(target: str | None) -> str:
    if target is None:
        return "no code for it"
    return f"{target}, compiled as it loads" if targets.is_compiled_on_load(target) else target

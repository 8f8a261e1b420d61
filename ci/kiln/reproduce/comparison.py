"""Compares a rebuild with its original, and names the file that differs and the likely cause."""

import hashlib
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from anyio import to_thread

from kiln.binaries import elf, gpu_code
from kiln.binaries.elf import MalformedError, Region, printable
from kiln.execute.context import Context
from kiln.execute.results import Results
from kiln.files import sha256_file
from kiln.oci.image import Image, Layer
from kiln.oci.layers import files_of
from kiln.receipt import Receipt, StepReceipt
from kiln.reproduce.diff import version_changes
from kiln.reproduce.original import Original, other_kiln

_CHUNK = 1 << 20
_AROUND = 200
_TEXT = re.compile(rb"[\x20-\x7e]+")
_TIME = re.compile(
    r"\d\d:\d\d:\d\d|\d{4}-\d\d-\d\d|(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) [ \d]\d"
)
_PATH = re.compile(r"/[\w.-]+/[\w.-]+")
_BUILD_ID = ".note.gnu.build-id"
_SHOWN = 3
# These inputs are the keys of other steps, whose differences are reported there.
_DERIVED = ("needs", "pins")
_INPUTS = {
    "docker": "kiln's scripts",
    "kiln": "code of kiln's or another zlib",
    "additions": "added packages",
}

Walk = Callable[[], Iterator[tuple[str, IO[bytes]]]]


@dataclass
class OutputComparison:
    step: str
    # The wheel or install prefix, and its hash in the original and in the rebuild.
    name: str
    expected: str | None
    found: str | None
    # The first file in it that differs, the cause, and the number of files that differ.
    file: str | None = None
    cause: str | None = None
    files: int = 0
    # The inputs that differ.
    inputs: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if self.expected == self.found:
            return f"same       {self.name}"
        more = f" (and {self.files - 1} more files)" if self.files > 1 else ""
        lines = [f"{self.file}{more}: {self.cause}" if self.file else str(self.cause), *self.inputs]
        return "\n  ".join([f"DIFFERENT  {printable(self.name)}", *map(printable, lines)])


@dataclass
class Comparison:
    identical: bool
    outputs: list[OutputComparison]
    image: OutputComparison | None
    # A message, if another revision of kiln made the original.
    other_kiln: str | None = None

    def __str__(self) -> str:
        return "".join(f"{each}\n" for each in (*self.outputs, self.image) if each)


async def compare(
    original: Original, results: Results, rebuilt: Receipt, context: Context
) -> Comparison:
    before, outputs = {step.name: step for step in original.receipt.steps}, list[OutputComparison]()
    after = {step.name: step for step in rebuilt.steps}
    for step in results.plan.build_steps:
        if step.output == "files" and step.name != results.plan.target:
            continue
        was, now = (
            before[step.name].outputs if step.name in before else {},
            after[step.name].outputs,
        )
        pairs = [(min(was, default=""), min(now))] if step.output != "files" else []
        for old, new in pairs or [(name, name) for name in sorted(was | now)]:
            shown = step.prefix or Path(old or new).name
            output = OutputComparison(step.name, shown, was.get(old), now.get(new))
            outputs.append(output)
            if output.expected == output.found:
                continue
            await _look_inside(output, original, results, new, context)
            for name in ("kernels", step.name) if step.name == "engine" else (step.name,):
                if name in before and name in after:
                    output.inputs += _inputs(before[name], after[name])
    same = all(each.expected == each.found for each in outputs)
    image = _image(original, results, wheels_match=same)
    identical = same and (not image or image.expected == image.found)
    return Comparison(identical, outputs, image, other_kiln(original.receipt))


def explain_difference(old: Path, new: Path) -> str:
    """The likely cause of the difference between two files that should be equal."""
    with old.open("rb") as first, new.open("rb") as second:
        regions = (
            Region(first.fileno(), 0, old.stat().st_size),
            Region(second.fileno(), 0, new.stat().st_size),
        )
        with suppress(MalformedError):
            if all(region.peek(0, 4) == elf.MAGIC for region in regions):
                return min(_of_sections(*regions), default=_of_bytes(*regions, ""))[1]
        return _of_bytes(*regions, "")[1]


def _image(original: Original, results: Results, *, wheels_match: bool) -> OutputComparison | None:
    name = original.target
    if name not in results.images or name not in original.receipt.images:
        return None
    was, now = original.receipt.images[name], results.images[name]
    output = OutputComparison(name, f"the {name} image, {was.digest}", was.digest, now.digest)
    if was.digest == now.digest:
        return output
    digests = {layer.digest for layer in now.layers}
    if not wheels_match:
        output.cause = "it holds what differs above"
    elif odd := [layer.content for layer in was.layers if layer.digest not in digests]:
        output.cause = (
            f"the layer of {odd[0]} is not what kiln packs of that wheel: another kiln or "
            "zstandard packed it, or it holds something else"
        )
    else:
        output.cause = "its layers are the same, but its configuration is not"
    return output


def _inputs(old: StepReceipt, new: StepReceipt) -> Iterator[str]:
    for key in sorted(old.inputs.keys() | new.inputs.keys()):
        same_image = key == "toolchain" and old.toolchain == new.toolchain
        if key not in _DERIVED and not same_image and old.inputs.get(key) != new.inputs.get(key):
            yield f'"{new.name}" was built with other {_INPUTS.get(key, key)}'
    changes = [
        *version_changes(old.system_packages, new.system_packages),
        *version_changes(old.python_packages, new.python_packages),
    ]
    if changes:
        more = f" and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
        listed = ", ".join(map(str, changes[:_SHOWN]))
        yield f'"{new.name}" was built with other packages: {listed}{more}'


async def _look_inside(
    output: OutputComparison, original: Original, results: Results, file: str, context: Context
) -> None:
    def layers_of(image: Image, name: str) -> tuple[Layer, ...]:
        contents = (entry.get("created_by", "") for entry in image.config["history"])
        pairs = zip(image.layers, contents, strict=False)
        return tuple(layer for layer, content in pairs if content.endswith(f" {name}"))

    ours = results.outputs[output.step].files.entry().folder / file
    beside = original.folder / "wheels" / output.name if original.folder else None
    image = await original.image(context.registries)
    walks: Sequence[Walk]
    if beside and beside.is_file() and sha256_file(beside) == output.expected:
        walks = partial(_of_wheel, beside), partial(_of_wheel, ours)
    elif image and (layers := layers_of(image, output.name)):
        theirs = await context.registries.download(Image({}, layers), context.work)
        name = ours.name if ours.suffix == ".whl" else output.name
        mine = layers_of(results.images[original.target], name)
        walks = partial(_of_layers, theirs.layers), partial(_of_layers, mine)
    else:
        output.cause = "to see the file that differs, name the image, or keep wheels/ beside it"
        return
    await to_thread.run_sync(_name_file, output, *walks, context.work)


def _of_wheel(wheel: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            with archive.open(name) as stream:
                yield name, stream


def _of_layers(layers: Sequence[Layer]) -> Iterator[tuple[str, IO[bytes]]]:
    for layer in layers:
        for path, _, stream in files_of(layer):
            yield path.rpartition("/site-packages/")[2], stream


def _name_file(output: OutputComparison, old: Walk, new: Walk, work: Path) -> None:
    before, after = ({name: _hash(stream) for name, stream in walk()} for walk in (old, new))
    names = [name for name in before | after if before.get(name) != after.get(name)]
    # RECORD differs whenever another file does, and the metadata mostly follows the code.
    names = [name for name in names if not name.endswith(".dist-info/RECORD")] or names
    if not names:
        output.cause = "its files are the same, but are packed or compressed in another way"
        return
    output.file, output.files = min(names, key=lambda n: (".dist-info/" in n, n)), len(names)
    if output.file not in before.keys() & after.keys():
        output.cause = f"only the {'original' if output.file in before else 'rebuild'} has it"
        return
    with tempfile.TemporaryDirectory(dir=work) as folder:
        copies = Path(folder, "old"), Path(folder, "new")
        for walk, copy in zip((old, new), copies, strict=True):
            for name, stream in walk():
                if name == output.file:
                    with copy.open("wb") as target:
                        shutil.copyfileobj(stream, target)
        output.cause = explain_difference(*copies)


def _hash(stream: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    while chunk := stream.read(1 << 20):
        digest.update(chunk)
    return digest.digest()


def _of_sections(old: Region, new: Region) -> Iterator[tuple[int, str]]:
    before, after = elf.Elf(old).sections(), elf.Elf(new).sections()
    for name in sorted(before.keys() ^ after.keys()):
        yield 2, f"only the {'original' if name in before else 'rebuild'} has the section {name}"
    for name in before.keys() & after.keys():
        if _first_difference(before[name], after[name]) is None:
            continue
        rank, cause = _of_bytes(before[name], after[name], f" in {name}")
        if name == _BUILD_ID:
            yield 9, "only its build id differs, which the linker chose at random or from symbols"
        elif name in (gpu_code.NVIDIA_SECTION, gpu_code.AMD_SECTION) and rank > 3:
            yield 3, f"its GPU code differs, in {name}"
        else:
            yield rank, cause


def _of_bytes(old: Region, new: Region, where: str) -> tuple[int, str]:
    """A rank and a cause for a difference. A lower rank is a more specific cause."""
    offset = _first_difference(old, new) or 0
    texts = _text_at(old, offset), _text_at(new, offset)
    quoted = f"{texts[0]!r} became {texts[1]!r}{where}"
    if all(map(_TIME.search, texts)):
        return 0, f"it holds the time of the build, as from __TIME__ or __DATE__: {quoted}"
    if all(map(_PATH.search, texts)):
        return 1, f"it holds a path that changed: {quoted}"
    if min(map(len, texts)) >= (8 if where else 1):
        return 3, quoted
    sizes = f", and {old.size:,} bytes became {new.size:,}" if old.size != new.size else ""
    return 5 if sizes else 6, f"it differs from byte {offset:,}{where}{sizes}"


def _first_difference(old: Region, new: Region) -> int | None:
    for start in range(0, min(old.size, new.size), _CHUNK):
        before, after = old.peek(start, _CHUNK), new.peek(start, _CHUNK)
        if before != after:
            pairs = enumerate(zip(before, after, strict=False))
            return start + next((n for n, (a, b) in pairs if a != b), min(len(before), len(after)))
    return None if old.size == new.size else min(old.size, new.size)


def _text_at(region: Region, offset: int) -> str:
    """The run of printable characters that holds this byte, or ends before it."""
    start = max(0, offset - _AROUND)
    for found in _TEXT.finditer(region.peek(start, 2 * _AROUND)):
        if found.start() <= offset - start <= found.end():
            at = offset - start - found.start()
            return found[0][max(0, at - 40) : at + 40].decode()
    return ""

"""A build's receipt and its output folder. Files there that kiln did not write are left alone."""

import fcntl
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from kiln import process
from kiln.binaries import library
from kiln.binaries.library import newest
from kiln.errors import InputError, ServiceError
from kiln.execute.results import Results
from kiln.files import LARGE, is_executable, link_or_copy, set_executable, writing_to
from kiln.plan.steps import PREFIX_FILE, SDIST, AssemblyStep, BuildStep, ImageStep, Step
from kiln.receipt import (
    RECEIPT,
    ImageReceipt,
    LayerReceipt,
    Receipt,
    StepReceipt,
    ToolchainReceipt,
    WheelReceipt,
)
from kiln.report.profile import timed
from kiln.sources.checkout import OUTPUT_MARKER, written_by_kiln
from kiln.stack.loaded import ResolvedToolchain, definition
from kiln.wheels.folder import other_pythons

_PARTIAL = ".partial-"
# Another build holds the folder only while it copies its results.
LOCK_SECONDS = 600.0
# For each large file: its hash, and how it stood on the disk when kiln had written it.
_SEAL = ".kiln-hashes"
_WRITING = "write the output folder"


@dataclass(frozen=True)
class _File:
    source: Path
    # Of a store's file. The user gets a copy of that, so no write can reach the store.
    sha256: str | None = None


def check_writable(out: Path) -> None:
    """Refuse now what would otherwise fail after the build."""
    nearest = next(path for path in (out / "wheels", *(out / "wheels").parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"{nearest} is not a folder that can be written to", "Choose another --out."
        )
    if (out / RECEIPT).exists() and RECEIPT not in written_by_kiln(out):
        raise InputError(f"{out / RECEIPT} is not kiln's", "Move it, or choose another --out.")
    if out.is_dir():
        with suppress(ServiceError), _locked(out, 0, lambda _: None):
            _remove_partial(out)


def write_output(
    out: Path,
    results: Results,
    receipt: Receipt,
    archives: dict[str, Path],
    reports: Callable[[], Mapping[str, Path]] = dict,
    say: Callable[[str], None] = lambda _: None,
    check_cancelled: Callable[[], None] = lambda: None,
    only: Collection[str] | None = None,
) -> None:
    """Of two builds that write to one folder, the later one's result stands, whole.

    `only` names the steps whose wheels to write, if not all. `reports` is called once the other
    files are copied, so that the reports have the time of that.
    """

    def stored(step: str, name: str) -> _File:
        entry = results.outputs[step].files.entry()
        return _File(entry.folder / name, entry.record.files[name])

    files = {name: _File(path) for name, path in archives.items()}
    with timed(_WRITING):
        for step, wheel in results.public_wheels.items():
            if only is None or step in only:
                files[wheel.files.name] = stored(step, wheel.files.name)
    if (target := results.plan.target) == "kernels":
        made = [n for n in results.outputs[target].files.record.files if n.startswith("files/")]
        files |= {f"kernels/{name.removeprefix('files/')}": stored(target, name) for name in made}
    if any(step.is_sdist for step in results.plan.build_steps):
        made = [*results.outputs[target].files.record.files]
        files |= {name.removeprefix("files/"): stored(target, name) for name in made}
    if any(step.prefix and step.name == target for step in results.plan.build_steps):
        files[f"{target}.tar"] = stored(target, PREFIX_FILE)
    with writing_to(out):
        (out / "wheels").mkdir(parents=True, exist_ok=True)
        with _locked(out, LOCK_SECONDS, say):
            _remove_partial(out)
            _replace(out, files, reports, receipt, check_cancelled)


def remove_other_pythons(out: Path) -> None:
    """What an earlier build wrote for them, and its sdist, would be published with this one."""
    inner = (*other_pythons(out), out / SDIST)
    for folder in (each for each in inner if RECEIPT in written_by_kiln(each)):
        for name in (RECEIPT, *written_by_kiln(folder), OUTPUT_MARKER):
            if (folder / name).resolve().is_relative_to(folder.resolve()):
                (folder / name).unlink(missing_ok=True)
        for empty in (folder / "wheels", folder):
            with suppress(OSError):
                empty.rmdir()


def _replace(
    out: Path,
    files: Mapping[str, _File],
    reports: Callable[[], Mapping[str, Path]],
    receipt: Receipt,
    check_cancelled: Callable[[], None],
) -> None:
    """Put everything beside its place first. Only renames follow, and the receipt's is last."""
    with (
        tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=out) as folder,
        process.if_killed(["rm", "-rf", "--", folder]),
    ):
        Path(folder, ".gitignore").write_text("*\n")
        large = {n: f for n, f in files.items() if f.sha256 and f.source.stat().st_size >= LARGE}
        seal = _read_seal(out)
        kept = {name for name, file in large.items() if seal.get(name) == _state(out / name, file)}
        earlier, staged = written_by_kiln(out), dict[str, Path]()

        def stage(name: str) -> Path:
            return staged.setdefault(name, Path(folder, str(len(staged))))

        with timed(_WRITING):
            for name, file in files.items():
                path = stage(name)
                if name not in kept:
                    _place(file, path)
                    check_cancelled()
        for name, path in reports().items():
            # A file of the user's that has a report's name stays.
            if name in earlier or not (out / name).exists():
                _place(_File(path), stage(name))
        if large:
            stage(_SEAL)
        stage(RECEIPT).write_text(receipt.text(), encoding="utf-8")
        marker = Path(folder, str(len(staged)))
        marker.write_text("".join(f"{name}\n" for name in staged), encoding="utf-8")
        # From here to the last rename there is no receipt, so a kill cannot leave a wrong one.
        (out / RECEIPT).unlink(missing_ok=True)
        for name in earlier - staged.keys():
            if (out / name).resolve().is_relative_to(out.resolve()) and not (out / name).is_dir():
                (out / name).unlink(missing_ok=True)
        marker.replace(out / OUTPUT_MARKER)
        for name in (name for name in staged if name not in kept):
            if name == _SEAL:
                states = {each: _state(out / each, file) for each, file in large.items()}
                staged[name].write_text(json.dumps(states), encoding="utf-8")
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            staged[name].replace(out / name)


def _place(file: _File, target: Path) -> None:
    if file.sha256 is None and file.source.stat().st_size >= LARGE:
        link_or_copy(file.source, target)
    else:
        shutil.copyfile(file.source, target)
        set_executable(target, is_executable(file.source))


def _state(path: Path, file: _File) -> list[object]:
    """A write or a change of mode sets a file's ctime, and no program can set that back."""
    try:
        status = path.lstat()
    except OSError:
        return []
    return [file.sha256, is_executable(file.source), status.st_ino, status.st_ctime_ns]


def _read_seal(out: Path) -> dict[str, object]:
    try:
        return {
            name: state for name, state in json.loads((out / _SEAL).read_bytes()).items() if state
        }
    except (OSError, ValueError, AttributeError):
        return {}


@contextmanager
def _locked(out: Path, seconds: float, say: Callable[[str], None]) -> Iterator[None]:
    descriptor, deadline, said = os.open(out, os.O_RDONLY), time.monotonic() + seconds, False
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise ServiceError(
                    f"another build is still writing to {out}",
                    "Run this again when it has ended, or choose another --out.",
                )
            if not said:
                say(f"Waiting for another build to finish writing to {out}")
                said = True
            with timed("wait for the output folder"):
                time.sleep(0.1)
        yield
    finally:
        os.close(descriptor)


def _remove_partial(out: Path) -> None:
    """What a killed build was copying. Kiln numbers those files, which tells them from a user's."""
    for folder in filter(Path.is_dir, out.glob(f"{_PARTIAL}*")):
        if all(path.name.isdigit() or path.name == ".gitignore" for path in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)


def make_receipt(
    results: Results,
    loaded: Mapping[str, str],
    pushed: Mapping[str, str],
    staged: Mapping[str, str] | None = None,
) -> Receipt:
    plan, libraries = results.plan, {n: w.facts.libraries for n, w in results.wheels.items()}
    wheels = [
        WheelReceipt(
            step=name,
            filename=output.filename,
            name=output.wheel.name,
            version=output.wheel.version,
            sha256=output.files.record.files[output.files.name],
            size=output.files.record.size,
            abi=newest(f"{k}_{v}" for each in libraries[name] for k, v in each.abi.items()),
        )
        for name, output in results.public_wheels.items()
    ]
    with_commands = [
        n for n, s in plan.steps.items() if isinstance(s, AssemblyStep) and s.after_wheels
    ]
    images = {
        name: ImageReceipt(
            digest=image.digest,
            layers=[
                LayerReceipt(
                    digest=layer.digest,
                    size=layer.size,
                    content=entry["created_by"].removeprefix("kiln: "),
                    media_type=layer.media_type,
                )
                for layer, entry in zip(image.layers, image.config["history"], strict=True)
            ],
            checked=results.outputs[name].is_checked,
            stored=str(image.address) if image.address else None,
            loaded=loaded.get(name),
            pushed=pushed.get(name),
            staged=(staged or {}).get(name),
            config=image.config if name == "system" or name in with_commands else None,
        )
        for name, image in results.images.items()
    }
    return Receipt(
        kiln=metadata.version("kiln"),
        stack=plan.stack,
        variant=plan.variant,
        platform=plan.platform,
        platforms=list(plan.platforms),
        pythons=list(plan.pythons),
        args=plan.args,
        is_default=plan.is_default,
        gpu_archs=list(plan.gpu_archs),
        target=plan.target,
        builder=results.builder,
        commit=plan.revision.commit,
        dirty=None if plan.revision.changes is None else bool(plan.revision.changes),
        release=plan.release,
        lock=plan.lock,
        steps=[_step(step, results) for step in plan.steps.values()],
        skipped=plan.skipped,
        wheels=wheels,
        gpu_code={name: library.gpu_code_counts(own) for name, own in libraries.items()},
        gpu_libraries={name: library.gpu_code_by_library(own) for name, own in libraries.items()},
        images=images,
        blueprint=plan.resolved_stack,
        toolchain=_toolchain(plan.toolchain) if plan.toolchain else None,
        kiln_revision=results.kiln_revision,
    ).without_logins()


def _toolchain(toolchain: ResolvedToolchain) -> ToolchainReceipt:
    return ToolchainReceipt(
        name=toolchain.name,
        backend=toolchain.backend,
        python=toolchain.python,
        image=toolchain.image,
        runtime_image=toolchain.runtime_image,
        definitions=list(map(definition, toolchain.chain)),
    )


def _step(step: Step, results: Results) -> StepReceipt:
    receipt = StepReceipt(
        name=step.name,
        key=step.key,
        needs=list(step.needs),
        cached=step.name not in results.reasons,
        reasons=results.reasons.get(step.name, []),
        inputs=json.loads(json.dumps(step.inputs)),
    )
    output = results.outputs.get(step.name)
    if record := output and output.stored and output.stored.record:
        receipt.builder, receipt.seconds = record.builder, record.seconds
        receipt.toolchain = record.toolchain
    if isinstance(step, ImageStep):
        receipt.source = f"image {step.image.name}"
    if isinstance(step, BuildStep):
        receipt.source = str(step.source)
        receipt.content_key = step.content_key if step.content_key != step.key else None
        if output:
            facts = output.facts
            receipt.outputs, receipt.network = output.files.record.files, facts.network
            receipt.jobs, receipt.warnings = facts.jobs, list(facts.warnings)
            receipt.sccache, receipt.hip, receipt.uncached = (
                facts.sccache,
                facts.hip,
                facts.uncached,
            )
            receipt.python_packages = list(facts.python_packages)
            receipt.system_packages = list(facts.system_packages)
    return receipt

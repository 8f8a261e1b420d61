"""Writes a build's output folder, leaving alone whatever kiln did not put there."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln import process
from kiln.build.results import Results
from kiln.errors import InputError, ServiceError
from kiln.files import LARGE, link_or_copy, signature, writing_to
from kiln.plan.steps import PREFIX_FILE
from kiln.receipt import RECEIPT, Receipt
from kiln.sources.tree import OUTPUT_MARKER, written_by_kiln
from kiln.wheels.folder import other_pythons

_PARTIAL = ".partial-"
# Another build holds the folder only while it copies its results.
LOCK_SECONDS = 600.0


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
    reports: Mapping[str, Path] | None = None,
    say: Callable[[str], None] = lambda _: None,
    check_cancelled: Callable[[], None] = lambda: None,
    only: Collection[str] | None = None,
) -> None:
    """Of two builds that write to one folder, the later one's result stands, whole.

    `only` names the steps whose wheels to write, if not all.
    """
    wheels = [wheel for step, wheel in results.delivered.items() if only is None or step in only]
    files = {f"wheels/{wheel.name}": wheel for wheel in wheels} | archives
    if results.plan.target == "kernels":
        entry = results.entries["kernels"]
        made = [name for name in entry.record.files if name.startswith("files/")]
        files |= {f"kernels/{name.removeprefix('files/')}": entry.folder / name for name in made}
    for step in results.plan.build_steps:
        if step.prefix and step.name == results.plan.target:
            files[f"{step.name}.tar"] = results.entries[step.name].folder / PREFIX_FILE
    with writing_to(out):
        (out / "wheels").mkdir(parents=True, exist_ok=True)
        with _locked(out, LOCK_SECONDS, say):
            _remove_partial(out)
            earlier = written_by_kiln(out)
            # A file of the user's that has a report's name stays.
            for name, path in (reports or {}).items():
                if name in earlier or not (out / name).exists():
                    files[name] = path
            _replace(out, files, receipt, earlier, check_cancelled)


def remove_other_pythons(out: Path) -> None:
    """What an earlier build wrote for them would be published with this one."""
    for folder in (each for each in other_pythons(out) if RECEIPT in written_by_kiln(each)):
        for name in (RECEIPT, *written_by_kiln(folder), OUTPUT_MARKER):
            if (folder / name).resolve().is_relative_to(folder.resolve()):
                (folder / name).unlink(missing_ok=True)
        for empty in (folder / "wheels", folder):
            with suppress(OSError):
                empty.rmdir()


def _replace(
    out: Path,
    files: Mapping[str, Path],
    receipt: Receipt,
    earlier: set[str],
    check_cancelled: Callable[[], None],
) -> None:
    """Put everything beside its place first. Only renames follow, and the receipt's is last."""
    with (
        tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=out) as folder,
        process.if_killed(["rm", "-rf", "--", folder]),
    ):
        Path(folder, ".gitignore").write_text("*\n")
        staged = {name: Path(folder, str(index)) for index, name in enumerate([*files, RECEIPT])}
        for name, source in files.items():
            _place(source, staged[name], out / name)
            check_cancelled()
        staged[RECEIPT].write_text(receipt.text(), encoding="utf-8")
        marker = Path(folder, str(len(staged)))
        marker.write_text("".join(f"{name}\n" for name in staged), encoding="utf-8")
        # From here to the last rename there is no receipt, so a kill cannot leave a wrong one.
        (out / RECEIPT).unlink(missing_ok=True)
        for name in earlier - staged.keys():
            if (out / name).resolve().is_relative_to(out.resolve()) and not (out / name).is_dir():
                (out / name).unlink(missing_ok=True)
        marker.replace(out / OUTPUT_MARKER)
        for name, path in staged.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(out / name)


def _place(source: Path, target: Path, earlier: Path) -> None:
    """A large file is linked. From another disk it is copied, unless the last build did that."""
    if source.stat().st_size < LARGE:
        shutil.copyfile(source, target)
    else:
        is_same = earlier.is_file() and signature(earlier) == signature(source)
        link_or_copy(earlier if is_same else source, target)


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
            time.sleep(0.1)
        yield
    finally:
        os.close(descriptor)


def _remove_partial(out: Path) -> None:
    """What a killed build was copying. Kiln numbers those files, which tells them from a user's."""
    for folder in filter(Path.is_dir, out.glob(f"{_PARTIAL}*")):
        if all(path.name.isdigit() or path.name == ".gitignore" for path in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)

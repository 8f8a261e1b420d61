"""Writes a build's output folder, leaving alone whatever kiln did not put there."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kiln.build.results import Results
from kiln.errors import InputError
from kiln.files import write_text
from kiln.plan.steps import PREFIX_FILE
from kiln.receipt import RECEIPT, Receipt
from kiln.sources.tree import OUTPUT_MARKER, written_by_kiln


def check_writable(out: Path) -> None:
    """Refuse now what would otherwise fail after the build."""
    nearest = next(path for path in (out / "wheels", *(out / "wheels").parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"{nearest} is not a folder that can be written to", "Choose another --out."
        )
    if (out / RECEIPT).exists() and RECEIPT not in written_by_kiln(out):
        raise InputError(f"{out / RECEIPT} is not kiln's", "Move it, or choose another --out.")


def write_output(
    out: Path,
    results: Results,
    receipt: Receipt,
    archives: dict[str, Path],
    reports: Mapping[str, Path] | None = None,
) -> None:
    """Copy everything beside its place first. Only renames follow, and the receipt's is last."""
    files = {f"wheels/{wheel.name}": wheel for wheel in results.delivered.values()} | archives
    if results.plan.target == "kernels":
        entry = results.entries["kernels"]
        made = [name for name in entry.record.files if name.startswith("files/")]
        files |= {f"kernels/{name.removeprefix('files/')}": entry.folder / name for name in made}
    for step in results.plan.build_steps:
        if step.prefix and step.name == results.plan.target:
            files[f"{step.name}.tar"] = results.entries[step.name].folder / PREFIX_FILE
    (out / "wheels").mkdir(parents=True, exist_ok=True)
    earlier = written_by_kiln(out)
    # A file of the user's that has a report's name stays.
    files |= {
        n: path for n, path in (reports or {}).items() if n in earlier or not (out / n).exists()
    }
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as folder:
        staged = {name: Path(folder, str(index)) for index, name in enumerate([*files, RECEIPT])}
        for name, source in files.items():
            shutil.copyfile(source, staged[name])
        staged[RECEIPT].write_text(receipt.text(), encoding="utf-8")
        # From here to the last rename there is no receipt, so a kill cannot leave a wrong one.
        (out / RECEIPT).unlink(missing_ok=True)
        for name in earlier - staged.keys():
            if (out / name).resolve().is_relative_to(out.resolve()):
                (out / name).unlink(missing_ok=True)
        write_text(out / OUTPUT_MARKER, "".join(f"{name}\n" for name in staged))
        for name, path in staged.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(out / name)

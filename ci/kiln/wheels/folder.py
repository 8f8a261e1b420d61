"""The wheels in a folder, checked against the receipt of the build that wrote them."""

import json
from pathlib import Path

from kiln.errors import InputError


def find(folder: Path) -> tuple[list[Path], Path | None]:
    """The wheels, and their receipt if they have one. `folder` may be a build's output."""
    if (folder / "wheels").is_dir() and not any(folder.glob("*.whl")):
        folder /= "wheels"
    wheels, receipt = sorted(folder.glob("*.whl")), folder.resolve().parent / "receipt.json"
    has_receipt = folder.resolve().name == "wheels" and receipt.is_file()
    if has_receipt and (missing := _declared(receipt).keys() - {path.name for path in wheels}):
        raise InputError(
            f"{min(missing)} is in {receipt}, but not in {folder}", "Put it back, or build again."
        )
    if not wheels:
        raise InputError(f"there is no wheel in {folder}", "Name the output folder of a build.")
    return wheels, receipt if has_receipt else None


def other_pythons(out: Path) -> list[Path]:
    """The folders inside a build's output that hold the outputs for its other Pythons."""
    return sorted(receipt.parent for receipt in out.glob("python3.*/receipt.json"))


def base_wheels(folder: Path) -> list[Path]:
    """All wheels but the engine's."""
    wheels, receipt = find(folder)
    steps = _declared(receipt) if receipt else {}
    return [path for path in wheels if steps.get(path.name) != "engine"]


def _declared(receipt: Path) -> dict[str, str]:
    try:
        return {
            each["filename"]: each["step"] for each in json.loads(receipt.read_bytes())["wheels"]
        }
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{receipt} is not a receipt of kiln's", "Build again.") from None

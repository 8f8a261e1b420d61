"""The wheels in a folder, held against the receipt of the build that wrote them."""

import json
from pathlib import Path

from kiln.errors import InputError


def base_wheels(folder: Path) -> list[Path]:
    """All wheels but the engine's. `folder` may be a build's output, or its wheels/."""
    if (folder / "wheels").is_dir() and not any(folder.glob("*.whl")):
        folder /= "wheels"
    wheels = {path.name: path for path in sorted(folder.glob("*.whl"))}
    receipt = folder.resolve().parent / "receipt.json"
    declared = _declared(receipt) if folder.resolve().name == "wheels" and receipt.is_file() else {}
    if missing := sorted(declared.keys() - wheels.keys()):
        raise InputError(
            f"{missing[0]} is in {receipt}, but not in {folder}", "Put it back, or build again."
        )
    if not wheels:
        raise InputError(f"there is no wheel in {folder}", "Name the output folder of a build.")
    return [path for name, path in wheels.items() if declared.get(name) != "engine"]


def _declared(receipt: Path) -> dict[str, str]:
    try:
        return {
            each["filename"]: each["step"] for each in json.loads(receipt.read_bytes())["wheels"]
        }
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{receipt} is not a receipt of kiln's", "Build again.") from None

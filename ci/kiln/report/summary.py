"""The few lines that end a build: what it made, and where that is."""

from pathlib import Path

from kiln.build.output import RECEIPT
from kiln.build.receipt import Receipt


def summary(receipt: Receipt, out: Path) -> str:
    rows = [("wheel", str(out / "wheels" / wheel.filename)) for wheel in receipt.wheels]
    if receipt.target == "kernels":
        rows.append(("kernels", str(out / "kernels")))
    for step, image in receipt.images.items():
        places = [place for place in (image.loaded, image.pushed) if place]
        if not places and (out / f"{step}.tar").exists():
            places.append(str(out / f"{step}.tar"))
        rows += [(step, place) for place in places]
    rows.append(("receipt", str(out / RECEIPT)))
    return "".join(f"{kind:<10}{place}\n" for kind, place in rows)

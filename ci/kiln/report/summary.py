"""The lines that end a build: where each output is."""

from pathlib import Path

from kiln.receipt import RECEIPT, Receipt
from kiln.report.files import PAGE
from kiln.sources.tree import written_by_kiln
from kiln.wheels.folder import other_pythons


def summary(receipt: Receipt, out: Path) -> str:
    wheels = (out / "wheels" / wheel.filename for wheel in receipt.wheels)
    rows = [("wheel", str(wheel)) for wheel in wheels if wheel.exists()]
    rows += [
        ("wheel", str(w)) for each in other_pythons(out) for w in sorted(each.glob("wheels/*"))
    ]
    if receipt.target == "kernels":
        rows.append(("kernels", str(out / "kernels")))
    if any(step.name == receipt.target and step.inputs.get("prefix") for step in receipt.steps):
        rows.append(("prefix", str(out / f"{receipt.target}.tar")))
    for step, image in receipt.images.items():
        places = [place for place in (image.loaded, image.pushed, image.staged) if place]
        if not places and (out / f"{step}.tar").exists():
            places.append(str(out / f"{step}.tar"))
        rows += [(step, place) for place in places]
    if PAGE in written_by_kiln(out):
        rows.append(("report", str(out / PAGE)))
    rows.append(("receipt", str(out / RECEIPT)))
    return "".join(f"{kind:<10}{place}\n" for kind, place in rows)

"""One timed build on an emptied builder, and what it must show."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.contenders import Contender, Kiln
from benchmarks.rig import run
from benchmarks.workload import COMPONENTS, LEAF
from kiln.oci.image import parse_manifest

_SMALL = 100_000


@dataclass(frozen=True)
class Run:
    row: str
    contender: str
    seconds: float
    # Pulling the pushed image and starting it, which is not part of `seconds`.
    check_seconds: float
    # To and from the registry and S3. Package mirrors are not counted.
    bytes_moved: int
    # The objects that sccache added to S3: it writes one for each compiler that it had to run.
    compiler_runs: int
    layers_pulled: int
    # What a user who has the previous image pulls.
    new_layers: int
    new_bytes: int
    # What this run should have shown, and did not.
    faults: tuple[str, ...]


def measure(contender: Contender, row: str) -> Run:
    rig = contender.rig
    before = () if row == "cold" else parse_manifest(rig.manifest(contender.prefix))[1]
    contender.workload.change(row)
    contender.prepare()
    rig.empty_docker()
    compiled = _compiled(contender)
    meters = (rig.s3_meter, rig.registry_meter)
    for meter in meters:
        meter.reset()
    os.sync()

    started = time.monotonic()
    contender.build()
    seconds = time.monotonic() - started

    moved = sum(meter.sent + meter.received for meter in meters)
    pulled = sum(map(rig.is_layer, rig.registry_meter.pulled))
    compiled = _compiled(contender) - compiled
    manifest = rig.manifest(contender.prefix)
    config, layers = parse_manifest(manifest)
    new = [layer for layer in layers if layer.digest not in {each.digest for each in before}]
    documents = len(manifest) + rig.blob(config).stat().st_size

    started = time.monotonic()
    faults = list(_wrong_outputs(contender))
    check_seconds = time.monotonic() - started
    if isinstance(contender, Kiln):
        shown = _shown(contender, compiled, pulled, len(new), documents)[row]
        faults += [claim for claim, holds in shown.items() if not holds]
    return Run(
        row=row,
        contender=contender.name,
        seconds=seconds,
        check_seconds=check_seconds,
        bytes_moved=moved,
        compiler_runs=compiled,
        layers_pulled=pulled,
        new_layers=len(new),
        new_bytes=sum(layer.size for layer in new) + documents if new else 0,
        faults=tuple(faults),
    )


def _compiled(contender: Contender) -> int:
    names = contender.rig.s3.objects(contender.sccache)
    return sum(not name.endswith(".sccache_check") for name in names)


def _wrong_outputs(contender: Contender) -> Iterator[str]:
    wheels = [path.name.lower() for path in contender.folder.glob("out/wheels/*.whl")]
    if sorted(name.partition("-")[0] for name in wheels) != sorted((*COMPONENTS, "motor")):
        yield "every wheel is on disk"
    start = ["docker", "run", "--rm", "--pull=always", "--network=none"]
    answer = run([*start, f"{contender.repository}:cpu", "python", "-m", "motor"]).strip()
    if answer != contender.workload.answer:
        yield "the image holds the change"


def _shown(
    kiln: Kiln, compiled: int, pulled: int, new_layers: int, documents: int
) -> dict[str, dict[str, bool]]:
    """For each row, its claims and whether this run bears them out."""
    steps = json.loads((kiln.folder / "out/receipt.json").read_bytes())["steps"]
    ran = {step["name"]: step for step in steps if not step["cached"]}
    requests = sum(
        sum(counts.values()) for step in ran.values() for counts in step["sccache"].values()
    )
    built = ran.keys() & set(COMPONENTS)
    return {
        "cold": {"each file is compiled once": built == set(COMPONENTS) and requests == compiled},
        # An emptied builder has no image, so it cannot start a container without pulling a layer.
        "nothing": {"no layer is pulled, and so no container started": not pulled},
        "pin": {"no other component is built": built == {LEAF}},
        "python": {
            "no compiler runs": not (compiled or requests),
            "no layer is pulled": not pulled,
            "users pull one layer and under 100 KB more": new_layers == 1 and documents < _SMALL,
        },
        "kernel": {"one file is compiled": compiled == 1},
    }

"""One timed build, and what it must show."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.contenders import Contender, DaggerCall, Kiln
from benchmarks.rig import traffic
from benchmarks.workloads import GPUS, HIP_FILES, LEAF
from kiln.oci.image import parse_manifest

_SMALL = 100_000
# The engine's own wheel and layer, up and down, with room to spare. The base is 50 times that.
_ENGINE_BYTES = 12_000_000


@dataclass(frozen=True)
class Run:
    row: str
    contender: str
    seconds: float
    # To and from the registry and S3. Package mirrors are not counted.
    bytes_moved: int
    # Read and written by every process of the machine.
    traffic: int
    # The objects that sccache added to S3: it writes one for each compiler that it had to run.
    compiler_runs: int
    layers_pulled: int
    # What a user who has the previous image pulls.
    new_layers: int = 0
    new_bytes: int = 0
    # What this run should have shown, and did not.
    faults: tuple[str, ...] = ()


def measure(contender: Contender, row: str, *, start_image: bool) -> Run:
    rig, has_pushed = contender.rig, not (contender.is_warm or row.endswith("cold"))
    before = parse_manifest(rig.manifest(contender.prefix))[1] if has_pushed else ()
    contender.workload.change(row)
    contender.prepare()
    compiled = _compiled(contender)
    meters = (rig.s3_meter, rig.registry_meter)
    for meter in meters:
        meter.reset()
    os.sync()

    so_far, started = traffic(), time.monotonic()
    contender.build()
    seconds, so_far = time.monotonic() - started, traffic() - so_far

    moved = sum(meter.sent + meter.received for meter in meters)
    pulled = sum(map(rig.is_layer, rig.registry_meter.pulled))
    run = Run(row, contender.name, seconds, moved, so_far, _compiled(contender) - compiled, pulled)
    documents = 0
    if not contender.is_warm:
        manifest = rig.manifest(contender.prefix)
        config, layers = parse_manifest(manifest)
        new = [layer for layer in layers if layer.digest not in {each.digest for each in before}]
        documents = len(manifest) + rig.blob(config).stat().st_size
        size = sum(layer.size for layer in new) + documents if new else 0
        run = replace(run, new_layers=len(new), new_bytes=size)
    faults = list(_wrong_outputs(contender, start_image))
    if isinstance(contender, Kiln):
        shown = _shown(contender, run, documents).get(row, {})
        faults += [claim for claim, holds in shown.items() if not holds]
    return replace(run, faults=tuple(faults))


def _compiled(contender: Contender) -> int:
    names = contender.rig.s3.objects(contender.sccache)
    return sum(not name.endswith(".sccache_check") for name in names)


def _wrong_outputs(contender: Contender, start_image: bool) -> Iterator[str]:
    workload = contender.workload
    found = {path.name.lower().partition("-")[0] for path in contender.folder.glob("out/wheels/*")}
    wanted = {"motor"} if workload.ONLY_ENGINE else {*workload.WHEELS}
    if not (isinstance(contender, DaggerCall) or wanted <= found):
        yield "every wheel that was asked for is on disk"
    if start_image and workload.HAS_IMAGE and contender.answer() != workload.answer:
        yield "the image holds the change"


def _shown(kiln: Kiln, run: Run, documents: int) -> dict[str, dict[str, bool]]:
    """For each row, its claims and whether this run bears them out."""
    steps = json.loads((kiln.folder / "out/receipt.json").read_bytes())["steps"]
    ran = {step["name"]: step for step in steps if not step["cached"]}
    requests = sum(sum(n.values()) for step in ran.values() for n in step["sccache"].values())
    containers = [name for name, step in ran.items() if step["jobs"]]
    components, compiled, files = {*kiln.workload.FETCHED}, run.compiler_runs, len(HIP_FILES)
    built = ran.keys() & components
    python = {
        "no compiler runs": not (compiled or requests),
        "no layer is pulled": not run.layers_pulled,
        "users pull one layer and under 100 KB more": run.new_layers == 1 and documents < _SMALL,
    }
    return {
        "cold": {"each file is compiled once": built == components and requests == compiled},
        # An emptied builder has no image, so it cannot start a container without pulling a layer.
        "nothing": {"no layer is pulled, and so no container started": not run.layers_pulled},
        "pin": {"no other component is built": built == {LEAF}},
        "python": python,
        "kernel": {
            "one file is compiled, in one container": (compiled, containers) == (1, ["kernels"])
        },
        "large-python": python | {"no byte of the base moves": run.bytes_moved < _ENGINE_BYTES},
        "warm-nothing": {"no step runs": not ran},
        "warm-python": {"no step needs a container": not containers},
        # Each file also has a part for the host, which holds the code of every target.
        "hip-ninth": {"device code is compiled for one target": compiled == 2 * files},
        "hip-one": {"no device code is compiled": compiled == files},
        "hip-cold": {"every file is split": compiled == (len(GPUS) + 1) * files},
    }

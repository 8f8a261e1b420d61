"""One timed build, and what it must show."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks.contenders import Contender, DaggerCall, Kiln
from benchmarks.workloads import GPUS, HIP_FILES, LEAF
from kiln.oci.image import parse_manifest

_SMALL = 100_000
# The engine's own wheel and layer, up and down, with room to spare.
_ENGINE_BYTES = 12_000_000


@dataclass(frozen=True)
class Run:
    row: str
    contender: str
    round: int
    # The number of a shard. Its row's own run then has the slowest shard plus the last pass.
    shard: int = 0
    seconds: float = 0
    # The most bytes that kiln's own process held.
    peak: int | None = None
    # To and from the registry and S3. Package mirrors are not counted.
    bytes_moved: int = 0
    # The files that were compiled, and the objects that sccache added to S3, if it is there.
    compiled: int = 0
    objects: int = 0
    layers_pulled: int = 0
    # What a user who has the previous image pulls.
    new_layers: int = 0
    new_bytes: int = 0
    # What this run should have shown, and did not.
    faults: Sequence[str] = ()
    # Why it has no figures.
    error: str = ""


def timed(contender: Contender, run: Run, build: Callable[[], None]) -> Run:
    rig, objects = contender.rig, contender.objects()
    meters = (rig.s3_meter, rig.registry_meter)
    for meter in meters:
        meter.reset()
    os.sync()

    started = time.monotonic()
    build()
    seconds = time.monotonic() - started

    return replace(
        run,
        seconds=round(seconds, 2),
        peak=contender.peak,
        bytes_moved=sum(meter.sent + meter.received for meter in meters),
        layers_pulled=sum(map(rig.is_layer, rig.registry_meter.pulled)),
        compiled=0 if run.shard else contender.misses(),
        objects=contender.objects() - objects,
    )


def measure(contender: Contender, run: Run, change: str, *, start_image: bool) -> Run:
    """Make a change, and time its build. `run` has only its names so far."""
    rig, pushes = contender.rig, contender.workload.HAS_IMAGE and not contender.is_warm
    has_pushed = pushes and change not in ("cold", "shards")
    before = parse_manifest(rig.manifest(contender.prefix))[1] if has_pushed else ()
    contender.prepare("cold" if change == "shards" else change, run.round)
    run, documents = timed(contender, run, contender.build), 0
    if pushes:
        manifest = rig.manifest(contender.prefix)
        config, layers = parse_manifest(manifest)
        new = [layer for layer in layers if layer.digest not in {each.digest for each in before}]
        documents = len(manifest) + rig.blob(config).stat().st_size
        size = sum(layer.size for layer in new) + documents if new else 0
        run = replace(run, new_layers=len(new), new_bytes=size)
    faults = list(_wrong_outputs(contender, start_image))
    if isinstance(contender, Kiln):
        shown = _shown(contender, run, documents).get(change, {})
    else:
        # A baseline whose cache does not work would flatter kiln.
        most = {"kernel": 1, "python": 0, "nothing": 0}.get(change, run.compiled)
        shown = {"the baseline compiles only what changed": run.compiled <= most}
    return replace(run, faults=faults + [claim for claim, holds in shown.items() if not holds])


def _wrong_outputs(contender: Contender, start_image: bool) -> Iterator[str]:
    workload, wheels = contender.workload, list(contender.folder.glob("out/wheels/*"))
    if not isinstance(contender, DaggerCall):
        if not {*workload.WHEELS} <= {path.name.lower().partition("-")[0] for path in wheels}:
            yield "every wheel that was asked for is on disk"
        elif not (workload.HAS_IMAGE or workload.is_in(wheels[0])):
            yield "the wheel holds the change"
    if start_image and workload.HAS_IMAGE and contender.answer() != workload.answer:
        yield "the image holds the change"


def _shown(kiln: Kiln, run: Run, documents: int) -> dict[str, dict[str, bool]]:
    """For each change, its claims and whether this run bears them out."""
    ran, components = kiln.steps_run(), {*kiln.workload.FETCHED}
    containers = [name for name, step in ran.items() if step["jobs"]]
    compiled, built = run.compiled, ran.keys() & components
    # Kiln first tries the compiler on a small file of its own.
    files, with_trial = len(HIP_FILES), len(HIP_FILES) + 1
    python = {"no step needs a container": not (containers or compiled)}
    if not kiln.is_warm:
        python |= {
            "no layer is pulled": not run.layers_pulled,
            "users pull one layer, and under 100 KB": run.new_layers == 1 and documents < _SMALL,
            "no byte of the base moves": run.bytes_moved < _ENGINE_BYTES,
        }
    return {
        "cold": {"every component is compiled": built == components},
        "shards": {"the last pass compiles nothing": not compiled},
        # An emptied builder has no image, so it cannot start a container without pulling a layer.
        "nothing": {"no step runs, and no layer is pulled": not (ran or run.layers_pulled)},
        "pin": {"no other component is built": built == {LEAF}},
        "python": python,
        "kernel": {"one file is compiled, in one container": compiled == len(containers) == 1},
        # Each file also has a part for the host, which holds the code of every target.
        "ninth": {"device code is compiled for one target": run.objects <= 2 * with_trial},
        "one": {"no device code is compiled": run.objects <= with_trial},
        "nine": {"every file is split": run.objects >= (len(GPUS) + 1) * files},
    }

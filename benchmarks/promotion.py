"""`kiln promote` beside docker pull, tag and push, on an image that does not compress."""

import json
import random
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import anyio
from meter import Meter, metering

from benchmarks.rig import KILN, Rig, run, say
from kiln.execute import packing
from kiln.host.environment import host_registries
from kiln.host.state import HostState
from kiln.oci.reference import Reference

_LAYERS, _LAYER_SIZE = 4, 250_000_000
_COMMIT = "c0ffee00"
_STACK = {
    "name": "promoted",
    "variants": {"cpu": {"toolchain": "debian-cpu"}},
    "release": {"tags": ["{name}"], "base_tags": []},
}


def promotion(rig: Rig, rounds: int) -> Iterator[list[str]]:
    folder = rig.work / "projects" / "promoted"
    folder.mkdir(parents=True)
    (folder / "kiln.yaml").write_text(json.dumps(_STACK))
    staging = f"{rig.registry_meter.address}/staging"
    image, named = anyio.run(_push, staging, folder), ["--commit", _COMMIT, "--staging", staging]
    run([*KILN, "manifest", *named, "--add", image, "--version", "1.0"], folder)

    def by_kiln(target: str) -> None:
        run([*KILN, "promote", "--channel", "nightly", *named, "--to", target], folder)

    def by_docker(target: str) -> None:
        run(["docker", "pull", image])
        for tag in (f"nightly-{_COMMIT}", "nightly"):
            run(["docker", "tag", image, f"{target}:{tag}"])
            run(["docker", "push", f"{target}:{tag}"])

    with metering(HostState.load().registry_port or 0) as other:
        # Under another host's name, both clients take it for another registry.
        other.address = other.address.replace("127.0.0.1", "localhost")
        for place, meter in (("The same registry", rig.registry_meter), ("Another", other)):
            for name, way in (("`kiln promote`", by_kiln), ("pull, tag and push", by_docker)):
                runs = [_once(rig, other, meter, way) for _ in range(rounds)]
                say(f"{place}, {name}: {runs}")
                seconds, moved = map(median, zip(*runs, strict=True))
                yield [place, name, f"{seconds:.1f}", f"{moved / 1e6:.2f}"]


def _once(rig: Rig, other: Meter, to: Meter, way: Callable[[str], None]) -> tuple[float, int]:
    rig.empty_docker()
    meters = (rig.registry_meter, other)
    for meter in meters:
        meter.reset()
    started = time.monotonic()
    way(f"{to.address}/{uuid.uuid4().hex}")
    return time.monotonic() - started, sum(meter.sent + meter.received for meter in meters)


async def _push(repository: str, work: Path) -> str:
    noise, packed = random.Random(0), []
    for index in range(_LAYERS):
        info = f"noise{index}-1.0.dist-info"
        with zipfile.ZipFile(wheel := work / f"noise{index}-1.0-py3-none-any.whl", "w") as archive:
            archive.writestr(f"noise{index}.bin", noise.randbytes(_LAYER_SIZE))
            archive.writestr(f"{info}/METADATA", f"Name: noise{index}\nVersion: 1.0\n")
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr(f"{info}/RECORD", "")
        packed += packing.wheel_layers(wheel, "3.13", [], work)
    async with host_registries() as registries:
        target = Reference.parse(f"{repository}:built")
        await registries.push(target, packing.as_image(packed, "linux/amd64"), work)
    return str(target)

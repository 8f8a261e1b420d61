"""The checks of an image that read its layers and configuration, and start no container."""

import io
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO

from anyio import to_thread

from kiln.binaries import elf
from kiln.binaries.elf import Region
from kiln.binaries.library import FAMILIES, Library, newest, numbered
from kiln.checks.leaks import Secrets, leak
from kiln.checks.wheel import check_cpus, over_budget, symbol_needed
from kiln.errors import KilnError
from kiln.oci.image import FOREIGN, PACKAGES, Image
from kiln.oci.layers import STATUS, Inventory, files_of
from kiln.oci.registry import Registries
from kiln.plan.steps import Plan
from kiln.stack.fields import PLATFORMS
from kiln.wheels import tags

# This label records the system image's newest symbol versions, so later builds need no layers.
_ABI_LABEL = "kiln.abi"

_RUNTIME_LIBRARY = re.compile(
    r"(/usr)?(/local)?/lib(64)?(/[\w-]+-gnu)?/lib(c\.so\.6|c-[0-9.]+\.so|stdc\+\+\.so[0-9.]+)"
)
_ALSO_RUNS = {"x86_64": "i686", "aarch64": "armv7l"}
_IN_SYSTEM = "{path} of the system image"
_CONFIGURATION = ("/etc/", "/root/", "/home/")


def check_toolchain(image: Image, secrets: Secrets, name: str = "toolchain") -> None:
    for layer in image.distinct_layers if secrets.values else ():
        for path, _, content in files_of(layer):
            secrets.refuse_in(content, f"{path} of the {name} image")


def check_system(plan: Plan, image: Image, secrets: Secrets) -> Image:
    """Check every layer of the system image, including files that a later layer deletes.

    Returns the image with its ABI label and the list of its packages.
    """
    machine, defined = PLATFORMS[plan.platform], dict[str, list[str]]()
    strict = secrets.also(b"SCCACHE_", "a setting of sccache")
    check_settings("system", image, secrets)
    inventory, cpus = Inventory(), dict[str, str]()
    for path, size, content in chain.from_iterable(map(files_of, image.layers)):
        where, start = f"{path} of the system image", content.read(-1 if path == STATUS else 20)
        inventory.note(path, start)
        if (cpu := elf.cpu_of(start)) and cpu != _ALSO_RUNS[machine]:
            # A later layer may replace the file, but the earlier one is still shipped.
            cpus[path] = cpu if cpu != machine else cpus.get(path, cpu)
        if path.endswith("/sccache/config"):
            raise leak(where, "a setting of sccache")
        defined.pop(path.replace("/.wh.", "/"), None)
        if cpu == machine and _RUNTIME_LIBRARY.fullmatch(path):
            defined[path] = _versions_defined(start, size, content)
        else:
            (strict if path.startswith(_CONFIGURATION) else secrets).refuse_in(
                content, where, start
            )
    excused = check_cpus(plan, cpus, _IN_SYSTEM)
    abi = " ".join(f"{name}_{number}" for name, number in newest(chain(*defined.values())).items())
    settings = image.config.get("config") or {}
    labels = (settings.get("Labels") or {}) | {_ABI_LABEL: abi}
    found = {"config": settings | {"Labels": labels}, PACKAGES: inventory.packages()}
    return Image(image.config | found | ({FOREIGN: excused} if excused else {}), image.layers)


async def recheck_system(plan: Plan, image: Image, registries: Registries, work: Path) -> None:
    """Check a cached system image against the current limits, without reading its layers."""
    check_cpus(plan, image.config.get(FOREIGN, {}), _IN_SYSTEM)
    await check_size(plan, "system", image, registries, work)


def check_settings(name: str, image: Image, secrets: Secrets) -> None:
    where, settings = f"the {name} image's configuration", image.config.get("config") or {}
    texts = [*(settings.get("Env") or []), *(settings.get("Labels") or {}).values()]
    secrets.refuse_in(io.BytesIO("\n".join([*texts, repr(settings)]).encode()), where)
    for variable in settings.get("Env") or []:
        if variable.startswith("SCCACHE_"):
            raise leak(where, f"the setting {variable.partition('=')[0]}")


def check_abi(system: Image, wheels: Mapping[str, Sequence[Library]], machine: str) -> None:
    label = system.config["config"]["Labels"].get(_ABI_LABEL, "")
    available = dict(filter(None, map(numbered, label.split())))
    for step, libraries in wheels.items():
        for need in tags.system_needs([each for each in libraries if each.machine == machine]):
            family, number = numbered(need[1]) or ("", ())
            if family in FAMILIES and number > available.get(family, ()):
                has = (
                    f"{family}_{'.'.join(map(str, available[family]))}"
                    if family in available
                    else ""
                )
                raise KilnError(
                    f'"{step}": {symbol_needed(*need)}, but the runtime image has {has or "none"}',
                    "Use a runtime image and a libstdc++ at least as new as the toolchain's.",
                )


async def check_size(
    plan: Plan, name: str, image: Image, registries: Registries, work: Path
) -> None:
    layers, checks = image.distinct_layers, plan.checks
    largest = max(layers, key=lambda layer: layer.size)
    for subject, judged, key, budget in (
        (f"the largest layer of the {name} image", [largest], "layer_size", checks.layer_size),
        (f"the {name} image", layers, "image_size", checks.image_size),
    ):
        if budget and (found := sum(layer.size for layer in judged)) > budget:
            here = await registries.download(Image({}, tuple(judged)), work)
            raise over_budget(subject, found, key, budget, await to_thread.run_sync(_sizes, here))


def _sizes(image: Image) -> dict[str, int]:
    return {path: size for layer in image.layers for path, size, _ in files_of(layer)}


def _versions_defined(start: bytes, size: int, content: IO[bytes]) -> list[str]:
    with tempfile.TemporaryFile() as copy:
        copy.write(start)
        shutil.copyfileobj(content, copy)
        copy.flush()
        return list(elf.Elf(Region(copy.fileno(), 0, size)).versions_defined())

"""Has the image's own Python compile a wheel's files. The store keeps the result by their hashes,
so a new version, new kernels or an edit to a verbatim file starts no container for it.
"""

import re
import tempfile
import time
import zipfile
from collections.abc import Collection
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import anyio

from kiln.binaries.library import open_wheel
from kiln.builders.protocol import ContainerError, Task
from kiln.execute.context import Context
from kiln.execute.installing import site_packages
from kiln.execute.results import Results
from kiln.files import sha256_json
from kiln.oci.image import PACKAGES
from kiln.plan import cache_versions
from kiln.plan.steps import AssemblyStep, BuildStep, ImageRecipe, ImageStep
from kiln.report import failure
from kiln.sources.kinds import NoSource
from kiln.store.protocol import Entry, Record
from kiln.tasks import in_thread

_MODULE = re.compile(r"(?:[^/]+\.data/(?:pure|plat)lib/|(?![^/]+\.data/))(.+\.py)")


class Bytecode:
    def __init__(self, results: Results, context: Context) -> None:
        self._results, self._context = results, context
        # A container uses every CPU.
        self._turn = anyio.Lock()

    def inputs(self, image: AssemblyStep) -> dict[str, object]:
        """All that the bytecode depends on, but for the files."""
        packages = self._results.images["system"].config.get(PACKAGES, [])
        return {
            "system": self._up_to_python().inputs,
            "python": [each for each in packages if each.startswith(f"python{image.python}=")],
            "kiln": {"layer": cache_versions.LAYER},
        }

    async def of(self, name: str, image: AssemblyStep, without: Collection[str]) -> Path | None:
        """A zip file to unpack at the image's root, unless the step's wheel has no Python."""
        context, wheel = self._context, self._results.wheels[name]
        folder = Path(tempfile.mkdtemp(dir=context.work))
        task = Task(folder, context.logs / f"{name}-bytecode.log")
        files = await in_thread(_gather, wheel, without, site_packages(image.python), task.source)
        if not files:
            return None
        inputs = self.inputs(image) | {"files": sha256_json(files)}
        key, stores, warn = sha256_json(["bytecode", inputs]), context.stores, context.progress.warn
        if (entry := await in_thread(stores.get, key, folder, warn)) is None:
            seconds = await self._compile(name, task)
            record = Record(
                step=f"{name}-bytecode",
                builder=context.builder.name,
                seconds=seconds,
                inputs=inputs,
            )
            made = Entry(await in_thread(record.of, task.out), task.out)
            entry = await in_thread(stores.put, key, made, folder, warn)
        return entry.folder / "bytecode.zip"

    async def _compile(self, name: str, task: Task) -> float:
        builder, owner = self._context.builder, self._results.plan.steps[name]
        image = await self._image()
        step = BuildStep(
            name=f"{name}-bytecode",
            output="files",
            source=NoSource(),
            image=image,
            env={},
            command=None,
            secrets=(),
            wanted=(),
            sees={},
            memory_per_job=None,
            cache="kiln-bytecode",
            shared_layers=len(image.layers),
            nonce=owner.nonce if isinstance(owner, BuildStep) else "",
            script="bytecode.py",
        )
        task.needs.mkdir()
        async with self._turn, builder.connect():
            started = time.monotonic()
            try:
                await builder.run(step, task)
            except ContainerError:
                raise failure.explain(f'the bytecode of "{name}"', task.log) from None
        return round(time.monotonic() - started, 1)

    async def _image(self) -> ImageRecipe:
        """The system image where a registry has it, or a released image that was built on it."""
        system, first = self._results.images["system"], self._up_to_python()
        if "system" not in self._results.reasons:
            for place in filter(None, (system.address, system.origin)):
                if (place.tag or place.digest) and (
                    digest := await self._context.registries.resolve(place)
                ):
                    return replace(first, base=str(place.at(digest)), layers=())
        return first

    def _up_to_python(self) -> ImageRecipe:
        """The start of the system image, as far as the layer that has its Python."""
        system = self._results.plan.steps["system"]
        assert isinstance(system, ImageStep)
        layers = system.image.layers
        first = next(number for number, layer in enumerate(layers) if layer.python)
        return replace(system.image, layers=layers[: first + 1])


def _gather(wheel: Path, without: Collection[str], site: str, folder: Path) -> dict[str, str]:
    """Write the wheel's modules to a zip file in `folder`, and return the hash of each."""
    folder.mkdir()
    hashes = {}
    with open_wheel(wheel) as archive, zipfile.ZipFile(folder / "python.zip", "w") as modules:
        for member in sorted(set(archive.namelist()) - set(without)):
            if found := _MODULE.fullmatch(member):
                path, content = f"{site.lstrip('/')}/{found[1]}", archive.read(member)
                modules.writestr(zipfile.ZipInfo(path), content)
                hashes[path] = sha256(content).hexdigest()
    return hashes

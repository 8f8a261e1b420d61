"""Gives the layers of a step's output. Each is packed once, and then kept."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio

from kiln.checks import image as gates
from kiln.execute import layers, stored_images
from kiln.execute.bytecode import Bytecode
from kiln.execute.context import Context
from kiln.execute.layers import WheelLayer
from kiln.execute.lookup import entry_of
from kiln.execute.results import Results
from kiln.oci.image import FOLDERS
from kiln.oci.layers import Folders
from kiln.plan.steps import VENV, AssemblyStep
from kiln.tasks import in_thread

Pack = Callable[[], Awaitable[list[WheelLayer]]]


class Packer:
    def __init__(self, results: Results, context: Context) -> None:
        self._results, self._context = results, context
        self._layers: dict[str, list[WheelLayer]] = {}
        self._bytecode = Bytecode(results, context)
        # The base and the runtime image share layers.
        self._locks = {name: anyio.Lock() for name in results.plan.steps}

    async def layers_of(self, name: str, image: AssemblyStep) -> list[WheelLayer]:
        async with self._locks[name]:
            if name not in self._layers:
                is_prefix = name in image.prefixes
                self._layers[name] = await (self._prefix if is_prefix else self._wheel)(name, image)
        return self._layers[name]

    @property
    def folders(self) -> Folders:
        return Folders.model_validate(self._results.images["system"].config.get(FOLDERS, {}))

    async def _prefix(self, name: str, image: AssemblyStep) -> list[WheelLayer]:
        beneath = layers.around(image.prefixes[name], self.folders)

        async def pack() -> list[WheelLayer]:
            tar, work = await self._file(name), self._context.work
            return await in_thread(layers.prefix_layers, tar, image.prefixes[name], work, beneath)

        key = layers.key(self._results.records[name].files, image.python, (), None, beneath)
        return await self._kept(name, key, pack)

    async def _wheel(self, name: str, image: AssemblyStep) -> list[WheelLayer]:
        """The kernels' layer has a key of its own, which no edit to Python changes."""
        record, python, work = self._results.records[name], image.python, self._context.work
        kernels = record.report.get("kernel_files", [])
        plain = [] if image.verbatim_bytecode else record.report.get("verbatim_files", [])
        beneath = layers.around(VENV, self.folders)
        pack = partial(layers.wheel_layers, beneath=beneath)

        async def pack_kernels() -> list[WheelLayer]:
            wheel = await self._file(name)
            return await in_thread(pack, wheel, python, kernels, work, None, "kernels")

        async def pack_rest() -> list[WheelLayer]:
            wheel = await self._file(name)
            made = await self._bytecode.of(name, image, plain)
            return await in_thread(pack, wheel, python, kernels, work, made, "rest")

        found = []
        if kernels:
            hashes = {"kernels": record.report["kernels_hash"]}
            key = layers.key(hashes, python, kernels, None, beneath)
            (layer,) = await self._kept(name, key, pack_kernels)
            # Its bytes are the same in every version of the wheel.
            filename = self._results.outlines[name].name
            found.append(replace(layer, description=f"kernels of {filename}"))
        bytecode = [self._bytecode.inputs(image), plain]
        key = layers.key(record.files, python, kernels, bytecode, beneath)
        return found + await self._kept(name, key, pack_rest)

    async def _file(self, name: str) -> Path:
        entry = await in_thread(entry_of, name, self._results, self._context)
        (file,) = entry.record.files
        return entry.folder / file

    async def _kept(self, name: str, key: str, pack: Pack) -> list[WheelLayer]:
        context, plan = self._context, self._results.plan
        if image := await context.images.get("wheel", key, context.progress.warn):
            return layers.of_image(image)
        if (image := await in_thread(stored_images.get, key, context)) is None:
            image = layers.as_image(await pack(), plan.platform)
            await gates.check_size(plan, f'"{name}"', image, context.registries, context.work)
            if not context.images.own:
                inputs = self._results.records[name].files
                await in_thread(stored_images.put, key, f"{name}-layer", inputs, image, context)
        return layers.of_image(await context.images.put("wheel", key, image, context.work))

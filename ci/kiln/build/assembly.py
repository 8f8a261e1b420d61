"""Makes a build's base, runtime and test images. A wheel is packed once, for all builds."""

from functools import partial

import anyio

from kiln.build import copies, layers, refused, workspace
from kiln.build.bytecode import Bytecode
from kiln.build.context import Context
from kiln.build.image_config import assemble
from kiln.build.layers import WheelLayer
from kiln.build.results import Results
from kiln.gates import image as gates
from kiln.gates.leaks import Secrets
from kiln.oci.folders import Folders
from kiln.oci.labels import FOLDERS
from kiln.plan.steps import AssemblyStep
from kiln.stack.fields import PLATFORMS
from kiln.tasks import in_thread

# In the image store, the kind of tag which says that an image has passed a check.
CHECKED = "checked"


class Assembler:
    def __init__(self, results: Results, context: Context) -> None:
        self._results = results
        self._context = context
        self._layers: dict[str, list[WheelLayer]] = {}
        self._bytecode = Bytecode(results, context)
        # The base and the runtime image share layers.
        self._locks = {name: anyio.Lock() for name in results.plan.steps}

    async def assemble(self, step: AssemblyStep) -> None:
        results, context, plan = self._results, self._context, self._results.plan
        libraries = {name: results.libraries(name) for name in step.wheels}
        gates.check_abi(results.images["system"], libraries, PLATFORMS[plan.platform])
        async with anyio.create_task_group() as tasks:
            for name in step.wheels:
                tasks.start_soon(self._need_layers, name, step)
        added = [layer for name in step.tools for layer in layers.of_image(results.images[name])]
        added += [layer for name in step.wheels for layer in self._layers[name]]
        if step.copies:
            added.append(await in_thread(self._copy_files, step))
        if step.files:
            added.append(await in_thread(workspace.layer, step.files, context.work))
        image = assemble(results.images["system"], added, step)
        gates.check_settings(step.name, image, Secrets.of(context.fetcher.settings))
        # The budgets are for what users pull.
        if step.files is None:
            with refused.setting_image_aside(step.name, image, context):
                await gates.check_size(plan, step.name, image, context.registries, context.work)
        # Only an image that has passed its check is kept.
        passed = await context.images.find(CHECKED, step.check_key, image)
        if passed and (place := await context.images.find(step.name, step.key, image)):
            image = image.held_by(place)
            results.checked.add(step.name)
        results.images[step.name] = image

    def _copy_files(self, step: AssemblyStep) -> WheelLayer:
        results, context = self._results, self._context
        folders = Folders.model_validate(results.images["system"].config.get(FOLDERS, {}))
        layer = copies.layer(step.copies, folders, context.work)
        alone = layers.as_image([layer], results.plan.platform)
        gates.check_toolchain(alone, Secrets.of(context.fetcher.settings), step.name)
        return layer

    async def _need_layers(self, name: str, step: AssemblyStep) -> None:
        async with self._locks[name]:
            if name not in self._layers:
                self._layers[name] = await self._get_or_pack(name, step)

    async def _get_or_pack(self, name: str, step: AssemblyStep) -> list[WheelLayer]:
        context, record = self._context, self._results.records[name]
        kernels = record.report.get("kernel_files", [])
        plain = [] if step.verbatim_bytecode else record.report.get("verbatim_files", [])
        is_prefix = name in step.prefixes
        python = None if is_prefix else [self._bytecode.inputs(step), plain]
        key = layers.key(record.files, step.python, kernels, python)
        if (image := await context.images.get("wheel", key, context.progress.warn)) is None:
            (file,) = (self._results.entries[name].folder / each for each in record.files)
            if is_prefix:
                pack = partial(layers.prefix_layers, file, step.prefixes[name], context.work)
            else:
                made = await self._bytecode.of(name, step, plain)
                pack = partial(layers.wheel_layers, file, step.python, kernels, context.work, made)
            packed = await in_thread(pack)
            image = layers.as_image(packed, self._results.plan.platform)
            plan = self._results.plan
            await gates.check_size(plan, f'"{name}"', image, context.registries, context.work)
            image = await context.images.put("wheel", key, image, context.work)
        return layers.of_image(image)


async def store_checked(results: Results, context: Context) -> None:
    """Note that the images have passed, and keep them so that no build checks them again."""
    for name, image in results.deliverable.items():
        step = results.plan.steps[name]
        if isinstance(step, AssemblyStep) and name not in results.checked:
            results.images[name] = await context.images.put(name, step.key, image, context.work)
            await context.images.put(CHECKED, step.check_key, results.images[name], context.work)
            results.checked.add(name)

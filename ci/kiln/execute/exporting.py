"""Makes the toolchain, system and test-tools images on the builder, and stores them."""

import shutil
import time
from dataclasses import replace

from kiln.builders.protocol import Task
from kiln.checks import image as gates
from kiln.checks.leaks import Secrets
from kiln.execute import refused, stored_images
from kiln.execute.context import Context
from kiln.execute.image_config import normalised
from kiln.execute.layers import WheelLayer, as_image
from kiln.execute.results import Results
from kiln.execute.storing import new_record, store_in_thread
from kiln.oci.image import FOLDERS, Image
from kiln.oci.layers import Folders
from kiln.plan.steps import ImageRecipe, ImageStep
from kiln.tasks import in_thread


class Exporter:
    def __init__(self, results: Results, context: Context) -> None:
        self.plan, self.results, self.context = results.plan, results, context

    async def export(self, step: ImageStep, task: Task) -> None:
        context, started = self.context, time.monotonic()
        if step.parent:
            image = await self._export_top(step.image, self.results.images[step.parent], task)
        else:
            image = normalised(await context.builder.export(step.image, task))
        secrets = Secrets.of(context.fetcher.settings)
        if step.name == "system":
            with refused.setting_image_aside(step.name, image, context):
                image = await in_thread(gates.check_system, self.plan, image, secrets)
                await gates.check_size(self.plan, step.name, image, context.registries, task.folder)
            folders = await in_thread(Folders.of, image.layers)
            image = Image(image.config | {FOLDERS: folders.model_dump(mode="json")}, image.layers)
        else:
            await in_thread(gates.check_toolchain, image, secrets, step.name)
        if context.images.own:
            self.results.images[step.name] = image
            await self.store(step)
        else:
            image.write_layout(task.out)
            record = new_record(step, context, started, report=stored_images.describe(image))
            hashes = stored_images.known_hashes(image)
            entry = await store_in_thread(self.plan, step, record, task.out, context, hashes=hashes)
            self.results.add(step.name, entry)
            await in_thread(shutil.rmtree, task.folder)

    async def _export_top(self, recipe: ImageRecipe, parent: Image, task: Task) -> Image:
        """The last layer of a recipe, built on the parent itself if a registry has that."""
        if parent.address:
            recipe = replace(recipe, base=str(parent.address), layers=recipe.layers[-1:])
        whole = await self.context.builder.export(recipe, task)
        *below, top = whole.config["rootfs"]["diff_ids"]
        if below != parent.config["rootfs"]["diff_ids"]:
            self.context.progress.warn(
                "the tests' packages were installed on another build of the system image. "
                "Use --image-store to prevent that"
            )
        layer = WheelLayer(whole.layers[-1], top, "the tests' packages")
        return as_image([layer], recipe.platform)

    async def recheck(self, step: ImageStep) -> None:
        context, image = self.context, self.results.images[step.name]
        with refused.setting_image_aside(step.name, image, context):
            await gates.recheck_system(self.plan, image, context.registries, context.work)

    async def store(self, step: ImageStep) -> None:
        """Put its image in the image store, if there is one."""
        context, images = self.context, self.results.images
        images[step.name] = await context.images.put(
            step.name, step.key, images[step.name], context.work
        )

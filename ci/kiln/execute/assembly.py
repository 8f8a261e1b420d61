"""Makes a build's base, runtime and test images. A wheel is packed once, for all builds."""

from kiln.checks import image as gates
from kiln.checks.leaks import Secrets
from kiln.execute import copies, layers, passes, refused, workspace
from kiln.execute.context import Context
from kiln.execute.image_config import assemble
from kiln.execute.layers import WheelLayer
from kiln.execute.packing import Packer
from kiln.execute.results import Results
from kiln.plan.steps import AssemblyStep
from kiln.stack.fields import PLATFORMS
from kiln.tasks import each, in_thread


class Assembler:
    def __init__(self, results: Results, context: Context) -> None:
        self._results = results
        self._context = context
        self._packer = Packer(results, context)

    async def assemble(self, step: AssemblyStep) -> None:
        results, context, plan = self._results, self._context, self._results.plan
        libraries = {name: results.libraries(name) for name in step.wheels}
        gates.check_abi(results.images["system"], libraries, PLATFORMS[plan.platform])
        packed = await each(lambda name: self._packer.layers_of(name, step), step.wheels)
        added = [layer for name in step.tools for layer in layers.of_image(results.images[name])]
        added += [layer for own in packed for layer in own]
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
        results.images[step.name] = await passes.recall(step, image, results, context)

    def _copy_files(self, step: AssemblyStep) -> WheelLayer:
        results, context = self._results, self._context
        layer = copies.layer(step.copies, self._packer.folders, context.work)
        alone = layers.as_image([layer], results.plan.platform)
        gates.check_toolchain(alone, Secrets.of(context.fetcher.settings), step.name)
        return layer

"""Builds what a step needs, and stops where that step's own container would start."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

import anyio

from kiln.builders.protocol import Builder, Capacity, Task
from kiln.errors import InputError, choices
from kiln.execute.context import Context
from kiln.execute.runner import run_plan
from kiln.oci.image import Image
from kiln.plan.actions import force
from kiln.plan.steps import BuildStep, ImageRecipe, Plan


def require_container(plan: Plan) -> None:
    name, compiled = plan.target, [step.name for step in plan.build_steps if not step.prebuilt]
    if name not in compiled:
        raise InputError(f'"{name}" runs no compiler, so it has no shell', choices(name, compiled))


async def target_of(plan: Plan, context: Context) -> tuple[BuildStep, Task]:
    """What the builder would be given for the plan's target."""
    up_to = _UpTo(context.builder, plan.target, anyio.CancelScope(), name=context.builder.name)
    with up_to.build, context.progress.showing(plan.steps):
        await run_plan(force(plan, [plan.target]), replace(context, builder=up_to))
    assert up_to.reached, "a forced step always runs"
    return up_to.reached


@dataclass
class _UpTo:
    """A builder that stops the build where one step's container would start."""

    inner: Builder
    step: str
    build: anyio.CancelScope
    reached: tuple[BuildStep, Task] | None = None
    name: str = "bake"

    def connect(self) -> AbstractAsyncContextManager[None]:
        return self.inner.connect()

    async def prepare(self, image: ImageRecipe, task: Task) -> Capacity:
        return await self.inner.prepare(image, task)

    async def export(self, image: ImageRecipe, task: Task) -> Image:
        return await self.inner.export(image, task)

    async def run(self, step: BuildStep, task: Task) -> None:
        if step.name == self.step:
            self.reached = step, task
            self.build.cancel()
            await anyio.sleep_forever()
        await self.inner.run(step, task)

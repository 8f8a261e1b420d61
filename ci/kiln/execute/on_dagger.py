"""Hands a build's image to a Dagger engine, and checks it there."""

from functools import partial

import dagger

from kiln.builders.dagger import DaggerBuilder, run_in
from kiln.execute.check import check_image
from kiln.execute.context import Context
from kiln.execute.results import Results


async def container_of(
    results: Results, context: Context, builder: DaggerBuilder
) -> dagger.Container:
    image = results.images[results.plan.target]
    return await builder.pulled(image, context.registries, context.work)


async def check(results: Results, context: Context, builder: DaggerBuilder) -> None:
    with context.progress.running("check"):
        async with builder.connect():
            container = await container_of(results, context, builder)
            # The upload of a large image must not count against the check's time limit.
            await check_image(results, partial(run_in, container), context)

"""Checks a build's images, and then hands them over: to Docker, a registry, or a file."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio import to_thread

from kiln.build.assembly import keep_checked
from kiln.build.check import check_image
from kiln.build.context import Context
from kiln.build.results import Results
from kiln.errors import ServiceError
from kiln.images.reference import Reference
from kiln.release.built import NO_EXTRAS, Extras, push_built

if TYPE_CHECKING:
    from docker import DockerClient


@dataclass(frozen=True)
class Order:
    """What is to become of the images."""

    tag: Reference
    push: Reference | None
    # Whether they are wanted on this machine, which takes all their layers.
    local: bool
    check: bool
    extras: Extras = NO_EXTRAS


@dataclass
class Delivery:
    """Step -> where its image went, or for archives, the output's name -> the file."""

    loaded: dict[str, str] = field(default_factory=dict)
    pushed: dict[str, str] = field(default_factory=dict)
    archives: dict[str, Path] = field(default_factory=dict)


async def deliver(results: Results, context: Context, order: Order) -> Delivery:
    plan, progress, delivery = results.plan, context.progress, Delivery()
    passed = plan.target in results.checked
    order = replace(order, check=order.check and not passed)
    if not order.check:
        progress.mark("check", "stored" if passed else "skipped")
    if order.check or order.local:
        await _bring_here(results, context, order, delivery)
    if order.check:
        await keep_checked(results, context)
    if push := order.push:
        with progress.running("push"):
            for step in results.deliverable:
                target = replace(push, tag=plan.tag(step, push.tag))
                pushed = await push_built(results, context, step, target, order.extras)
                delivery.pushed[step] = str(pushed)
    return delivery


async def _bring_here(results: Results, context: Context, order: Order, delivery: Delivery) -> None:
    # The Docker SDK takes long to import, and a build that only pushes does without it.
    from docker.errors import DockerException
    from requests import RequestException

    from kiln.machine import engines

    if client := engines.find_docker():
        try:
            with context.progress.running("check" if order.check else "load"):
                delivery.loaded = await _load_and_check(client, results, context, order)
        except (DockerException, RequestException) as error:
            raise ServiceError(
                f"Docker did not take the image: {error}", "Check its free space, and try again."
            ) from error
        return
    if order.check:
        await _check_on_dagger(results, context)
    if not order.push:
        for step, image in results.deliverable.items():
            archive = delivery.archives[f"{step}.tar"] = context.work / f"{step}.tar"
            whole = await context.registries.download(image, context.work)
            name = f"{order.tag.name}:{results.plan.tag(step, order.tag.tag)}"
            await to_thread.run_sync(whole.write_archive, archive, name)


async def _load_and_check(
    client: "DockerClient", results: Results, context: Context, order: Order
) -> dict[str, str]:
    """An image gets its name only once it has passed, so a name never points to a broken one."""
    from kiln.images import daemon

    plan, tag, system = results.plan, order.tag, results.images.get("system")
    names = {step: daemon.temporary_name() for step in results.deliverable}
    try:
        for step, image in results.deliverable.items():
            await daemon.load(client, context.registries, image, system, names[step], context.work)
        if order.check:
            await check_image(results, partial(daemon.run, client, names[plan.target]), context)
        for step, name in names.items():
            client.api.tag(name, tag.name, plan.tag(step, tag.tag))
    finally:
        with anyio.CancelScope(shield=True):
            for name in names.values():
                await to_thread.run_sync(daemon.untag, client, name)
    return {step: f"{tag.name}:{plan.tag(step, tag.tag)}" for step in names}


async def _check_on_dagger(results: Results, context: Context) -> None:
    from kiln.builders.dagger import DaggerBuilder, run_in
    from kiln.machine.wiring import LazyBuilder

    builder = context.builder.real if isinstance(context.builder, LazyBuilder) else context.builder
    if not isinstance(builder, DaggerBuilder):
        raise ServiceError("Docker stopped answering", "Start it, and run the build again.")
    with context.progress.running("check"):
        image = await context.registries.download(results.images[results.plan.target], context.work)
        async with builder.connect():
            container = builder.container(image, context.work)
            await check_image(results, partial(run_in, container), context)

"""Checks a build's images on this machine, and leaves them in Docker or as archives."""

from functools import partial
from typing import TYPE_CHECKING

import anyio

from kiln.errors import ServiceError
from kiln.execute import delivery
from kiln.execute.check import Trial
from kiln.execute.context import Context
from kiln.execute.delivery import Delivery, Destination
from kiln.execute.results import Results
from kiln.host.builders import LazyBuilder
from kiln.oci.reference import Reference
from kiln.tasks import in_thread

if TYPE_CHECKING:
    from docker import DockerClient


async def deliver(results: Results, context: Context, destination: Destination) -> Delivery:
    return (await delivery.deliver(results, context, destination, load_images))[1]


async def load_images(
    results: Results, context: Context, destination: Destination, trial: Trial | None
) -> Delivery:
    # The Docker SDK takes long to import, and a build that only pushes does without it.
    from docker.errors import DockerException
    from requests import RequestException

    from kiln.host import engines
    from kiln.oci import daemon

    plan = results.plan
    tag = destination.tag or Reference.to_write(f"localhost/{plan.stack}", "--tag")
    if client := engines.find_docker():
        try:
            with context.progress.running("check" if trial else "load"):
                load = partial(_load_and_check, client, results, context, tag, trial)
                loaded = await daemon.while_answering(client, load)
        except (DockerException, RequestException) as error:
            raise ServiceError(
                f"Docker did not take the image: {error}", "Check its free space, and try again."
            ) from error
        return Delivery(loaded)
    if trial:
        await _check_on_dagger(results, context, trial)
    archives = {}
    for step, image in () if destination.push else results.deliverable.items():
        archive = archives[f"{step}.tar"] = context.work / f"{step}.tar"
        whole = await context.registries.download(image, context.work)
        name = f"{tag.name}:{plan.tag(step, tag.tag)}"
        await in_thread(whole.write_archive, archive, name)
    return Delivery(archives=archives)


async def _load_and_check(
    client: "DockerClient", results: Results, context: Context, tag: Reference, trial: Trial | None
) -> dict[str, str]:
    """An image gets its name only once it has passed, so a name never points to a broken one."""
    from kiln.oci import daemon

    plan, system = results.plan, results.images.get("system")
    final = {step: f"{tag.name}:{plan.tag(step, tag.tag)}" for step in results.deliverable}
    names: dict[str, str] = {}
    try:
        for step, image in results.deliverable.items():
            if not trial and await in_thread(daemon.name_if_held, client, image, final[step]):
                continue
            names[step] = daemon.temporary_name()
            await daemon.load(client, context.registries, image, system, names[step], context.work)
        if trial:
            await trial(partial(daemon.run, client, names[plan.target]))
        for step, name in names.items():
            client.api.tag(name, tag.name, plan.tag(step, tag.tag))
    finally:
        with anyio.move_on_after(daemon.SILENT_SECONDS, shield=True):
            for name in names.values():
                await in_thread(daemon.untag, client, name)
    return final


async def _check_on_dagger(results: Results, context: Context, trial: Trial) -> None:
    from kiln.builders.dagger import DaggerBuilder, run_in

    builder = context.builder.real if isinstance(context.builder, LazyBuilder) else context.builder
    if not isinstance(builder, DaggerBuilder):
        raise ServiceError("Docker stopped answering", "Start it, and run the build again.")
    with context.progress.running("check"):
        async with builder.connect():
            image = results.images[results.plan.target]
            container = await builder.pulled(image, context.registries, context.work)
            await trial(partial(run_in, container))

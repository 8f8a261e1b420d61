"""Checks a build's images, and then hands them over: to Docker, a registry, or a file."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread
from docker import DockerClient
from docker.errors import DockerException
from requests import RequestException

from kiln.build.check import check_image
from kiln.build.context import Context
from kiln.build.results import Results
from kiln.errors import ServiceError
from kiln.images import daemon
from kiln.images.reference import Reference
from kiln.images.registry import Repository
from kiln.machine import engines


@dataclass
class Delivery:
    """Step -> where its image went, or for archives, the output's name -> the file."""

    loaded: dict[str, str] = field(default_factory=dict)
    pushed: dict[str, str] = field(default_factory=dict)
    archives: dict[str, Path] = field(default_factory=dict)


async def deliver(
    results: Results, context: Context, tag: Reference, push: Reference | None
) -> Delivery:
    plan, progress, delivery = results.plan, context.progress, Delivery()
    if client := engines.find_docker():
        try:
            delivery.loaded = await _load_and_check(client, results, context, tag)
        except (DockerException, RequestException) as error:
            raise ServiceError(
                f"Docker did not take the image: {error}", "Check its free space, and try again."
            ) from error
    else:
        await _check_on_dagger(results, context)
    if push:
        with progress.running("push"):
            for step, image in results.deliverable.items():
                target = replace(push, tag=plan.tag(step, push.tag))
                async with open_repository(target, context) as repository:
                    delivery.pushed[step] = str(await repository.push(image))
    elif not client:
        for step, image in results.deliverable.items():
            archive = delivery.archives[f"{step}.tar"] = context.work / f"{step}.tar"
            name = f"{tag.name}:{plan.tag(step, tag.tag)}"
            await to_thread.run_sync(image.write_archive, archive, name)
    return delivery


def open_repository(reference: Reference, context: Context) -> Repository:
    fetcher = context.fetcher
    return Repository(reference, fetcher.settings.tls(), fetcher.logins(reference.registry))


async def _load_and_check(
    client: DockerClient, results: Results, context: Context, tag: Reference
) -> dict[str, str]:
    """An image gets its name only once it has passed, so a name never points to a broken one."""
    plan = results.plan
    names = {step: daemon.temporary_name() for step in results.deliverable}
    try:
        with context.progress.running("check"):
            for step, image in results.deliverable.items():
                system = results.images.get("system")
                await to_thread.run_sync(
                    daemon.load, client, image, system, names[step], context.work
                )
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

    builder = context.builder
    if not isinstance(builder, DaggerBuilder):
        raise ServiceError("Docker stopped answering", "Start it, and run the build again.")
    with context.progress.running("check"):
        async with builder.connect():
            container = builder.container(results.images[results.plan.target], context.work)
            await check_image(results, partial(run_in, container), context)

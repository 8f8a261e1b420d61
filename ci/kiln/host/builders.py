"""Chooses this machine's builder, and hands a build's images to its container engine.

The SDKs of Docker and Dagger take long to import, so they are imported only when they are used.
"""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from kiln.builders.protocol import SESSION_LOG, Builder, Capacity, Task
from kiln.commands.build import check_on_dagger
from kiln.errors import InputError, ServiceError
from kiln.execute.check import Trial
from kiln.execute.context import Context
from kiln.execute.delivery import Delivery, Destination
from kiln.execute.results import Results
from kiln.host import checkout, engines
from kiln.host.ci import Event
from kiln.host.logins import builder_env
from kiln.masking import hide_login
from kiln.oci import daemon
from kiln.oci.image import Image
from kiln.oci.reference import Reference
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.settings import Settings
from kiln.stack.loaded import LoadedStack
from kiln.tasks import in_thread

if TYPE_CHECKING:
    from docker import DockerClient

    from kiln.builders.bake import BakeBuilder


@dataclass
class LazyBuilder:
    """A builder that connects to its engine only once a step must run."""

    name: str
    settings: Settings
    logs: Path
    # A Buildx builder's name, or a Dagger engine's address.
    where: str = ""
    layer_cache: Mapping[str, str] = field(default_factory=dict)
    pulls: Sequence[str] = ()
    work: Path | None = None
    # Whether Dagger's SDK checks the types of its arguments.
    check_types: bool = True
    # The stack's name.
    project: str = ""

    @cached_property
    def real(self) -> Builder:
        if self.name != "dagger":
            bake = bake_builder(
                self.settings, self.where, [*self.pulls, *self.layer_cache.values()]
            )
            return replace(bake, layer_cache=self.layer_cache, project=self.project)
        engines.import_dagger(check_types=self.check_types)
        from kiln.builders.dagger import DaggerBuilder
        from kiln.host.dagger_session import HostSession

        if self.where:
            engines.use_dagger_at(self.where)
        session = HostSession(self.logs / SESSION_LOG, env=builder_env(self.pulls))
        folder = self.work and self.work / ".settings"
        return DaggerBuilder(session, self.settings, settings_folder=folder)

    def free_in_docker(self) -> int | None:
        """The free bytes on Docker's disk, or None if that is on another machine. It blocks."""
        client = getattr(self.real, "docker", None)
        with suppress(OSError):
            if client and client.api.base_url == "http+docker://localhost":
                return shutil.disk_usage(client.info()["DockerRootDir"]).free
        return None

    def connect(self) -> AbstractAsyncContextManager[None]:
        return self.real.connect()

    async def prepare(self, image: ImageRecipe, task: Task) -> Capacity:
        return await self.real.prepare(image, task)

    async def export(self, image: ImageRecipe, task: Task) -> Image:
        return await self.real.export(image, task)

    async def run(self, step: BuildStep, task: Task) -> None:
        await self.real.run(step, task)


def choose_builder(
    name: str | None,
    settings: Settings,
    logs: Path,
    layer_cache: Mapping[str, str] | None = None,
    pulls: Sequence[str] = (),
    work: Path | None = None,
) -> tuple[LazyBuilder, str]:
    """The builder, and a few words on why it was taken. `work` is the build's work folder."""
    kind, where = parse_builder(name) if name else ("", "")
    reason = f"{kind.capitalize()} on {hide_login(where)}" if where else kind.capitalize()
    if not name:
        kind, reason = "bake", "Bake, as no Dagger engine answers"
        if version := engines.find_dagger():
            kind, reason = "dagger", f"Dagger, as its engine {version} answers"
    if layer_cache and kind == "dagger":
        reason += ", which has no use for --layer-cache"
    return LazyBuilder(kind, settings, logs, where, layer_cache or {}, pulls, work), reason


def parse_builder(text: str) -> tuple[str, str]:
    if not re.fullmatch(r"bake(:\w[\w.-]*)?|dagger(:[a-z][a-z+-]*://\S+)?", text):
        raise InputError(
            f"--builder {hide_login(text)} is not bake, bake:NAME, dagger or dagger:ADDRESS",
            "NAME is a Buildx builder, and ADDRESS an engine's, as in dagger:tcp://HOST:PORT.",
        )
    kind, _, where = text.partition(":")
    return kind, where


def bake_builder(settings: Settings, name: str = "", pulls: Sequence[str] = ()) -> "BakeBuilder":
    """Connects to the Buildx builder called `name`, or else to the current one.

    `pulls` names the images and repositories for which it may need a login.
    """
    with ThreadPoolExecutor(1) as pool:
        # Buildx takes as long to start as Docker's library does to import.
        found = pool.submit(engines.find_buildx)
        from kiln.builders.bake import BakeBuilder

        client = None if name else engines.connect_docker()
    if (buildx := found.result()) is None:
        raise ServiceError("Docker Buildx is missing or too old", engines.NO_BUILDX)
    if name:
        engines.require_builder(buildx, name)
    env = buildx.env | builder_env(pulls) | ({"BUILDX_BUILDER": name} if name else {})
    return BakeBuilder(buildx.command, env, client, engines.build_network(client), settings)


def layer_cache_variables(repository: str, loaded: LoadedStack) -> dict[str, str]:
    """The variables from which bake/ci.hcl derives the scopes of the layer caches."""
    event, home = Event.of(os.environ), checkout.home_of(loaded)
    here = "" if event.provider or event.pull_request else checkout.branch_of(home)
    return {
        "KILN_LAYER_CACHE": Reference.of_repository(repository, "--layer-cache").name,
        "KILN_PULL_REQUEST": event.pull_request,
        # Buildkite calls a tag a branch too, and anyone may push a branch of that name.
        "KILN_BRANCH": "" if event.tag else event.branch or here,
        "KILN_COMMIT": checkout.resolved(home, "HEAD"),
        "KILN_PARENT_COMMIT": checkout.resolved(home, "HEAD^"),
        "KILN_MAIN_BRANCH": loaded.stack.ci.main_branch,
    }


async def load_images(
    results: Results, context: Context, destination: Destination, trial: Trial | None
) -> Delivery:
    """Loads and checks the images in Docker. Without Docker, they become archives."""
    tag = destination.tag or Reference.to_write(f"localhost/{results.plan.stack}", "--tag")
    final = _names(results, tag)
    if not (trial or destination.only_checked):
        images = {name: results.images[step] for step, name in final.items()}
        if await in_thread(daemon.name_all_if_held, engines.docker_address(), images):
            context.progress.mark("load", "stored")
            return Delivery(final)

    from docker.errors import DockerException
    from requests import RequestException

    if client := engines.find_docker():
        try:
            with context.progress.running("check" if trial else "load"):
                name = None if destination.only_checked else tag
                load = partial(_load_and_check, client, results, context, name, trial)
                loaded = await daemon.while_answering(client, load)
        except (DockerException, RequestException) as error:
            raise ServiceError(
                f"Docker did not take the image: {error}", "Check its free space, and try again."
            ) from error
        return Delivery(loaded)
    if trial:
        await _check_without_docker(results, context, trial)
    archives = {}
    is_wanted = not (destination.push or destination.only_checked)
    for step, image in results.deliverable.items() if is_wanted else ():
        archive = archives[f"{step}.tar"] = context.work / f"{step}.tar"
        whole = await context.registries.download(image, context.work)
        await in_thread(whole.write_archive, archive, final[step])
    return Delivery(archives=archives)


def _names(results: Results, tag: Reference) -> dict[str, str]:
    return {step: f"{tag.name}:{results.plan.tag(step, tag.tag)}" for step in results.deliverable}


async def _load_and_check(
    client: "DockerClient",
    results: Results,
    context: Context,
    tag: Reference | None,
    trial: Trial | None,
) -> dict[str, str]:
    """An image gets its name only once it has passed, so a name never points to a broken one."""
    plan, system = results.plan, results.images.get("system")
    images = results.deliverable if tag else {plan.target: results.images[plan.target]}
    final = _names(results, tag) if tag else {}
    names: dict[str, str] = {}
    try:
        for step, image in images.items():
            if not trial and await in_thread(daemon.name_if_held, client, image, final[step]):
                continue
            like = [*filter(None, [final.get(step)]), *names.values()]
            name = names[step] = daemon.temporary_name()
            await daemon.load(client, context.registries, image, system, name, context.work, like)
        if trial:
            await trial(partial(daemon.run, client, names[plan.target]))
        if tag:
            for step, name in names.items():
                client.api.tag(name, tag.name, plan.tag(step, tag.tag))
    finally:
        with anyio.move_on_after(daemon.SILENT_SECONDS, shield=True):
            for name in names.values():
                await in_thread(daemon.untag, client, name)
    return final


async def _check_without_docker(results: Results, context: Context, trial: Trial) -> None:
    from kiln.builders.dagger import DaggerBuilder

    builder = context.builder.real if isinstance(context.builder, LazyBuilder) else context.builder
    if not isinstance(builder, DaggerBuilder):
        raise ServiceError("Docker stopped answering", "Start it, and run the build again.")
    await check_on_dagger(builder, results, context, trial)

"""Chooses the builder, and connects it to this machine's engine."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.builders.protocol import SESSION_LOG, Builder, Capacity, Task
from kiln.errors import InputError, ServiceError
from kiln.host import dagger_sdk
from kiln.host.builder_logins import builder_env
from kiln.masking import hide_login
from kiln.oci.image import Image
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.settings import Settings

if TYPE_CHECKING:
    from kiln.builders.bake import BakeBuilder


def bake_builder(settings: Settings, name: str = "", pulls: Sequence[str] = ()) -> "BakeBuilder":
    """`name` is that of a Buildx builder, instead of the current one.

    `pulls` names the images and repositories for which it may need a login.
    """
    from kiln.builders.bake import BakeBuilder
    from kiln.host import engines

    client = None if name else engines.connect_docker()
    if (buildx := engines.find_buildx()) is None:
        raise ServiceError("Docker Buildx is missing or too old", engines.NO_BUILDX)
    if name:
        engines.require_builder(buildx, name)
    env = buildx.env | builder_env(pulls) | ({"BUILDX_BUILDER": name} if name else {})
    return BakeBuilder(buildx.command, env, client, engines.build_network(client), settings)


@dataclass
class LazyBuilder:
    """Finds its engine once a step must run, as each SDK takes long to import."""

    name: str
    settings: Settings
    logs: Path
    # A Buildx builder's name, or a Dagger engine's address.
    where: str = ""
    layer_cache: Mapping[str, str] = field(default_factory=dict)
    pulls: Sequence[str] = ()
    work: Path | None = None

    @cached_property
    def real(self) -> Builder:
        if self.name != "dagger":
            bake = bake_builder(
                self.settings, self.where, [*self.pulls, *self.layer_cache.values()]
            )
            return replace(bake, layer_cache=self.layer_cache)
        dagger_sdk.load()
        from kiln.builders.dagger import DaggerBuilder
        from kiln.host.dagger_session import HostSession
        from kiln.host.engines import use_dagger_at

        if self.where:
            use_dagger_at(self.where)
        session = HostSession(self.logs / SESSION_LOG, env=builder_env(self.pulls))
        folder = self.work and self.work / ".settings"
        return DaggerBuilder(session, self.settings, settings_folder=folder)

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
) -> tuple[Builder, str]:
    """The builder, and a few words on why it was taken. `work` is the build's work folder."""
    kind, where = parse_builder(name) if name else ("", "")
    reason = f"{kind.capitalize()} on {hide_login(where)}" if where else kind.capitalize()
    if not name:
        from kiln.host import engines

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

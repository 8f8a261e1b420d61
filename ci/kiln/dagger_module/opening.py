"""Gives the core what it needs inside a module, where there is no host: only arguments."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import dagger

from kiln.builders.dagger import DaggerBuilder
from kiln.dagger_module.aws import AwsLogin
from kiln.dagger_module.checkouts import link_up, refuse_kiln_itself
from kiln.dagger_module.commands import COMMANDS, SCRATCH, SOURCE
from kiln.dagger_module.git import EngineGit
from kiln.dagger_module.inputs import LOGS, ModuleInputs
from kiln.dagger_module.session import ModuleSession, open_session
from kiln.dagger_module.spans import SpanProgress, quietly, say_always
from kiln.dagger_module.trees import export_tree
from kiln.dagger_module.volume import Volume
from kiln.errors import InputError
from kiln.execute.context import Context
from kiln.oci.ecr import ecr_login
from kiln.oci.reference import Login, Reference
from kiln.oci.registry import Registries
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.stack.load import DEFAULT_STACK, load
from kiln.stack.loaded import LoadedStack
from kiln.store.images import ImageStore

# In memory, as the engine keeps what a function writes elsewhere.
_SETTINGS = Path("/dev/shm/kiln-settings")


async def open_stack(
    inputs: ModuleInputs,
    extra: Mapping[str, Login] | None = None,
    variant: str | None = None,
    platform: str | None = None,
) -> tuple[LoadedStack, Context]:
    """`extra` holds further logins, by registry."""
    with quietly("read the stack"):
        source = await export(inputs)
        if inputs.stack == DEFAULT_STACK:
            await refuse_kiln_itself(source)
        loaded = load(inputs.stack, source, inputs.uses, variant, platform)
        COMMANDS.lock_file = os.path.relpath(loaded.lock_file, source)
        opened = await context(inputs, extra)
    # What it says belongs outside that span.
    return loaded, replace(opened, progress=SpanProgress())


async def context(inputs: ModuleInputs, extra: Mapping[str, Login] | None = None) -> Context:
    settings, caches = await settings_of(inputs), inputs.caches
    volume = await Volume.start()
    stores = await caches.open_stores(SCRATCH / "store", volume)
    for folder in (SCRATCH / "work", LOGS):
        folder.mkdir()
    logins = {**await _logins(inputs.logins), **(extra or {})}

    @cache
    def login(registry: str) -> Login | None:
        return ecr_login(registry, logins.get(registry))

    endpoint = settings.sccache.get("SCCACHE_ENDPOINT", "")
    session = await open_session(inputs.registry, caches, endpoint, volume)
    registries = Registries(settings.tls, login, session.tunnel)
    return Context(
        builder=DaggerBuilder(
            session, settings, login, renew=_aws(inputs).renew, settings_folder=_SETTINGS
        ),
        stores=stores,
        images=ImageStore.open(registries, caches.image_store, caches.read_image_stores),
        fetcher=Fetcher(settings, EngineGit(), login, SCRATCH / "downloads", session.tunnel),
        progress=SpanProgress(),
        work=SCRATCH / "work",
        logs=LOGS,
        builder_has=volume.has,
    )


async def export(inputs: ModuleInputs) -> Path:
    await export_tree(inputs.source, SOURCE)
    await COMMANDS.learn(SOURCE, inputs.stack)
    git_dir = await export_tree(inputs.git_dir, SCRATCH / "git") if inputs.git_dir else None
    for warning in link_up(SOURCE, git_dir):
        say_always(f"warning: {warning}")
    return SOURCE


async def settings_of(inputs: ModuleInputs) -> Settings:
    await _aws(inputs).start()
    image_overrides = _pairs(inputs.image_overrides.split(), "--image-overrides", r"\S+")
    settings = Settings(
        env=await _variables(inputs.mirrors, "--mirrors"),
        ca_bundle=await inputs.ca_bundle.contents() if inputs.ca_bundle else "",
        secrets=await _variables(inputs.secrets, "--secrets"),
        image_overrides={_image(name): _image(other) for name, other in image_overrides.items()},
    )
    return inputs.caches.with_sccache(settings)


def _aws(inputs: ModuleInputs) -> AwsLogin:
    return AwsLogin(lambda: _variables(inputs.caches.aws, "--aws"))


def builder_of(context: Context) -> DaggerBuilder:
    assert isinstance(context.builder, DaggerBuilder)
    return context.builder


def volume_of(context: Context) -> Volume:
    session = builder_of(context).session
    assert isinstance(session, ModuleSession)
    assert session.volume is not None
    return session.volume


def _image(text: str) -> str:
    try:
        return str(Reference.parse(text))
    except ValueError as error:
        raise InputError.of_value("--image-overrides", error) from None


async def _logins(secret: dagger.Secret | None) -> dict[str, Login]:
    pairs = await _variables(secret, "--logins", r"[\w.:\[\]-]+")
    return {registry: Login(*text.partition(":")[::2]) for registry, text in pairs.items()}


async def _variables(
    secret: dagger.Secret | None, option: str, name: str = r"[A-Za-z_]\w*"
) -> dict[str, str]:
    lines = (await secret.plaintext()).lstrip("\ufeff").splitlines() if secret else []
    entries = [line for line in lines if line.strip() and not line.startswith("#")]
    return _pairs(entries, option, name)


def _pairs(entries: list[str], option: str, name: str) -> dict[str, str]:
    for number, entry in enumerate(entries, 1):
        if not re.match(f"{name}=", entry):
            raise InputError(f"{option}: entry {number} is not NAME=value", "Correct it.")
    return dict(entry.split("=", 1) for entry in entries)

"""The environment of a Dagger function, which has no host: only the arguments of its call."""

import asyncio
import importlib
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import dagger
from anyio import from_thread

from kiln import process
from kiln.builders.dagger import DaggerBuilder
from kiln.commands.build import check_on_dagger
from kiln.commands.environment import AnnotationStyle, BuilderChoice
from kiln.commands.options import BuildOptions, PlanOptions
from kiln.dagger_module.checkouts import EngineGit, export_tree, is_module_itself, link_up
from kiln.dagger_module.hints import CALL
from kiln.dagger_module.inputs import LARGE, SCRATCH, SOURCE, ModuleInputs, Signing
from kiln.dagger_module.session import ModuleSession, port_of
from kiln.dagger_module.spans import SpanProgress, quietly, say_always
from kiln.dagger_module.volume import KeptPins, Volume, VolumeCopies, VolumeStore
from kiln.errors import InputError, ServiceError
from kiln.execute.check import Trial
from kiln.execute.context import Context
from kiln.execute.delivery import Delivery, Destination
from kiln.execute.results import Results
from kiln.files import write_private
from kiln.oci import attachments
from kiln.oci.ecr import ecr_login
from kiln.oci.reference import Login, Logins, Reference
from kiln.oci.registry import Registries
from kiln.plan.changes import without_history
from kiln.plan.revision import NO_REVISION, Clone, Revision
from kiln.plan.steps import Plan
from kiln.release.channel import whole_commit_id
from kiln.release.index.storage import IndexStorage
from kiln.report.progress import Progress
from kiln.resources import DEFAULT_STACK
from kiln.s3.location import S3Location
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import Git
from kiln.sources.index import Index, find_uv
from kiln.stack.load import load
from kiln.stack.loaded import LoadedStack
from kiln.store.layered import Stores
from kiln.store.protocol import Store
from kiln.tasks import in_thread
from kiln.testing.areas import Changes

# The `sign` option of a call that has a key. The engine keeps a function's files, but not its
# variables, so the key is put into one.
SIGNING_KEY = "env://KILN_COSIGN_KEY"
# These are in memory, so that no snapshot of the function's container holds them.
_SETTINGS, _AWS_FILE = Path("/dev/shm/kiln-settings"), Path("/dev/shm/kiln-aws-credentials")
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_RENEW_SECONDS = 300
# The event loop keeps no task alive by itself.
_tasks: list[asyncio.Task[None]] = []


@dataclass
class ModuleEnvironment:
    """Implements `kiln.commands.environment.Environment`, which documents the methods."""

    inputs: ModuleInputs
    # The build options that the module's constructor and `--secrets` give.
    options: BuildOptions
    _settings: Settings
    _logins: Logins
    _registry_port: int | None
    _is_module_itself: bool
    # The repository and commit of the source, if the caller named them.
    origin: tuple[str, str] | None = None
    signing: Signing | None = None
    syft: dagger.File | None = None
    source: Path = SOURCE
    # A module cannot see the CI job that called it.
    ci_variables: Mapping[str, str] = field(default_factory=dict)
    _volume: Volume | None = None
    _pins: KeptPins | None = None

    @classmethod
    async def open(
        cls,
        inputs: ModuleInputs,
        *,
        has_source: bool = True,
        logins: Mapping[str, Login] | None = None,
    ) -> "ModuleEnvironment":
        """Reads the call's files and secrets. `logins` adds to those of `--logins`."""
        with quietly("read the stack"):
            if has_source:
                await _export_source(inputs)
            is_itself = inputs.stack == DEFAULT_STACK and await is_module_itself(SOURCE)
            await _start_aws(inputs.caches.aws)
            known, caches = {**await _read_logins(inputs.logins), **(logins or {})}, inputs.caches
            options = BuildOptions(
                store=caches.store,
                read_stores=caches.read_stores,
                image_store=caches.image_store,
                read_image_stores=caches.read_image_stores,
                sccache=caches.sccache,
                secrets=await _variables(inputs.secrets, "--secrets"),
                load=False,
                annotate=False,
            )
            return cls(
                inputs,
                options,
                await _read_settings(inputs),
                cache(lambda registry: ecr_login(registry, known.get(registry))),
                await port_of(inputs.registry) if inputs.registry else None,
                is_itself,
            )

    @property
    def stack(self) -> str | None:
        return None if self.inputs.stack == DEFAULT_STACK else self.inputs.stack

    def load_stack(
        self,
        variant: str | None = None,
        use: Sequence[str] = (),
        platform: str | None = None,
        python: str | None = None,
    ) -> LoadedStack:
        if self._is_module_itself:
            raise InputError(
                "the source is kiln's own folder, which takes six hours, and not your project",
                "Add --source . after the function's name, or run `dagger toolchain install` on "
                "kiln. To build kiln's own stack, add --stack release.",
            )
        loaded = load(self.stack, SOURCE, use, variant or None, platform, python or None)
        CALL.lock_file = os.path.relpath(loaded.lock_file, SOURCE)
        return loaded

    @asynccontextmanager
    async def resolving_pins(self, loaded: LoadedStack) -> AsyncIterator[None]:
        """A pin that the lock file lacks is that of the first call that needed it."""
        with quietly("resolve the pins"):
            if self._pins is None:
                self._pins = await in_thread(KeptPins.restore, await self.volume(), loaded)
            try:
                yield
            finally:
                await in_thread(self._pins.save)

    def note_pins(self, plan: Plan) -> None:
        if self._pins and (loose := self._pins.uncommitted(plan.lock).queries()):
            self.say(
                f"note: this engine keeps {len(loose)} pins that your lock lacks. To commit them: "
                + CALL.lock()
            )

    def revision(self, loaded: LoadedStack, version: str | None, *, with_changes: bool) -> Revision:
        revision = NO_REVISION if version is None else Revision.parse(version)
        if with_changes and os.path.lexists(SOURCE / ".git"):
            is_described = bool(revision.commit)
            found = without_history(SOURCE, loaded.own_files, LARGE, is_described=is_described)
            revision = replace(revision, changes=(*(revision.changes or ()), *found))
        if self.origin:
            repository, commit = self.origin
            dirty = None if revision.changes is None else bool(revision.changes)
            clone = Clone(SOURCE, repository, whole_commit_id(commit), dirty)
            revision = replace(revision, commit=revision.commit or clone.commit, clones=(clone,))
        return revision

    def commit_of(self, loaded: LoadedStack | None, name: str | None) -> str:
        """A module sees no history, so it trusts the caller, and cannot complete an id."""
        return whole_commit_id(name or "")

    def tags_of(
        self, loaded: LoadedStack | None, commit: str | None, given: str | None
    ) -> list[str]:
        return [given] if given else []

    def changes(self, loaded: LoadedStack, base: str | None) -> Changes:
        return Changes(everything="a module sees no history")

    def annotate(self, markdown: str, style: AnnotationStyle, subject: str) -> None:
        """A module cannot reach the CI build's page."""

    def settings(self) -> Settings:
        return self._settings

    def image_overrides(self) -> Mapping[str, str]:
        return self._settings.image_overrides

    def registries(self, settings: Settings) -> Registries:
        return Registries(settings.tls, self._logins, self._session(settings).tunnel)

    def fetcher(self, settings: Settings) -> Fetcher:
        tunnel = self._session(settings).tunnel
        return Fetcher(settings, EngineGit(), self._logins, SCRATCH / "downloads", tunnel)

    def git_for_receipts(self, *, trust: bool) -> Git:
        """A module has no ssh key to lend."""
        return EngineGit(anonymous=True)

    async def stores(self, options: PlanOptions, *, release: bool = False) -> Stores:
        with quietly("open the stores"):
            volume = await self.volume()
            own: Store = VolumeStore(volume).of_releases() if release else VolumeStore(volume)
            own = await self._s3_store(str(options.store)) if options.store else own
            others = [await self._s3_store(str(address)) for address in options.read_stores]
        # The volume's own entries need no copies, and so are never deltas.
        return Stores(own, others, VolumeCopies(volume) if options.store or others else None)

    def index_storage(self, address: str) -> IndexStorage:
        from kiln.release.index.s3 import S3Storage

        return S3Storage(from_thread.run(self._session(self._settings).reach, address))

    def index_url(self, address: str) -> str | None:
        """The caller does not go through the engine's tunnel to `--storage`."""
        from kiln.release.index.s3 import S3Storage

        return S3Storage(S3Location.parse(address)).url

    async def signer(self, key: str) -> Callable[[Reference], Awaitable[None]]:
        assert self.signing is not None
        os.environ[key.removeprefix("env://")] = await self.signing.key.plaintext()
        password = await self.signing.password.plaintext() if self.signing.password else ""
        cosign = attachments.Cosign(key, password, await _program(self.signing.cosign, "cosign"))
        cosign.require_key()

        async def sign(image: Reference) -> None:
            login, options = self._logins(image.registry), []
            if image.on_loopback:
                options = ["--allow-http-registry", f"--sign-container-identity={image.name}"]
                image = replace(image, registry=await self._session(self._settings).tunnel(image))
            await cosign.sign(image, login, *options)

        return sign

    async def sbom_writer(self) -> Callable[[Path, Reference], Awaitable[bytes]]:
        assert self.syft is not None
        return partial(attachments.sbom, program=await _program(self.syft, "syft"))

    async def builder(
        self,
        loaded: LoadedStack,
        options: BuildOptions,
        settings: Settings,
        pulls: Sequence[str],
        work: Path,
        logs: Path,
    ) -> BuilderChoice:
        volume, renew = await self.volume(), partial(_renew_aws, self.inputs.caches.aws)
        builder = DaggerBuilder(
            self._session(settings), settings, self._logins, renew=renew, settings_folder=_SETTINGS
        )
        return BuilderChoice(builder, has=volume.has)

    async def load_images(
        self, results: Results, context: Context, destination: Destination, trial: Trial | None
    ) -> Delivery:
        if trial:
            await check_on_dagger(builder_of(context), results, context, trial)
        return Delivery()

    def work_folder(self) -> AbstractContextManager[Path]:
        # It is never removed, as the engine reads a function's result after the function ends.
        return nullcontext(_folder("work"))

    def log_folder(self, label: str) -> Path:
        return _folder("logs")

    def refused_folder(self, label: str) -> Path:
        return SCRATCH / "refused"

    def progress(self) -> Progress:
        return SpanProgress()

    def say(self, text: str) -> None:
        say_always(text)

    async def volume(self) -> Volume:
        self._volume = self._volume or await Volume.start()
        return self._volume

    def install_twine(self) -> None:
        """Few calls need twine, so the module is installed without it."""
        with Index(self._settings).variables() as env:
            command = [find_uv(), "pip", "install", f"--python={sys.executable}", "twine>=6"]
            done = process.run(command, env=env)
        if not done.ok:
            raise ServiceError(f"twine cannot be installed: {done.complaint}", "Check --mirrors.")
        importlib.invalidate_caches()

    def _session(self, settings: Settings) -> ModuleSession:
        inputs, endpoint = self.inputs, settings.sccache.get("SCCACHE_ENDPOINT", "")
        return ModuleSession(
            inputs.registry, inputs.caches.storage, endpoint, self._volume, self._registry_port
        )

    async def _s3_store(self, address: str) -> Store:
        # It imports boto3, which takes long.
        from kiln.store.s3 import S3Store

        return S3Store(await self._session(self._settings).reach(address))


def builder_of(context: Context) -> DaggerBuilder:
    assert isinstance(context.builder, DaggerBuilder)
    return context.builder


async def _export_source(inputs: ModuleInputs) -> None:
    await export_tree(inputs.source, SOURCE)
    await CALL.learn(SOURCE, inputs.stack)
    git_dir = await export_tree(inputs.git_dir, SCRATCH / "git") if inputs.git_dir else None
    for warning in link_up(SOURCE, git_dir):
        say_always(f"warning: {warning}")


async def _read_settings(inputs: ModuleInputs) -> Settings:
    overrides = _pairs(inputs.image_overrides.split(), "--image-overrides", r"\S+")
    return Settings(
        env=await _variables(inputs.mirrors, "--mirrors"),
        ca_bundle=await inputs.ca_bundle.contents() if inputs.ca_bundle else "",
        image_overrides={_image(name): _image(other) for name, other in overrides.items()},
    )


async def _start_aws(secret: dagger.Secret | None) -> None:
    """Gives boto3 the `--aws` secret. This process serves one call, so its variables can be set."""
    variables = await _variables(secret, "--aws")
    settings = {name: value for name, value in variables.items() if name not in _AWS_KEYS}
    os.environ.update({"AWS_EC2_METADATA_DISABLED": "true", **settings})

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await _renew_aws(secret)

    if _write_aws(variables) and not _tasks:
        os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(_AWS_FILE)
        _tasks.append(asyncio.create_task(keep_renewing()))


async def _renew_aws(secret: dagger.Secret | None) -> None:
    """Dagger reads a file:// secret, or runs a cmd:// one, each time that it is asked for it.

    If that fails, the last credentials stay, and may still be good.
    """
    with suppress(InputError, dagger.DaggerError):
        _write_aws(await _variables(secret, "--aws"))


def _write_aws(variables: dict[str, str]) -> bool:
    lines = [f"{name.lower()}={variables[name]}\n" for name in _AWS_KEYS if variables.get(name)]
    if lines:
        write_private(_AWS_FILE, "".join(["[default]\n", *lines]).encode())
    return bool(lines)


def _folder(name: str) -> Path:
    (SCRATCH / name).mkdir(exist_ok=True)
    return SCRATCH / name


async def _program(file: dagger.File, name: str) -> str:
    await file.export(str(path := SCRATCH / "bin" / name))
    path.chmod(0o755)
    return str(path)


def _image(text: str) -> str:
    try:
        return str(Reference.parse(text))
    except ValueError as error:
        raise InputError.of_value("--image-overrides", error) from None


async def _read_logins(secret: dagger.Secret | None) -> dict[str, Login]:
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

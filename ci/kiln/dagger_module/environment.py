"""The environment of a Dagger function, which has no host: only the arguments of its call."""

import asyncio
import glob
import importlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import dagger
from anyio import from_thread
from dagger import dag

from kiln import process
from kiln.builders.dagger import DaggerBuilder
from kiln.commands.build import check_on_dagger
from kiln.commands.environment import AnnotationStyle, BuilderChoice
from kiln.commands.options import BuildOptions, PlanOptions
from kiln.dagger_module.checkouts import EngineFetcher, EngineGit, export_tree, link_up
from kiln.dagger_module.hints import BEHIND_A_MIRROR, CALL, PROJECT_FILES, list_argument
from kiln.dagger_module.inputs import LARGE, SCRATCH, SOURCE, ModuleInputs, Signing, project_of
from kiln.dagger_module.session import ModuleSession, port_of
from kiln.dagger_module.settings import (
    IMAGE_STORE,
    dotenv_warnings,
    read_dotenv,
    read_logins,
    read_settings,
    renew_aws,
    start_aws,
    variables,
)
from kiln.dagger_module.spans import SpanProgress, quietly, say_always
from kiln.dagger_module.volume import KeptPins, Volume, VolumeCopies, VolumeStore
from kiln.errors import InputError, ServiceError, first_leaf
from kiln.execute.check import Trial
from kiln.execute.context import Context
from kiln.execute.delivery import Delivery, Destination
from kiln.execute.results import Results
from kiln.oci import attachments
from kiln.oci.ecr import ecr_login
from kiln.oci.reference import Login, Logins, Reference
from kiln.oci.registry import Registries
from kiln.plan.changes import without_history
from kiln.plan.revision import NO_REVISION, Clone, Revision
from kiln.plan.steps import Plan
from kiln.release.channel import whole_commit_id
from kiln.release.index.storage import IndexStorage
from kiln.report.profile import timed
from kiln.report.progress import Progress
from kiln.resources import DEFAULT_STACK
from kiln.s3.location import S3Location
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import Git
from kiln.sources.index import Index, find_uv
from kiln.sources.tree import DAGGER_LOCK
from kiln.stack import arguments
from kiln.stack.load import load
from kiln.stack.loaded import LoadedStack
from kiln.store.layered import Stores
from kiln.store.protocol import Store
from kiln.tasks import each, in_thread
from kiln.testing.areas import Changes

# The `sign` option of a call that has a key. The engine keeps a function's files, but not its
# variables, so the key is put into one.
SIGNING_KEY = "env://KILN_COSIGN_KEY"
# It is in memory, so that no snapshot of the function's container holds it.
_SETTINGS = Path("/dev/shm/kiln-settings")


@dataclass
class ModuleEnvironment:
    """Implements `kiln.commands.environment.Environment`, which documents the methods."""

    inputs: ModuleInputs
    # The build options that the module's constructor and `--secrets` give.
    options: BuildOptions
    _settings: Settings
    _logins: Logins
    _registry_port: int | None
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
        with quietly("read the project"), timed("read the project"):
            async with asyncio.TaskGroup() as tasks:
                if has_source:
                    tasks.create_task(_upload(inputs))
                tasks.create_task(start_aws(inputs.caches.aws))
                caller, name, given, stored, secrets = (
                    tasks.create_task(_callers_files(inputs)),
                    tasks.create_task(dag.current_module().name()),
                    tasks.create_task(_spelled(inputs)),
                    tasks.create_task(read_logins(inputs.logins)),
                    tasks.create_task(variables(inputs.secrets, "--secrets")),
                )
            dotenv = read_dotenv(caller.result() / ".env")
            settings = await read_settings(inputs, dotenv)
            project = SOURCE if has_source else caller.result()
            await _teach_hints(inputs, project, name.result(), given.result(), settings.ca_bundle)
        for warning in dotenv_warnings(dotenv):
            say_always(f"warning: {warning}")
        known, caches = {**stored.result(), **(logins or {})}, inputs.caches
        options = BuildOptions(
            store=caches.store,
            read_stores=caches.read_stores,
            image_store=caches.image_store or dotenv.get(IMAGE_STORE),
            read_image_stores=caches.read_image_stores,
            sccache=caches.sccache,
            secrets=secrets.result(),
            load=False,
            annotate=False,
        )
        port = (given.result().get("--registry") or "").rpartition(":")[2]
        return cls(
            inputs,
            options,
            settings,
            cache(lambda registry: ecr_login(registry, known.get(registry))),
            int(port) if port else None,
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
        self.require_files()
        args = arguments.parse(self.inputs.build_args, {})
        loaded = load(self.stack, SOURCE, use, variant or None, platform, python or None, args)
        CALL.lock_file = os.path.relpath(loaded.lock_file, SOURCE)
        return loaded

    def require_files(self) -> None:
        """Outside a git checkout, Dagger 1.0 gives a module an empty workspace."""
        # A function that takes no source has no such folder.
        if not (self.inputs.source or any(SOURCE.glob("*"))):
            raise InputError(
                "Dagger gave the module no files: the folder is empty, or not in a git checkout",
                "Run `git init` in the project, or add --source . after the function's name.",
            )

    @asynccontextmanager
    async def resolving_pins(self, loaded: LoadedStack) -> AsyncIterator[None]:
        """A pin that the lock file lacks is that of the first call that needed it."""
        with quietly("resolve the pins"):
            if self._pins is None:
                self._pins = await in_thread(KeptPins.restore, await self.volume(), loaded)
            try:
                yield
            except Exception as raised:
                if isinstance(error := first_leaf(raised), ServiceError):
                    # A notice may name a stack that needs less, and is far up in the trace by now.
                    lines = (error.next_step, BEHIND_A_MIRROR, loaded.stack.notice or "")
                    error.next_step = "\n  ".join(line.strip() for line in lines if line)
                raise
            finally:
                await in_thread(self._pins.save)

    def note_pins(self, plan: Plan) -> None:
        if self._pins and (loose := self._pins.uncommitted(plan.lock).queries()):
            note = f"note: this engine keeps {len(loose)} pins that your lock lacks."
            self.say(CALL.completed(f"{note} To commit them: {CALL.lock()}"))

    def revision(self, loaded: LoadedStack, version: str | None, *, with_changes: bool) -> Revision:
        revision = NO_REVISION if version is None else Revision.parse(version)
        if with_changes and os.path.lexists(SOURCE / ".git"):
            is_described = bool(revision.commit)
            absent = [*LARGE, DAGGER_LOCK]
            found = without_history(SOURCE, loaded.own_files, absent, is_described=is_described)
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
        return EngineFetcher(settings, EngineGit(), self._logins, SCRATCH / "downloads", tunnel)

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
        volume, renew = await self.volume(), partial(renew_aws, self.inputs.caches.aws)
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
        earlier = len(list(SCRATCH.glob("work-*")))
        return nullcontext(_folder(f"work-{earlier}"))

    def log_folder(self, label: str) -> Path:
        return _folder("logs")

    def refused_folder(self, label: str) -> Path:
        return SCRATCH / "refused"

    def source_copies(self, label: str) -> None:
        return None

    def progress(self) -> Progress:
        return SpanProgress()

    def say(self, text: str) -> None:
        say_always(text)

    async def volume(self) -> Volume:
        self._volume = self._volume or await Volume.start()
        return self._volume

    async def changeset(self, *files: Path) -> dagger.Changeset:
        """What writes these files of the uploaded copy to the project."""
        if self.inputs.source:
            self.say(
                "note: Dagger applies changes to the folder that it runs in. If --source is "
                "another, end the call with: export --path THAT_FOLDER"
            )
        names = [str(file.relative_to(SOURCE)) for file in files]
        patterns = list(map(glob.escape, names))
        before = after = project_of(self.inputs).filter(include=patterns)
        for name, file in zip(names, files, strict=True):
            after = after.with_new_file(name, file.read_text("utf-8"))
        with quietly("list the changes"):
            return await after.changes(before).sync()

    def install_twine(self) -> None:
        """Few calls need twine, so the module is installed without it."""
        with Index(self._settings).variables() as env:
            command = [find_uv(), "pip", "install", f"--python={sys.executable}", "twine>=6"]
            command.append("trove-classifiers")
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


async def _upload(inputs: ModuleInputs) -> None:
    await export_tree(project_of(inputs), SOURCE)
    git_dir = await export_tree(inputs.git_dir, SCRATCH / "git") if inputs.git_dir else None
    for warning in link_up(SOURCE, git_dir):
        say_always(f"warning: {warning}")


async def _callers_files(inputs: ModuleInputs) -> Path:
    """Gets Dagger's settings from the folder of the call, which `--source` may not be."""
    if inputs.workspace:
        files = inputs.workspace.directory(".", include=[".env", *PROJECT_FILES])
        await files.export(str(SCRATCH / "caller"))
    return SCRATCH / "caller"


async def _own_address(workspace: dagger.Workspace | None) -> str:
    """The folder or git address that `-m` named. Only a workspace's checks lead to it."""
    if workspace:
        with suppress(dagger.DaggerError, IndexError):
            checks = await workspace.checks(include=["kiln:check-lock", "check-lock"]).list_()
            return await checks[0].original_module().source().as_string() or "KILN"
    return "KILN"


async def _spelled(inputs: ModuleInputs) -> dict[str, str | None]:
    """The call's arguments by flag, as its caller could have typed them. None is not known."""
    caches = inputs.caches
    texts = {
        "--image-overrides": inputs.image_overrides,
        "--store": caches.store,
        "--read-store": ",".join(caches.read_stores),
        "--image-store": caches.image_store,
        "--read-image-store": ",".join(caches.read_image_stores),
        "--sccache": caches.sccache,
    }
    objects: dict[str, object] = {
        "--ca-bundle": inputs.ca_bundle,
        "--git-dir": inputs.git_dir,
        "--mirrors": inputs.mirrors,
        "--logins": inputs.logins,
        "--aws": caches.aws,
        "--secrets": inputs.secrets,
        "--registry": inputs.registry,
        "--storage": caches.storage,
    }

    async def spell(value: object) -> str | None:
        if isinstance(value, dagger.Secret):
            return await value.uri() or None
        if isinstance(value, dagger.Service) and (port := await port_of(value)):
            return f"tcp://localhost:{port}"
        return await value.name() if isinstance(value, dagger.File) else None

    given = {flag: value for flag, value in objects.items() if value}
    found = dict(zip(given, await each(spell, given.values()), strict=True))
    return found | {flag: text for flag, text in texts.items() if text}


async def _teach_hints(
    inputs: ModuleInputs,
    project: Path,
    module: str,
    spelled: Mapping[str, str | None],
    ca_bundle: str,
) -> None:
    """Tells `CALL` how to write a command that runs in `project` with this call's settings."""
    CALL.has_source, CALL.stack = bool(inputs.source), inputs.stack
    uses = list_argument("--use", inputs.uses)
    CALL.loading = [*uses, *list_argument("--build-args", inputs.build_args)]
    given = dict(spelled)
    if secrets := given.get("--secrets"):
        CALL.secrets = ("--secrets", secrets)
        del given["--secrets"]
    # A module learns only the name of a file, so it looks for that at the project's top.
    if name := given.get("--ca-bundle"):
        file = project / name
        is_there = file.is_file() and file.read_bytes() == ca_bundle.encode()
        given["--ca-bundle"] = name if is_there else None
    dotenv = read_dotenv(project / ".env")
    defaults = {n.removeprefix("KILN_"): v for n, v in dotenv.items() if n.startswith("KILN_")}
    installed = await CALL.locate(project, module, partial(_own_address, inputs.workspace))
    CALL.repeat(given, defaults | installed)


def _folder(name: str) -> Path:
    (SCRATCH / name).mkdir(exist_ok=True)
    return SCRATCH / name


async def _program(file: dagger.File, name: str) -> str:
    await file.export(str(path := SCRATCH / "bin" / name))
    path.chmod(0o755)
    return str(path)

"""Runs steps on a Dagger engine: through the SDK from the command line, or inside the module."""

import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

import dagger

from kiln import resources
from kiln.builders import jobs, protocol, signer
from kiln.builders.protocol import Capacity, ContainerError, Need, Task
from kiln.files import write_private
from kiln.oci.image import Image
from kiln.oci.reference import Logins, Reference, is_loopback
from kiln.oci.registry import Registries
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.report.failure import StepFailure
from kiln.settings import Settings
from kiln.tasks import in_thread

# The name of a step's latest log, in its cache mount.
LATEST_LOG = "build.log"


class Session(Protocol):
    """The part of talking to Dagger that differs between a host and a module."""

    @property
    def client(self) -> dagger.Client: ...

    def open(self) -> AbstractAsyncContextManager[None]: ...

    def directory(self, path: Path) -> dagger.Directory: ...

    def file(self, path: Path) -> dagger.File: ...

    async def needed(self, need: Need, task: Task) -> dagger.Directory:
        """A directory with the wheel in wheels/, which is not sent again if possible."""

    def serving(
        self, image: Image, registries: Registries, work: Path
    ) -> AbstractAsyncContextManager[tuple[dagger.Service, int]]:
        """A registry that has this image, and its port."""

    def loopback(self, host: str, port: int) -> dagger.Service:
        """A service that forwards to the user's loopback, which the engine cannot reach itself."""


@dataclass(frozen=True)
class DaggerBuilder:
    session: Session
    settings: Settings
    # For a module, which has no Docker configuration for the engine to read.
    logins: Logins | None = None
    name: str = "dagger"
    # Reads the credentials again. Only a module sets it, as it gets them from a Dagger secret.
    renew: Callable[[], Awaitable[None]] | None = None
    # Where the settings are written for the engine to read. It must not outlast the build.
    settings_folder: Path | None = None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        async with self.session.open():
            yield

    async def prepare(self, image: ImageRecipe, task: Task) -> Capacity:
        probe = self.session.directory(jobs.write_probe(task.folder / "probe"))
        with self._logging_failure(task):
            container = (await self._image(image, task)).with_mounted_directory("/kiln", probe)
            return Capacity(**json.loads(await container.with_exec(jobs.PROBE_COMMAND).stdout()))

    async def export(self, image: ImageRecipe, task: Task) -> Image:
        archive = task.folder / "image.tar"
        with self._logging_failure(task):
            container, zstd = await self._image(image, task), dagger.ImageLayerCompression.Zstd
            await container.as_tarball(forced_compression=zstd).export(str(archive))
        return await in_thread(Image.read_archive, archive, task.folder / "image")

    async def run(self, step: BuildStep, task: Task) -> None:
        run = partial(self._run, step, task)
        if step.script:
            # A script runs no compiler, so it gets no access to sccache's bucket.
            await run(signer.StepAccess({}))
            return
        if self.renew:
            await self.renew()
        await signer.run_with_access(self.settings, task.folder, task.log, run)
        if self.renew:
            await self.renew()

    async def shell(self, step: BuildStep, task: Task) -> dagger.Container:
        """The step's container. Its entry point sets the step up, and runs a command or bash."""
        job = jobs.write_step(step, task.folder / "job", task.installs)
        jobs.write_job(job, resources.SHELL_FILES, {})
        async with signer.step_access(self.settings, None) as access:
            container, secrets = await self._laid_out(step, task, access)
        container = self._with_job(container, job, secrets).with_entrypoint(jobs.SHELL_COMMAND)
        return container.with_default_terminal_cmd(jobs.SHELL_COMMAND)

    async def _run(self, step: BuildStep, task: Task, access: signer.StepAccess) -> None:
        job = jobs.write_step(step, task.folder / "job", task.installs)
        container, secrets = await self._laid_out(step, task, access, step.key)
        try:
            with self._logging_failure(task, jobs.failure_tag(job)):
                done = await self._exec(container, job, jobs.STEP_COMMAND, secrets).sync()
                await done.directory("/out").export(str(task.out))
        except ContainerError:
            if failure := StepFailure.read(task.log):
                await self.recover_log(step, task, f"logs/{failure.log}")
            raise

    async def _laid_out(
        self, step: BuildStep, task: Task, access: signer.StepAccess, key: str = ""
    ) -> tuple[dagger.Container, dict[str, dagger.Secret]]:
        """The step's container with its mounts, and its secrets. Its log is kept under `key`."""
        with self._logging_failure(task):
            container = await self._with_cache(step, task)
            for need in task.installs:
                container = container.with_directory("/", await self._installed(need, step, task))
            container = await container.sync()
        for path, folder in (("/in/source", task.source), ("/in/needs", task.needs)):
            container = container.with_mounted_directory(path, self.session.directory(folder))
        if access.socket:
            socket = self.session.client.address(f"unix://{access.socket}").socket()
            container = container.with_unix_socket(f"/run/secrets/{signer.MOUNT}", socket)
        sccache = dict(access.env)
        endpoint = urlsplit(sccache.get("SCCACHE_ENDPOINT", ""))
        if is_loopback(host := endpoint.hostname or ""):
            port = endpoint.port or 80
            container = container.with_service_binding("sccache", self.session.loopback(host, port))
            sccache["SCCACHE_ENDPOINT"] = f"{endpoint.scheme}://sccache:{port}"
        own = self.settings.for_commands(online=step.network).mounts() | {
            jobs.ALL_SECRETS: self.settings.granted(step.secrets),
            "kiln-grant": jobs.grant(
                task, sccache, whole_output=True, key=key, warning=access.warning
            ),
        }
        # A secret's name has one value in a session, so each step needs names of its own.
        client, owner = self.session.client, step.name + ("--again" if access.warning else "")
        return container, {n: client.set_secret(f"{n}-{owner}", v) for n, v in own.items()}

    async def _installed(self, need: Need, step: BuildStep, task: Task) -> dagger.Directory:
        container = await self._image(step.toolchain, task)
        given = container.with_mounted_directory("/in", await self.session.needed(need, task))
        if need.folder:
            # At a path that it knows, Dagger takes a file of the same size and time as unchanged.
            _, output = await run_in(given, ["sha256sum", f"/in/wheels/{need.filename}"])
            if not output.startswith(need.sha256):
                fresh = self.session.directory(task.large_needs / need.step)
                given = container.with_mounted_directory("/in", fresh)
        job = jobs.write_need(task.folder / "need")
        return self._exec(given, job, jobs.NEED_COMMAND, {}).directory("/layer")

    async def recover_log(self, step: BuildStep, task: Task, *names: str) -> None:
        """Fetch a whole log from the step's cache, as Dagger's error has only the output's end.

        Takes the first of `names` that exists, and by default the latest run's log.
        """
        copy = 'for name; do cp "/cache/$name" /build.log && exit; done'
        with suppress(dagger.DaggerError):
            container = await self._with_cache(step, task)
            container = container.with_env_variable("ATTEMPT", uuid.uuid4().hex)
            copied = container.with_exec(["sh", "-c", copy, "sh", *(names or [LATEST_LOG])])
            await copied.file("/build.log").export(str(task.log))

    @contextmanager
    def _logging_failure(self, task: Task, tag: str | None = None) -> Iterator[None]:
        try:
            yield
        except dagger.DaggerError as error:
            if isinstance(error, dagger.ExecError):
                task.log.write_text(f"{error.stdout}\n{error.stderr}\n")
            else:
                task.log.write_text(f"ERROR: failed to run on Dagger: {error}\n")
            protocol.clean_log(task.log, self.settings, tag)
            raise ContainerError from error

    async def _with_cache(self, step: BuildStep, task: Task) -> dagger.Container:
        volume = self.session.client.cache_volume(step.cache)
        return (await self._image(step.image, task)).with_mounted_cache("/cache", volume)

    async def pulled(self, image: Image, registries: Registries, work: Path) -> dagger.Container:
        """Hand an assembled image to the engine, which takes only the layers that it lacks."""
        platform = dagger.Platform(f"linux/{image.config['architecture']}")
        async with self.session.serving(image, registries, work) as (service, port):
            container = self.session.client.container(platform=platform)
            name = f"localhost:{port}/kiln@{image.digest}"
            return await container.from_(name, registry_service=service).sync()

    def container(self, image: Image, folder: Path) -> dagger.Container:
        """Hand an assembled image to the engine, whole."""
        archive = folder / f"image--{image.digest.removeprefix('sha256:')}.tar"
        if not archive.exists():
            image.write_archive(archive, "localhost/kiln:latest")
        platform = dagger.Platform(f"linux/{image.config['architecture']}")
        return self.session.client.container(platform=platform).import_(self.session.file(archive))

    async def _base(self, image: ImageRecipe, task: Task) -> dagger.Container:
        if image.held:
            # All of its layers are on this machine, so the client asks no registry.
            return await self.pulled(image.held, Registries(self.settings.tls), task.folder)
        base, client = Reference.parse(image.base), self.session.client
        if login := self.logins and self.logins(host := base.registry):
            # This logs in for the session. A login on the image's container would miss the cache.
            password = client.set_secret(f"login-{host}", login.password)
            await client.container().with_registry_auth(host, login.username, password).sync()
        container = client.container(platform=dagger.Platform(image.platform))
        if not base.on_loopback:
            return container.from_(image.base)
        service = self.session.loopback(base.host, base.port or 80)
        # Pull now. Another session that builds on the same digest would share a pending pull, and
        # break its tunnel, which only this session can open.
        return await container.from_(image.base, registry_service=service).sync()

    async def _image(self, image: ImageRecipe, task: Task) -> dagger.Container:
        container = (await self._base(image, task)).with_user("root")
        for index, layer in enumerate(image.layers):
            job = jobs.write_layer(layer, task.folder / f"layer-{index}")
            container = self._exec(container, job, jobs.LAYER_COMMAND, self._settings())
        return container

    def _exec(
        self,
        container: dagger.Container,
        job: Path,
        command: list[str],
        secrets: dict[str, dagger.Secret],
    ) -> dagger.Container:
        """Run a job as a Dockerfile's RUN would: its mounts last for this one command."""
        container = (
            self._with_job(container, job, secrets).with_exec(command).without_mount("/kiln")
        )
        for name in secrets:
            container = container.without_mount(f"/run/secrets/{name}")
        return container

    def _with_job(
        self, container: dagger.Container, job: Path, secrets: dict[str, dagger.Secret]
    ) -> dagger.Container:
        container = container.with_mounted_directory("/kiln", self.session.directory(job))
        for name, secret in secrets.items():
            container = container.with_mounted_secret(f"/run/secrets/{name}", secret)
        return container

    def _settings(self) -> dict[str, dagger.Secret]:
        """The mirrors and the CA bundle. As files, they have cache keys that all callers share.

        The key of `set_secret` holds the module's hash. With it, the command line and each version
        of the module would install a toolchain of their own.
        """
        # The mounts' names are in the cache key, so a mirror's login must not add one.
        client, mounts = self.session.client, {"kiln-mask": "#\n"} | self.settings.mounts()
        if (folder := self.settings_folder) is None:
            return {name: client.set_secret(name, content) for name, content in mounts.items()}
        for name, content in mounts.items():
            write_private(folder / name, content.encode())
        return {name: client.secret(f"file://{folder / name}", cache_key=name) for name in mounts}


async def run_in(container: dagger.Container, command: Sequence[str]) -> tuple[int, str]:
    """The exit code and output of a command."""
    try:
        return 0, await container.with_exec(list(command)).stdout()
    except dagger.ExecError as error:
        return error.exit_code, f"{error.stdout}\n{error.stderr}"

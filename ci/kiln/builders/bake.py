"""Runs steps through `docker buildx bake`, one call for each."""

import json
import re
import shlex
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from docker import DockerClient

from kiln import process, resources
from kiln.builders import jobs, protocol, signer
from kiln.builders.bakefile import GRANT_VARIABLE, SECRETS_VARIABLE, Bakefile
from kiln.builders.protocol import Capacity, ContainerError, Task
from kiln.errors import ServiceError
from kiln.oci import daemon
from kiln.oci.image import Image
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.report.failure import StepFailure
from kiln.settings import Settings
from kiln.tasks import in_thread

# BuildKit shares work between builds, so a build can fail on the session of one that just stopped.
_TRIES = 3
_LOST_SESSION = re.compile(
    rb"(?m)^ERROR: (?!.*did not complete).*"
    rb"(no active session|only one connection allowed|the client connection is closing)"
)


@dataclass(frozen=True)
class BakeBuilder:
    buildx: Sequence[str]
    env: Mapping[str, str]
    # None for a named builder, which needs no Docker engine.
    docker: DockerClient | None
    network: str
    settings: Settings
    name: str = "bake"
    # The variables of bake/ci.hcl, if layers are cached in a registry.
    layer_cache: Mapping[str, str] = field(default_factory=dict)
    # The stack's name, which marks the builder's records for `kiln disk`.
    project: str = ""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        yield

    async def prepare(self, image: ImageRecipe, task: Task) -> Capacity:
        bake = self._bakefile(image, task)
        lines = [
            "FROM toolchain AS probe",
            f"RUN --network=none --mount=target=/kiln {shlex.join(jobs.PROBE_COMMAND)} >/capacity",
            "FROM scratch",
            "COPY --from=probe /capacity /",
        ]
        bake.inline(
            "capacity",
            "_common",
            lines,
            context=str(jobs.write_probe(task.folder / "probe")),
            contexts={"toolchain": bake.image(image)},
            output=["type=local,dest=out"],
        )
        await self._bake(bake, "capacity", task.log, {})
        return Capacity(**json.loads((task.out / "capacity").read_bytes()))

    async def export(self, image: ImageRecipe, task: Task) -> Image:
        async with self._readable(image) as readable:
            return await self._export(readable, task)

    @asynccontextmanager
    async def _readable(self, image: ImageRecipe) -> AsyncIterator[ImageRecipe]:
        """Docker's classic image store reads no layout, so it is given a held base as an image."""
        is_classic = False
        if image.held and self.docker:
            is_classic = await in_thread(daemon.is_classic, self.docker)
        if not (is_classic and image.held and self.docker):
            yield image
            return
        name = daemon.temporary_name()
        try:
            await in_thread(daemon.send, self.docker, image.held, name, ())
            yield replace(image, base=name, held=None)
        finally:
            daemon.untag(self.docker, name)

    async def _export(self, image: ImageRecipe, task: Task) -> Image:
        # gzip would take longer than installing the packages did.
        output = {"type": "oci", "dest": "image", "tar": "false", "compression": "zstd"}
        try:
            await self._image(image, task, output)
        except ContainerError:
            said = task.log.read_text(errors="replace")
            if self.docker is None or "exporter is not supported" not in said:
                raise
            # Docker's classic image store cannot write a layout, but it can save an image.
            await self.load(image, task, name := daemon.temporary_name())
            return await in_thread(daemon.take, self.docker, name, task.folder)
        return await in_thread(Image.read_layout, task.folder / "image")

    async def run(self, step: BuildStep, task: Task) -> None:
        if step.script:
            # A script runs no compiler, so it gets no access to sccache's bucket.
            async with self._readable(step.image) as image:
                await self._run(replace(step, image=image), task, signer.StepAccess({}))
            return
        run = partial(self._run, step, task)
        await signer.run_with_access(self.settings, task.folder, task.log, run)

    async def _run(self, step: BuildStep, task: Task, access: signer.StepAccess) -> None:
        bake = self._bakefile(step.image, task)
        output, remote = ["type=local,dest=out"], bool(access.env)
        bake.step(step, task.source, str(task.needs), task=task, remote_cache=remote, output=output)
        grant = {"type": "env", "id": "kiln-grant", "env": GRANT_VARIABLE}
        bake.targets[bake.name(step.name)]["secret"].append(grant)
        if access.socket:
            bake.forward(step.name, signer.MOUNT, access.socket)
        secrets = {
            SECRETS_VARIABLE: self.settings.granted(step.secrets),
            GRANT_VARIABLE: jobs.grant(task, access.env, warning=access.warning),
        }
        try:
            await self._bake(
                bake, step.name, task.log, secrets, jobs.failure_tag(bake.job_of(step))
            )
        except ContainerError:
            if failure := StepFailure.read(task.log):
                await self._recover_log(step, task, failure.log, secrets)
            raise

    async def load_step_image(self, step: BuildStep, task: Task, name: str) -> None:
        """Give Docker a step's image, with a copy of the step's sccache and latest log."""
        bake = self._bakefile(step.image, task)
        mount = f"--mount=type=cache,id={step.cache},target=/kept"
        lines = ["FROM toolchain", "ARG NAME", f"RUN --network=none {mount} cp -a /kept /cache"]
        lines.append("RUN --network=none mv /cache/build.log /cache/build.log.last || true")
        bake.inline(
            "shell",
            "_common",
            lines,
            args={"NAME": name},
            contexts={"toolchain": bake.image(step.image)},
            output=[{"type": "docker", "name": name, "compression": "uncompressed"}],
        )
        await self._bake(bake, "shell", task.log, {})

    async def load(self, image: ImageRecipe, task: Task, name: str) -> None:
        """Build an image into Docker."""
        await self._image(image, task, {"type": "docker", "name": name})

    async def _recover_log(
        self, step: BuildStep, task: Task, name: str, env: Mapping[str, str]
    ) -> None:
        bake = self._bakefile(step.image, task)
        args = {"CACHE": step.cache, "LOG": name}
        output = ["type=local,dest=out"]
        bake.step(step, task.source, str(task.needs), target="log", args=args, output=output)
        with suppress(ContainerError):
            await self._bake(bake, step.name, task.folder / "recover.log", env)
            shutil.move(task.out / "build.log", task.log)

    def _bakefile(self, image: ImageRecipe, task: Task) -> Bakefile:
        return Bakefile(task.folder, image.platform, self.settings, self.network)

    async def _image(self, image: ImageRecipe, task: Task, output: dict[str, str]) -> None:
        bake = self._bakefile(image, task)
        name = bake.image(image).removeprefix("target:")
        bake.targets[name]["output"] = [output]
        await self._bake(bake, name, task.log, {})
        if self.project and not self.layer_cache:
            # Projects share layers, so an empty one on top says that this project uses them.
            bake = self._bakefile(image, task)
            lines = ["FROM image", f"WORKDIR /{self.project}"]
            bake.inline("user", "_common", lines, contexts={"image": bake.image(image)})
            with suppress(ContainerError):
                await self._bake(bake, "user", task.folder / "user.log", {})

    async def _bake(
        self, bake: Bakefile, name: str, log: Path, env: Mapping[str, str], tag: str | None = None
    ) -> None:
        # A layer cache is set for a target, so with one the layers must stay separate targets.
        if not self.layer_cache:
            bake.join(name, self.project)
        (bake.folder / "graph.json").write_text(bake.render())
        files = [resources.BAKE_FILE, *([resources.BAKE_CI_FILE] if self.layer_cache else [])]
        # Buildx would pass this variable on, and BuildKit would date each output by it.
        command = ["env", "-u", "SOURCE_DATE_EPOCH", *self.buildx, "bake"]
        command += [f"--file={file}" for file in (*files, "graph.json")]
        command += ["--progress=plain", "--provenance=false"]
        env = {**self.env, **self.layer_cache, **env}
        if self.network == "host":
            command.append("--allow=network.host")
        command += [*(f"--allow=fs.read={socket}" for socket in bake.sockets), bake.name(name)]
        run = partial(process.run_logged, command, env=env, cwd=bake.folder, log=log)
        for _ in range(_TRIES):
            code = await (daemon.while_answering(self.docker, run) if self.docker else run())
            if code != 1 or not _lost_session(log):
                break
        protocol.clean_log(log, self.settings, tag)
        # The docker command reports its plugin's signal as a shell does.
        if code < 0 or code > 128:
            raise ServiceError(f"Buildx was ended by signal {abs(code) % 128}", "Run this again.")
        if code:
            raise ContainerError


def _lost_session(log: Path) -> bool:
    """Whether BuildKit failed because it lost a client's files or secrets, not in a container."""
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - 4096))
        return bool(_LOST_SESSION.search(stream.read()))

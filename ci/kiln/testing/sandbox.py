"""Runs one command in an image on Docker. Files are copied in and out, so Docker may be remote."""

import io
import re
import sys
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import anyio
from anyio import to_thread
from docker import DockerClient
from docker.errors import APIError, DockerException, NotFound
from requests import RequestException

from kiln import resources
from kiln.checks.leaks import Secrets
from kiln.errors import InputError, ServiceError
from kiln.oci import daemon
from kiln.plan.steps import WORKSPACE
from kiln.settings import Settings
from kiln.stack.model import Runnable

OUT, LOG = "/kiln-out", "output.log"
# Docker's 64 MB are too few for torch's workers and NCCL. This is a limit, and reserves nothing.
_SHARED_MEMORY = "16g"
# The shell sets these variables, to keep the image's own values. A test file that does not import,
# such as a fork's new test in upstream's image, must not stop the others.
PRELUDE = f"""
own="--junitxml={OUT}/junit.xml --continue-on-collection-errors"
export PYTEST_ADDOPTS="$own ${{PYTEST_ADDOPTS-}}" PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}/kiln"
if command -v bash >/dev/null; then exec bash -eo pipefail -c "$1"; fi
exec sh -ec "$1"
"""


@dataclass(frozen=True)
class Gpus:
    """The GPUs that a container gets, and the Docker settings for them."""

    backend: str
    # Numbers or UUIDs. None means every GPU.
    devices: tuple[str, ...] | None

    @classmethod
    def parse(cls, text: str, backend: str) -> "Gpus":
        if backend == "cpu":
            raise InputError("--gpus: this variant is for the CPU", "Leave it out.")
        if not re.fullmatch(r"all|[\w-]+(?:,[\w-]+)*", text):
            raise InputError(
                f"--gpus {text} is no list of GPUs", "Write all, or a list such as 0,1."
            )
        return cls(backend, None if text == "all" else tuple(dict.fromkeys(text.split(","))))

    def require(self, name: str, count: int) -> None:
        if self.devices is not None and len(self.devices) < count:
            raise InputError(
                f'"{name}" needs {count} GPUs, and --gpus names {len(self.devices)}', "Name more."
            )

    @property
    def env(self) -> dict[str, str]:
        chosen = self.backend == "rocm" and self.devices
        return {"ROCR_VISIBLE_DEVICES": ",".join(chosen)} if chosen else {}

    @property
    def host_config(self) -> dict[str, Any]:
        if self.backend == "rocm":
            return {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"]}
        which = {"Count": -1} if self.devices is None else {"DeviceIDs": list(self.devices)}
        return {"device_requests": [{"Capabilities": [["gpu"]], **which}]}

    @property
    def options(self) -> list[str]:
        """`host_config` and `env` as options of `docker run`."""
        if self.backend == "rocm":
            devices = ["--device=/dev/kfd", "--device=/dev/dri", "--group-add=video"]
            return [*devices, *(f"--env={name}={value}" for name, value in self.env.items())]
        return ["--gpus=" + (f'"device={",".join(self.devices)}"' if self.devices else "all")]

    @property
    def advice(self) -> str:
        if self.backend == "rocm":
            return "Docker's machine needs AMD's kernel driver, with /dev/kfd and /dev/dri."
        return "Docker's machine needs NVIDIA's driver and its Container Toolkit."


@dataclass(frozen=True)
class Finished:
    # None after a timeout.
    code: int | None
    seconds: float
    stdout: bytes


@dataclass(frozen=True)
class Sandbox:
    client: DockerClient
    image: str
    settings: Settings
    # The Docker network for commands that may use the network.
    network: str
    gpus: Gpus | None = None
    # A tar of the tests' files, which replace those in the image.
    workspace: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)

    async def run(self, spec: Runnable, env: Mapping[str, str], folder: Path) -> Finished:
        """Runs a command. `folder` gets its log, and the files that it leaves in $KILN_OUT."""
        folder.mkdir(parents=True)
        files = {
            f"kiln/{name}": (resources.DOCKER / name).read_bytes()
            for name in ("enter.sh", "kiln_shard.py")
        }
        variables = {**self.env, **(self.gpus.env if self.gpus else {}), **spec.env, **env}
        variables |= {name: self.settings.secrets[name] for name in spec.secrets}
        variables["KILN_OUT"] = OUT
        command = ["sh", "/kiln/enter.sh", "sh", "-c", PRELUDE, "sh", spec.command]
        async with self.container(command, variables, files, online=spec.network) as container:
            finished = await self.watch(container, folder / LOG, spec.timeout)
            await to_thread.run_sync(self._collect, container, folder)
        return finished

    @asynccontextmanager
    async def container(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        files: Mapping[str, bytes],
        *,
        online: bool,
        user: str | None = None,
    ) -> AsyncIterator[str]:
        """Creates a container. `files` go into volumes, so a commit of it leaves them out."""
        api = self.client.api
        mounts = self.settings.for_commands(online=True).mounts() if online else {}
        files = {**files, **{f"run/secrets/{k}": text.encode() for k, text in mounts.items()}}
        volumes = ["/kiln", "/run/secrets", OUT, *([WORKSPACE] if self.workspace else [])]
        config: dict[str, Any] = {
            "network_mode": self.network if online else "none",
            "shm_size": _SHARED_MEMORY,
            "mounts": [
                {"Type": "volume", "Target": each, "VolumeOptions": {"NoCopy": True}}
                for each in volumes
            ],
            **(self.gpus.host_config if self.gpus else {}),
        }
        with docker_errors():
            container: str = api.create_container(
                self.image,
                entrypoint=list(command),
                environment=dict(env),
                working_dir=WORKSPACE,
                user=user,
                labels=daemon.owner_labels(),
                host_config=api.create_host_config(**config),
            )["Id"]
            try:
                api.put_archive(container, "/", _tar(files))
                if self.workspace:
                    with self.workspace.open("rb") as stream:
                        api.put_archive(container, "/", stream)
                yield container
            finally:
                with anyio.CancelScope(shield=True), suppress(NotFound):
                    await to_thread.run_sync(
                        lambda: api.remove_container(container, v=True, force=True)
                    )

    async def watch(
        self, container: str, log: Path, timeout: int, *, echo: bool = True
    ) -> Finished:
        api, started, late = self.client.api, time.monotonic(), False

        async def kill() -> None:
            nonlocal late
            await anyio.sleep(timeout)
            # The container may just have ended.
            with suppress(APIError):
                api.kill(container)
                late = True

        output = api.attach(container, stream=True, demux=True)
        try:
            api.start(container)
        except APIError as error:
            raise InputError(
                f"the container did not start: {error.explanation}",
                self.gpus.advice if self.gpus else "The image needs sh, and this machine's CPU.",
            ) from None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(kill)
            stdout = await to_thread.run_sync(self._copy, output, log, echo, abandon_on_cancel=True)
            status = await to_thread.run_sync(api.wait, container, abandon_on_cancel=True)
            tasks.cancel_scope.cancel()
        return Finished(None if late else status["StatusCode"], time.monotonic() - started, stdout)

    def _copy(self, output: Any, log: Path, echo: bool) -> bytes:
        """Logs the container's output, masking whole lines so that no secret is cut in two."""
        stdout, unfinished, mask = bytearray(), [b"", b""], Secrets.of(self.settings).mask()
        with log.open("wb", buffering=0) as file:

            def show(text: bytes) -> None:
                file.write(text := mask(text))
                if echo:
                    print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)

            for chunks in output:
                stdout += chunks[0] or b""
                for index, chunk in enumerate(chunks):
                    lines, end, unfinished[index] = (unfinished[index] + (chunk or b"")).rpartition(
                        b"\n"
                    )
                    show(lines + end)
            for rest in filter(None, unfinished):
                show(rest + b"\n")
        return mask.known(bytes(stdout))

    def _collect(self, container: str, folder: Path) -> None:
        """Copies $KILN_OUT to `folder`, without symlinks, which would point into this machine."""
        mask = Secrets.of(self.settings).mask()
        with tempfile.TemporaryFile() as buffer:
            buffer.writelines(self.client.api.get_archive(container, OUT)[0])
            buffer.seek(0)
            with tarfile.open(fileobj=buffer) as archive:
                for member in archive:
                    parts = PurePosixPath(member.name).parts[1:]
                    if not (member.isfile() or member.islnk()) or ".." in parts:
                        continue
                    if parts[0] == LOG:
                        parts = (f"{LOG}.own", *parts[1:])
                    if content := archive.extractfile(member):
                        (file := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                        file.write_bytes(mask.known(content.read()))


@contextmanager
def docker_errors() -> Iterator[None]:
    try:
        yield
    except (DockerException, RequestException) as error:
        raise ServiceError(
            f"Docker failed: {getattr(error, 'explanation', None) or error}",
            "Check it and its free space, and try again.",
        ) from error


def _tar(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        out = tarfile.TarInfo(OUT.lstrip("/"))
        out.type, out.mode = tarfile.DIRTYPE, 0o777
        archive.addfile(out)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()

"""A Docker engine, a registry and an S3 server of the benchmark's own, with metered traffic."""

import compileall
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import s3_server
from meter import Link, Meter, metering

from kiln import process, resources
from kiln.errors import KilnError
from kiln.host import setup
from kiln.host.state import HostState, host_dir
from kiln.oci.image import MANIFEST

KILN = (sys.executable, "-m", "kiln")


def run(
    command: process.Command, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    done = process.run(command, cwd=cwd, env=env)
    if not done.ok:
        raise KilnError(
            f"{' '.join(map(str, command))} failed:\n{done.errors[-4000:]}",
            "No figure was taken. Fix that, and run the benchmark again.",
        )
    return done.output


def traffic() -> int:
    """The bytes that all processes have read and written, those that have ended included."""
    total = 0
    for file in Path("/proc").glob("[0-9]*/io"):
        with suppress(OSError):
            total += sum(map(int, re.findall(r"[rw]char: (\d+)", file.read_text())))
    return total


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Rig:
    work: Path
    s3: s3_server.Server
    s3_meter: Meter
    registry_meter: Meter

    @property
    def parent(self) -> str:
        """The image that all builds start from, behind the meter."""
        (image,) = HostState.load().stand_ins.values()
        return f"{self.registry_meter.address}/{image}"

    def s3_url(self, prefix: str) -> str:
        return f"s3://{s3_server.BUCKET}/{prefix}?endpoint=http://{self.s3_meter.address}"

    def limit_link(self, bits_a_second: float | None) -> None:
        link = (Link(bits_a_second / 8), Link(bits_a_second / 8)) if bits_a_second else None
        self.s3_meter.link = self.registry_meter.link = link

    def empty_docker(self) -> None:
        """Leave nothing of an earlier run on the machine, as on a throw-away runner."""
        setup.down(lambda _: None)
        for folder in (host_dir() / "docker", self.work / "cache"):
            shutil.rmtree(folder, ignore_errors=True)
        setup.up(lambda _: None)

    def manifest(self, repository: str) -> bytes:
        url = f"http://{HostState.load().registry_address}/v2/{repository}/manifests/cpu"
        accept = f"{MANIFEST}, application/vnd.docker.distribution.manifest.v2+json"
        answer = httpx.get(url, headers={"Accept": accept}, trust_env=False)
        return answer.raise_for_status().content

    def blob(self, digest: str) -> Path:
        name = digest.removeprefix("sha256:")
        return host_dir() / "registry/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def is_layer(self, digest: str) -> bool:
        """Every other blob is a JSON document."""
        with self.blob(digest).open("rb") as stream:
            return stream.read(1) != b"{"


@contextmanager
def rig_in(work: Path) -> Iterator[Rig]:
    """Start the servers, and point this process and its children to them and to nothing else."""
    if not s3_server.find_weed():
        raise KilnError("there is no S3 server", "Put SeaweedFS's weed on PATH.")
    for name in [name for name in os.environ if name.startswith(("AWS_", "BUILDX_", "DOCKER_"))]:
        del os.environ[name]
    os.environ.update(
        KILN_HOST_DIR=str(work / "host"),
        KILN_BOOTSTRAP="1",
        DOCKER_HOST=f"unix://{work / 'host/docker.sock'}",
        XDG_CACHE_HOME=str(work / "cache"),
        DO_NOT_TRACK="1",
        DAGGER_NO_NAG="1",
        DAGGER_NO_UPDATE_CHECK="1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        **s3_server.login("writer"),
    )
    # As pip does when it installs kiln.
    compileall.compile_dir(resources.PACKAGE, quiet=1)
    with ExitStack() as stack:
        stack.callback(setup.down, say)
        setup.up(say)
        os.environ.update(setup.shell_env())
        shutil.rmtree(work / "s3", ignore_errors=True)
        (work / "s3").mkdir()
        stack.callback(shutil.rmtree, work / "s3")
        s3 = stack.enter_context(s3_server.serving(work / "s3"))
        ports = (int(s3.endpoint.rpartition(":")[2]), HostState.load().registry_port or 0)
        yield Rig(work, s3, *(stack.enter_context(metering(port)) for port in ports))

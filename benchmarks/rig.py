"""A Docker engine, a registry and an S3 server of the benchmark's own, with metered traffic."""

import compileall
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import s3_server
from meter import Link, Meter, metering

from kiln import process, resources
from kiln.builders.jobs import write_layer
from kiln.errors import KilnError
from kiln.files import link_or_copy, sha256_json, write_private
from kiln.host import setup
from kiln.host.mirrors import host_settings
from kiln.host.state import HostState, host_dir
from kiln.oci.image import MANIFEST
from kiln.plan.steps import InstallLayer
from kiln.sources.index import Index

KILN = (sys.executable, "-m", "kiln")
# Where sccache keeps an object on S3. On a disk it has one level of folders less.
OBJECT = re.compile(r"(./){3}[0-9a-f]{64}")

_BUILD = ("docker", "buildx", "build", "--provenance=false")
_MOUNT = "RUN --network=none --mount=type=cache,id={},target=/cache"


def run(
    command: process.Command, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    return complete(command, cwd, env).output


def complete(
    command: process.Command, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> process.Result:
    if not (done := process.run(command, cwd=cwd, env=env)).ok:
        raise _failure(command, done.errors)
    return done


def _failure(command: process.Command, said: str) -> KilnError:
    return KilnError(
        f"{' '.join(map(str, command))} failed:\n{said[-4000:]}",
        "No figure was taken. Fix that, and run the benchmark again.",
    )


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
        """The Debian image, behind the meter."""
        (image,) = HostState.load().stand_ins.values()
        return f"{self.registry_meter.address}/{image}"

    def image_with(self, packages: Sequence[str]) -> str:
        """Debian with these packages. It is built once, and stands for a vendor's image."""
        name = sha256_json(sorted(packages))[:16]
        if self._answer("parent", name).is_error:
            say(f"Installing {', '.join(packages)}")
            with self._context() as folder:
                write_layer(InstallLayer("", tuple(packages), "", ()), folder)
                words = [f"--build-context=parent=docker-image://{self.parent}", "--network=host"]
                for secret, text in host_settings().mounts().items():
                    write_private(self.work / "secrets" / secret, text.encode())
                    words.append(f"--secret=id={secret},src={self.work / 'secrets' / secret}")
                target = f"name={self.registry_meter.address}/parent:{name},push=true"
                output = f"--output=type=image,{target},compression=zstd,oci-mediatypes=true"
                run([*_BUILD, *words, output, "--file=layer.Dockerfile", "."], folder)
        digest = self._answer("parent", name).headers["Docker-Content-Digest"]
        return f"{self.registry_meter.address}/parent@{digest}"

    def unpacked(self, release: str) -> Path:
        """The files of a source release from the package index, without git's."""
        if not (kept := self.work / "releases" / release).exists():
            index = Index(host_settings())
            ((name, sha256),) = index.files(release, "sdist").items()
            with self._context() as folder:
                index.download(release, name, sha256, folder / name)
                shutil.unpack_archive(folder / name, folder / "files", filter="data")
                (top,) = (folder / "files").iterdir()
                shutil.rmtree(top / ".git", ignore_errors=True)
                for pointer in list(top.rglob(".git")):
                    pointer.unlink()
                kept.parent.mkdir(exist_ok=True)
                top.rename(kept)
        return kept

    def kiln(self, words: Sequence[str], folder: Path) -> int:
        """Run kiln, and return the most memory that its own process held.

        Its output, with the lines that say where the time went, is appended to kiln.log.
        """
        peaks, ended = [0], threading.Event()

        def watch(status: Path) -> None:
            # getrusage would count Buildx too, and this process as it was at the fork.
            with suppress(OSError):
                while not ended.wait(0.025):
                    peaks.extend(map(int, re.findall(r"VmHWM:\s+(\d+)", status.read_text())))

        with (self.work / "kiln.log").open("a+") as log:
            print(f"\n$ kiln {' '.join(words)}", file=log, flush=True)
            start = log.tell()
            with subprocess.Popen([*KILN, *words], cwd=folder, stdout=log, stderr=log) as child:
                threading.Thread(target=watch, args=[Path(f"/proc/{child.pid}/status")]).start()
                try:
                    child.wait()
                finally:
                    ended.set()
            if child.returncode:
                log.seek(start)
                raise _failure([*KILN, *words], log.read())
        return max(peaks) * 1024

    def upload(self, folder: Path, url: str) -> None:
        for file in filter(Path.is_file, folder.rglob("*")):
            key = f"{_prefix_of(url)}/{file.relative_to(folder)}"
            self.s3.client.put_object(Bucket=s3_server.BUCKET, Key=key, Body=file.read_bytes())

    def download(self, url: str, folder: Path) -> None:
        """Add what is on S3 to the folder. sccache never changes an object."""
        folder.mkdir(parents=True, exist_ok=True)
        for key in self.s3.objects(url):
            name = key.removeprefix(f"{_prefix_of(url)}/")
            if not (OBJECT.fullmatch(name) and (folder / name).exists()):
                found = self.s3.client.get_object(Bucket=s3_server.BUCKET, Key=key)
                write_private(folder / name, found["Body"].read())

    def fill_mount(self, mount: str, saved: Path) -> None:
        """Copy saved objects into the sccache of one of the builder's cache mounts."""
        with self._context() as folder:
            (folder / "sccache").mkdir()
            for file in saved.glob(f"?/?/?/{'?' * 64}"):
                link_or_copy(file, folder.joinpath("sccache", *file.name[:2], file.name))
            self._build(
                folder, f"{_MOUNT.format(mount)} --mount=target=/in cp -R /in/sccache /cache"
            )

    def save_mount(self, mount: str, saved: Path) -> None:
        with self._context() as folder:
            copy = f"mkdir /out && cp -R /cache/sccache/? /out || true # {uuid.uuid4()}"
            lines = f"{_MOUNT.format(mount)} {copy}", "FROM scratch", "COPY --from=0 /out /"
            self._build(folder, *lines, output="type=local,dest=out")
            for file in folder.glob(f"out/?/?/{'?' * 64}"):
                if not (target := saved.joinpath(*file.name[:3], file.name)).exists():
                    link_or_copy(file, target)

    def _build(self, folder: Path, *lines: str, output: str = "type=cacheonly") -> None:
        (folder / "Dockerfile").write_text("\n".join([f"FROM {self.parent}", *lines]))
        run([*_BUILD, f"--output={output}", "."], folder)

    @contextmanager
    def _context(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            yield Path(folder)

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
        return self._answer(repository, "cpu").raise_for_status().content

    def _answer(self, repository: str, tag: str) -> httpx.Response:
        url = f"http://{HostState.load().registry_address}/v2/{repository}/manifests/{tag}"
        accept = f"{MANIFEST}, application/vnd.docker.distribution.manifest.v2+json"
        return httpx.get(url, headers={"Accept": accept}, trust_env=False)

    def blob(self, digest: str) -> Path:
        name = digest.removeprefix("sha256:")
        return host_dir() / "registry/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def is_layer(self, digest: str) -> bool:
        """Every other blob is a JSON document."""
        with self.blob(digest).open("rb") as stream:
            return stream.read(1) != b"{"


def _prefix_of(url: str) -> str:
    return url.partition("?")[0].removeprefix(f"s3://{s3_server.BUCKET}/")


@contextmanager
def rig_in(work: Path) -> Iterator[Rig]:
    """Start the servers, and point this process and its children to them and to nothing else."""
    if not s3_server.find_weed():
        raise KilnError("there is no S3 server", "Put SeaweedFS's weed on PATH.")
    others = ("AWS_", "BUILDX_", "DOCKER_", "KILN_STORE", "KILN_IMAGE_STORE", "KILN_SCCACHE")
    for name in [name for name in os.environ if name.startswith(others)]:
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
        stack.callback(shutil.rmtree, work / "projects", ignore_errors=True)
        stack.callback(setup.down, say)
        setup.up(say)
        os.environ.update(setup.shell_env())
        shutil.rmtree(work / "s3", ignore_errors=True)
        (work / "s3").mkdir()
        stack.callback(shutil.rmtree, work / "s3")
        s3 = stack.enter_context(s3_server.serving(work / "s3"))
        ports = (int(s3.endpoint.rpartition(":")[2]), HostState.load().registry_port or 0)
        yield Rig(work, s3, *(stack.enter_context(metering(port)) for port in ports))

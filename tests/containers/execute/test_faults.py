"""Kills kiln, Buildx, the engine, the registry and the S3 server at random moments of a build.

FAULT_SEED and FAULT_ROUNDS choose other moments, and more of them.
"""

import json
import os
import random
import re
import signal
import subprocess
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import docker
import httpx
import pytest
import s3_server
from demo import FILES
from support import KILN, commit, git, is_running, kiln, processes_with, wait_until

from kiln.oci import daemon

pytestmark = [pytest.mark.slow, pytest.mark.s3]

SEED = os.environ.get("FAULT_SEED", "1")
ROUNDS = range(int(os.environ.get("FAULT_ROUNDS", "2")))
STACK = """
    name: faults
    variants: {cpu: {toolchain: debian-cpu}}
    components:
      alpha: {source: {path: alpha}}
      gamma: {source: {path: gamma}, needs: [alpha]}
    """
# The builder's own cache would otherwise leave no container to interrupt.
FORCED = ["--force=alpha", "--force=gamma"]


def command_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
    return []


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


@dataclass
class World:
    """A project, with an engine, a registry and an S3 server that no other test uses meanwhile."""

    folder: Path
    spare: object
    s3: s3_server.Server
    cleanup: ExitStack

    @property
    def host(self):
        return json.loads((self.spare.folder / "host.json").read_text())

    @property
    def registry(self):
        return f"127.0.0.1:{self.host['registry_port']}"

    @property
    def cache(self):
        return self.folder / "cache"

    def place(self, name):
        return f"s3://{s3_server.BUCKET}/{name}?endpoint={self.s3.endpoint}"

    def start(self, name, *options):
        """A build into empty stores of this name. Only the toolchain is there to be read."""
        command = [*KILN, "build", "cpu", "--builder=bake", "--out=out", *options]
        command += [f"--store={self.place(f'{name}/store')}", f"--sccache={self.place('sccache')}"]
        command += [f"--image-store={self.registry}/{name}/store"]
        command += [f"--read-image-store={self.registry}/first/store"]
        command += [] if "--target=toolchain" in options else [f"--push={self.registry}/{name}/x"]
        env = os.environ | self.spare.env | {"XDG_CACHE_HOME": str(self.cache)}
        return subprocess.Popen(
            command, cwd=self.folder / "project", env=env, stderr=subprocess.PIPE, text=True
        )

    def build(self, name, *options):
        with self.start(name, *options) as build:
            said = build.communicate(timeout=1800)[1]
        assert build.returncode == 0, said
        return said

    def result(self, name):
        """All that a build leaves on purpose."""
        project = self.folder / "project"
        receipt = json.loads((project / "out/receipt.json").read_text())
        tags = httpx.get(f"http://{self.registry}/v2/{name}/x/tags/list").json()["tags"]
        stored = [key.removeprefix(name) for key in self.s3.objects(self.place(name))]
        return {
            "images": {step: image["digest"] for step, image in receipt["images"].items()},
            "wheels": receipt["wheels"],
            "tags": sorted(tags),
            "stored": sorted(key for key in stored if re.match(r"/store/v1/[0-9a-f]{64}/", key)),
            "out": sorted(str(path) for path in (project / "out").rglob("*")),
            "status": git(project, "status", "--porcelain"),
        }

    def leftovers(self):
        engine = docker.DockerClient(self.spare.env["DOCKER_HOST"]).api
        uploads = self.s3.client.list_multipart_uploads(Bucket=s3_server.BUCKET)
        return [
            *map(command_of, processes_with(f"XDG_CACHE_HOME={self.cache}")),
            *self.cache.glob("kiln/work/*"),
            *engine.containers(all=True),
            *engine.images(f"{daemon.TEMPORARY_REPOSITORY}:*"),
            *uploads.get("Uploads", []),
        ]

    def strike(self, victim, build, pause):
        """Kill the victim, and bring a service back after `pause` seconds."""
        if victim == "kiln":
            build.kill()
        elif victim == "buildx":

            def running():
                mine = processes_with(f"XDG_CACHE_HOME={self.cache}")
                return [pid for pid in mine if "--progress=plain" in command_of(pid)]

            wait_until(lambda: running() or build.poll() is not None, 900)
            for pid in running():
                kill(pid)
        elif victim == "s3":
            (pid,) = processes_with(f"-dir={self.folder / 's3'}")
            command = command_of(pid)
            kill(pid)
            time.sleep(pause)
            again = subprocess.Popen(command, cwd=self.folder / "s3", stderr=subprocess.DEVNULL)
            self.cleanup.callback(lambda: (again.kill(), again.wait()))
            s3_server.wait_until_writable(self.s3, self.folder / "s3")
        else:
            kill(self.host[victim]["pid"])
            time.sleep(pause)
            kiln("host", "up", env=self.spare.env)


@pytest.fixture(scope="module")
def world(spare, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "s3").mkdir()
    kiln("host", "up", env=spare.env)
    files = {name: text for name, text in FILES.items() if name.startswith(("alpha/", "gamma/"))}
    commit(folder / "project", files | {"kiln.yaml": STACK})
    kiln("lock", cwd=folder / "project", env=spare.env)
    commit(folder / "project", {})
    with ExitStack() as cleanup:
        world = World(
            folder, spare, cleanup.enter_context(s3_server.serving(folder / "s3")), cleanup
        )
        world.build("first", "--target=toolchain")
        yield world


@pytest.fixture(scope="module")
def undisturbed(world):
    """How many lines the build prints, and its result."""
    return len(world.build("whole", *FORCED).splitlines()), world.result("whole")


@pytest.mark.parametrize("victim", ["kiln", "buildx", "engine", "registry", "s3"])
@pytest.mark.parametrize("number", ROUNDS)
def test_a_rerun_ends_with_the_same_digests_and_nothing_left(world, undisturbed, victim, number):
    chance, name = random.Random(f"{SEED} {victim} {number}"), uuid.uuid4().hex
    lines, expected = undisturbed
    with world.start(name, *FORCED) as build:
        try:
            # By the build's own progress, so that a seed means the same on a slower machine.
            said = "".join(build.stderr.readline() for _ in range(chance.randrange(lines)))
            time.sleep(chance.uniform(0, 1))
            world.strike(victim, build, chance.uniform(0, 10))
            said += f"<{victim} was killed>\n{build.stderr.read()}"
            print(said, build.wait())
        finally:
            build.kill()
    assert build.returncode in (0, -signal.SIGKILL if victim == "kiln" else 75)
    assert "Traceback" not in said
    world.build(name)
    assert world.result(name) == expected
    with suppress(AssertionError):
        wait_until(lambda: not world.leftovers(), 30)
    assert world.leftovers() == []

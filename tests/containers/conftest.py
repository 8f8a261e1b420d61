"""Container tests need what `make up` sets up. Without it they fail; they never skip."""

import functools
import json
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from docker.errors import APIError
from support import ROOT, Built, buildx_bake, kiln

from kiln.host import engines, setup
from kiln.host.state import HostState


@pytest.fixture(scope="session")
def docker_client():
    return engines.connect_docker()


@pytest.fixture(scope="session")
def registry():
    state = HostState.load()
    assert setup.registry_answers(state), "the loopback registry is not running: make up"
    return state.registry_address


@pytest.fixture(scope="session", params=["bake", pytest.param("dagger", marks=pytest.mark.dagger)])
def builder(request):
    return request.param


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Each builder has a store of its own, so that neither is credited with the other's work."""
    root = tmp_path_factory.mktemp("stores")
    return lambda builder: root / builder


@pytest.fixture(scope="session")
def build(docker_client, store, tmp_path_factory):
    """Runs `kiln build` to its end. The images are removed after the last test."""
    names = []

    def run(project, builder, *options, variant="cpu", env=None):
        out = tmp_path_factory.mktemp("out")
        arguments = ["--builder", builder, "--store", store(builder), "--out", out, "--json"]
        arguments += ["--tag", f"localhost/kiln-test:{uuid.uuid4().hex}", *options]
        done = kiln("build", variant, *arguments, cwd=project, env=env)
        receipt = json.loads(done.stdout)
        names.extend(filter(None, (image["loaded"] for image in receipt["images"].values())))
        return Built(out, receipt, done.stderr)

    yield run
    for name in names:
        with suppress(APIError):
            docker_client.images.remove(name)


@pytest.fixture(scope="session")
def refused(docker_client, store):
    """Runs a build that must fail and write nothing, and returns its message."""

    def run(project, builder, *options, variant="cpu", env=None):
        arguments = ["--builder", builder, "--store", store(builder), "--out", "refused", *options]
        message = kiln("build", variant, *arguments, cwd=project, code=1, env=env).stderr
        assert not (project / "refused").exists()
        return message

    return run


@pytest.fixture
def plain_bake(docker_client):
    """Builds what `kiln bake cpu` prints, and returns the namespace of its images."""
    name = f"localhost/{uuid.uuid4().hex}"

    def run(project, **env):
        (project / "graph.json").write_text(kiln("bake", "cpu", cwd=project).stdout)
        buildx_bake(project, env={"KILN_REGISTRY": name, **env})
        return name

    yield run
    for image in docker_client.images.list(f"{name}/*"):
        for tag in image.tags:
            if tag.startswith(name):
                docker_client.images.remove(tag)


@pytest.fixture(scope="session")
def debian(build):
    """debian(variant, builder) is the shipped stack's build, made once."""

    @functools.cache
    def once(variant, builder):
        return build(ROOT, builder, "--stack", "debian", variant=variant)

    return lambda variant, builder="bake": once(variant, builder)


@pytest.fixture(scope="session")
def run_in(docker_client):
    """The output of a command that must succeed in an image, without a network."""

    def run(image, *command, **options):
        return docker_client.containers.run(
            image, entrypoint=list(command), network_mode="none", remove=True, **options
        ).decode()

    return run


@dataclass
class Spare:
    """A second private Docker engine, which a test may empty. That takes root on Debian."""

    folder: Path

    @property
    def env(self):
        return {
            "KILN_HOST_DIR": str(self.folder),
            "DOCKER_HOST": f"unix://{self.folder}/docker.sock",
            "KILN_BOOTSTRAP": "1",
        }

    def empty(self):
        kiln("host", "down", env=self.env)
        shutil.rmtree(self.folder / "docker", ignore_errors=True)
        kiln("host", "up", env=self.env)


@pytest.fixture(scope="session")
def spare(tmp_path_factory):
    engine = Spare(tmp_path_factory.mktemp("spare"))
    yield engine
    kiln("host", "down", env=engine.env)
    shutil.rmtree(engine.folder)

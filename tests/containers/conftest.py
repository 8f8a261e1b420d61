"""Container tests need what `make up` sets up. Without it they fail; they never skip."""

import functools
import json
import shutil
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import tenacity
from docker.errors import APIError
from docker.models.images import ImageCollection
from support import ROOT, Built, buildx_bake, kiln

from kiln.host import engines, setup
from kiln.host.state import HostState


@pytest.fixture(scope="session")
def docker_client():
    """Its listing of images is tried again, as it fails if another worker removes one meanwhile."""
    retrying = tenacity.retry(
        retry=tenacity.retry_if_exception_type(APIError), stop=tenacity.stop_after_attempt(8)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageCollection, "list", retrying(ImageCollection.list))
        yield engines.connect_docker()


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


class Leftovers:
    """The images that builds loaded into Docker, and their output folders."""

    def __init__(self, folder):
        self.folder, self.images = folder, []

    def remove(self):
        for name in self.images:
            with suppress(APIError), closing(engines.connect_docker()) as client:
                client.images.remove(name)
        self.images.clear()
        for out in self.folder.iterdir():
            shutil.rmtree(out)


@pytest.fixture(scope="session")
def leftovers(tmp_path_factory):
    """What is removed after each module, and what is removed after the last one."""
    made = {scope: Leftovers(tmp_path_factory.mktemp(scope)) for scope in ("module", "session")}
    yield made
    made["session"].remove()


@pytest.fixture(scope="module", autouse=True)
def _remove_leftovers(leftovers):
    yield
    leftovers["module"].remove()


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """The folders that a module's fixture makes are removed with it, unless a test has failed."""
    if fixturedef.scope != "module" or "tmp_path_factory" not in fixturedef.argnames:
        return (yield)
    root, made = request.getfixturevalue("tmp_path_factory").getbasetemp(), set()
    before, failures = set(root.iterdir()), request.session.testsfailed

    def remove():
        if request.session.testsfailed == failures:
            for folder in made:
                shutil.rmtree(folder, ignore_errors=True)

    request.addfinalizer(remove)
    try:
        return (yield)
    finally:
        made |= set(root.iterdir()) - before


@pytest.fixture(scope="session")
def build(docker_client, store, leftovers):
    """Runs `kiln build` to its end. Its images and outputs last for the module, or for `scope`."""

    def run(project, builder, *options, variant="cpu", env=None, scope="module"):
        name = uuid.uuid4().hex
        (out := leftovers[scope].folder / name).mkdir()
        arguments = ["--builder", builder, "--store", store(builder), "--out", out, "--json"]
        arguments += ["--tag", f"localhost/kiln-test:{name}", *options]
        done = kiln("build", variant, *arguments, cwd=project, env=env)
        receipt = json.loads(done.stdout)
        loaded = {
            step: each["loaded"] for step, each in receipt["images"].items() if each["loaded"]
        }
        # While Docker holds one base image, later builds need not send it Debian's layers again.
        if variant == "cpu" and "base" in loaded and not leftovers["session"].images:
            leftovers["session"].images.append(loaded.pop("base"))
        leftovers[scope].images += loaded.values()
        return Built(out, receipt, done.stderr)

    return run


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
        return build(ROOT, builder, "--stack", "debian", variant=variant, scope="session")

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

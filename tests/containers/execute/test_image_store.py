"""Throw-away runners that share a store and an image store."""

import json
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from demo import demo_project
from meter import Meter, metering
from support import kiln, kiln_json, make_wheel, write

from kiln.files import sha256_file

NO_ENGINES = {"DOCKER_HOST": "unix:///absent.sock", "_EXPERIMENTAL_DAGGER_CLI_BIN": "/absent"}


@dataclass
class Shared:
    folder: Path
    meter: Meter
    name: str
    builder: str
    first: dict = None

    @property
    def repository(self):
        return f"{self.meter.address}/{self.name}"

    def stores(self):
        return ["--store", self.folder / "store", "--image-store", f"{self.repository}/cache"]

    def build(self, project, *options, builder=None, env=None):
        self.meter.reset()
        options = ["--builder", builder or self.builder, "--push", self.repository, *options]
        return kiln_json("build", "cpu", *self.stores(), *options, cwd=project, env=env)

    def tags(self):
        url = f"http://{self.meter.address}/v2/{self.name}/cache/tags/list"
        return set(httpx.get(url, trust_env=False).json()["tags"])

    def pulled_layers(self, *receipts):
        images = [image for each in (self.first, *receipts) for image in each["images"].values()]
        return self.meter.pulled & {layer["digest"] for one in images for layer in one["layers"]}


def step(receipt, name):
    return next(each for each in receipt["steps"] if each["name"] == name)


def ran(receipt):
    return {each["name"] for each in receipt["steps"] if not each["cached"]}


@pytest.fixture(scope="module")
def shared(builder, registry, docker_client, tmp_path_factory):
    with metering(int(registry.partition(":")[2])) as meter:
        shared = Shared(tmp_path_factory.mktemp("shared"), meter, uuid.uuid4().hex, builder)
        shared.first = shared.build(demo_project(shared.folder / "project"))
        yield shared


def test_images_are_kept_under_their_keys_and_each_wheel_names_its_toolchain(shared):
    first = shared.first
    for name in ("toolchain", "system", "base", "runtime"):
        tag, image = f"v1-{name}-{step(first, name)['key']}", first["images"][name]
        assert tag in shared.tags()
        assert image["stored"] == f"{shared.repository}/cache:{tag}@{image['digest']}"
    for name in ("alpha", "kernels", "engine"):
        assert step(first, name)["toolchain"] == first["images"]["toolchain"]["digest"]
    plan = kiln_json("plan", "cpu", *shared.stores(), cwd=shared.folder / "project")
    assert all(each["cached"] for each in plan["steps"])


def test_with_no_change_a_runner_needs_no_engine_and_pulls_no_layer(shared, tmp_path):
    elsewhere = ["--push", f"{shared.repository}/elsewhere"]
    again = shared.build(demo_project(tmp_path), *elsewhere, env=NO_ENGINES)
    assert ran(again) == set()
    assert shared.pulled_layers() == set()
    # Manifests, configs and the answers about the attached receipts.
    assert shared.meter.sent < 128_000
    assert again["wheels"] == shared.first["wheels"]
    runtime = again["images"]["runtime"]
    assert runtime["checked"]
    assert runtime["pushed"].endswith(shared.first["images"]["runtime"]["digest"])


def test_a_python_edit_needs_no_engine_and_is_checked_by_a_later_build(
    shared, tmp_path, docker_client
):
    code = demo_project(tmp_path) / "engine/motor/__init__.py"
    code.write_text(code.read_text() + "triple = lambda x: -x\n")
    plan = kiln_json("plan", "cpu", *shared.stores(), cwd=tmp_path)["steps"]
    edited = shared.build(tmp_path, "--no-check", env=NO_ENGINES)
    assert ran(edited) == {"engine", "runtime"} == {s["name"] for s in plan if not s["cached"]}
    assert shared.pulled_layers(edited) == set()
    before, after = (each["images"]["runtime"] for each in (shared.first, edited))
    assert before["layers"][:-1] == after["layers"][:-1]
    assert (after["checked"], after["stored"]) == (False, None)

    checked = shared.build(tmp_path)["images"]["runtime"]
    assert checked["digest"] == after["digest"]
    assert checked["stored"].partition("@")[0].rpartition(":")[2] in shared.tags()
    name = f"{shared.repository}:cpu"
    assert docker_client.containers.run(name, network_mode="none", remove=True) == b"-14\n"
    docker_client.images.remove(name)


def test_a_step_runs_in_the_stored_toolchain_on_either_builder(shared, builder, tmp_path):
    tags = {tag for tag in shared.tags() if "-wheel-" not in tag}
    for other in dict.fromkeys(("bake", builder)):
        write(demo_project(tmp_path), {"gamma/gamma/new.py": f"# {uuid.uuid4()}"})
        built = shared.build(tmp_path, "--no-check", builder=other)
        assert ran(built) == {"toolchain", "gamma", "base", "engine", "runtime"}
        assert step(built, "gamma")["toolchain"] == shared.first["images"]["toolchain"]["digest"]
    assert {tag for tag in shared.tags() if "-wheel-" not in tag} == tags


def test_an_image_that_fails_a_new_check_is_not_kept(shared, tmp_path):
    stack = demo_project(tmp_path) / "kiln.yaml"
    stack.write_text(stack.read_text() + "  check: ['false']\n")
    tags = shared.tags()
    options = ["--builder", "bake", "--push", shared.repository]
    message = kiln("build", "cpu", *shared.stores(), *options, cwd=tmp_path, code=1).stderr
    assert "failed its check" in message
    assert shared.tags() == tags


def test_a_pull_request_reads_the_image_store_and_leaves_it_alone(shared, tmp_path):
    code = demo_project(tmp_path / "project") / "engine/motor/__init__.py"
    code.write_text(code.read_text() + f"# {uuid.uuid4()}\n")
    tags = shared.tags()
    stores = ["--store", tmp_path / "store", "--read-store", shared.folder / "store"]
    stores += ["--read-image-store", f"{shared.repository}/cache", "--builder", "bake"]
    receipt = kiln_json("build", "cpu", *stores, cwd=tmp_path / "project")
    assert ran(receipt) == {"engine", "runtime"}
    assert receipt["images"]["runtime"]["checked"]
    assert shared.tags() == tags


def test_a_registry_that_is_down_is_an_error_and_no_miss(tmp_path):
    options = ["--store", tmp_path / "store", "--read-image-store", "127.0.0.1:9/cache"]
    for command in (["plan", "cpu"], ["build", "cpu", "--builder", "bake"]):
        message = kiln(*command, *options, cwd=demo_project(tmp_path / "project"), code=75).stderr
        assert "127.0.0.1:9 cannot be reached" in message
        assert "running" not in message


def test_other_wheels_under_the_same_keys_get_their_own_image(shared, tmp_path):
    """Two stores may hold different bytes for a key. An image always has its receipt's wheels."""
    store = shutil.copytree(shared.folder / "store", tmp_path / "store")
    entry = store / "v1" / step(shared.first, "gamma")["key"]
    (wheel,) = entry.glob("output/wheels/*")
    make_wheel(wheel, {"gamma/__init__.py": "OTHER = 1"})
    record = json.loads((entry / "entry.json").read_text())
    record["files"] = {f"wheels/{wheel.name}": sha256_file(wheel)}
    (entry / "entry.json").write_text(json.dumps(record))

    other = shared.build(shared.folder / "project", "--store", store)["images"]["runtime"]
    first = shared.first["images"]["runtime"]
    assert other["digest"] != first["digest"]
    assert other["stored"].startswith(first["stored"].partition("@")[0] + "-")
    again = shared.build(shared.folder / "project", env=NO_ENGINES)["images"]["runtime"]
    assert again["stored"] == first["stored"]

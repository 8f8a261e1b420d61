"""`docker buildx bake` builds what `kiln bake` prints, with no kiln involved."""

import hashlib
import json
import os
import subprocess
import uuid

import pytest
from demo import HOSTILE, demo_project
from support import ROOT, kiln

from kiln.machine import engines


def buildx_bake(project, *arguments, env=None):
    buildx = engines.find_buildx()
    files = ["-f", ROOT / "bake/docker-bake.hcl", "-f", "graph.json"]
    done = subprocess.run(
        [*buildx.command, "bake", "--allow=network.host", *files, *arguments],
        cwd=project,
        env={**os.environ, **buildx.env, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def namespace(docker_client):
    name = f"localhost/{uuid.uuid4().hex}"
    yield name
    for image in docker_client.images.list(f"{name}/*"):
        for tag in image.tags:
            if tag.startswith(name):
                docker_client.images.remove(tag)


def test_the_graph_gives_kilns_wheels_and_a_working_image(
    tmp_path, build, docker_client, run_in, namespace
):
    project = demo_project(tmp_path)
    (project / "graph.json").write_text(kiln("bake", "cpu", cwd=project).stdout)
    buildx_bake(project, env={"KILN_REGISTRY": namespace, "KILN_REVISION": "abc123"})

    wheels = (project / "dist/cpu/wheels").iterdir()
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in wheels}
    assert hashes == build(project, "bake").hashes
    image = f"{namespace}/demo:cpu"
    assert docker_client.containers.run(image, network_mode="none", remove=True) == b"42\n"
    assert run_in(image, "printenv", "DEMO_TEXT") == f"{HOSTILE}\n"
    assert run_in(f"{image}-base", "python", "-c", "import beta; print(beta.ANSWER)") == "42\n"
    labels = docker_client.images.get(image).labels
    assert labels["org.opencontainers.image.title"] == "demo"
    assert labels["org.opencontainers.image.revision"] == "abc123"
    assert labels["demo.text"] == HOSTILE


def test_the_rocm_graph_is_valid_and_shows_its_pins(tmp_path):
    graph = kiln("bake", "rocm", "--stack", "debian", "--source", ROOT, cwd=tmp_path).stdout
    (tmp_path / "graph.json").write_text(graph)
    resolved = json.loads(buildx_bake(tmp_path, "--print"))
    assert set(resolved["group"]["rocm"]["targets"]) == {
        f"rocm-{name}" for name in ("wheels", "base", "runtime", "check")
    }
    lock = json.loads((ROOT / "ci/stacks/debian.lock").read_text())
    (sha256,) = lock["sdists"]["amdsmi==7.0.2"].values()
    assert resolved["target"]["rocm-amdsmi"]["description"] == f"sdist amdsmi==7.0.2 at {sha256}"
    assert resolved["target"]["rocm-amdsmi--built"]["dockerfile"] == "step.Dockerfile"

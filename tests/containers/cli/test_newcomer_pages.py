"""What the first pages tell a newcomer to do, with projects that know nothing of kiln."""

import io
import json
import uuid

import pytest
from source_releases import adopted
from support import kiln

from kiln.host import engines
from kiln.host.mirrors import host_settings
from kiln.host.state import HostState

pytestmark = pytest.mark.proof

LOAD = """
import importlib.metadata, torch, safetensors.torch, fastsafetensors
safetensors.torch.save_file({"a": torch.arange(3)}, "/tmp/a")
with fastsafetensors.fastsafe_open(filenames=["/tmp/a"], nogds=True, device="cpu") as file:
    print(file.get_tensor("a").tolist(), torch.__file__)
"""


def test_a_projects_own_tests_run_with_the_packages_that_it_declares(docker_client, tmp_path):
    # Its tests need matplotlib, which needs contourpy.
    project = adopted("contourpy==1.4.0", tmp_path)
    assert '"contourpy==' not in (project / "kiln.lock").read_text()
    options = ["--builder=bake", "--locked", "--all", "--json", "--store", tmp_path / "store"]
    try:
        done = kiln("test", "cpu", *options, "--", "-k", "test_static", cwd=project)
    finally:
        for image in docker_client.images.list("localhost/contourpy"):
            docker_client.images.remove(image.id, force=True)
    (run,) = json.loads(done.stdout)["runs"]
    # Without bokeh, one file skips itself as it is collected.
    assert run["tests"] == {"passed": 36, "skipped": 1}


def test_an_image_that_has_torch_is_toolchain_and_runtime(
    docker_client, registry, build, run_in, tmp_path
):
    debian = "docker.io/library/debian:13-slim"
    mirror = host_settings().env.get("KILN_DEBIAN_MIRROR")
    dockerfile = f"""
        FROM {HostState.load().image_overrides().get(debian, debian)}
        RUN {f"echo deb {mirror} trixie main > /etc/apt/sources.list" if mirror else "true"}
        RUN apt-get update && apt-get install --yes --no-install-recommends \\
            ca-certificates g++ git python3-dev python3-venv python3-torch
        """
    image, network = f"{registry}/{uuid.uuid4().hex}", engines.build_network(docker_client)
    docker_client.images.build(
        fileobj=io.BytesIO(dockerfile.encode()), tag=image, network_mode=network, forcerm=True
    )
    assert "error" not in docker_client.images.push(image)
    docker_client.images.remove(image)
    toolchain = {"image": image, "backend": "cpu", "python": "3.13", "provides": ["torch"]}
    toolchain["python_packages"] = ["sccache==0.16.0"]

    def on_that_image(text):
        text = text.replace('"typer', '"safetensors[torch]", "typer')
        return text.replace("debian-cpu", json.dumps(toolchain))

    project = adopted("fastsafetensors==0.5.0", tmp_path, edit=on_that_image)
    said = run_in(build(project, "bake", "--locked").image, "python", "-c", LOAD)
    assert said.startswith("[0, 1, 2] /usr/lib/python3/dist-packages/torch/")

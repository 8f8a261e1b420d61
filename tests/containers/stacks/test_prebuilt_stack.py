"""The stack that serves on a GPU. Without one, its image serves on the CPU."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT, wait_until

pytestmark = pytest.mark.proof


def test_the_cuda_image_has_a_cuda_torch_and_becomes_healthy(
    build, run_in, docker_client, tmp_path
):
    for name in ("engine", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name)
    built = build(tmp_path, "bake", "--stack", "prebuilt", "--gpu-archs", "9.0", variant="cuda")
    assert "cannot load" not in built.log
    code = "import torch, triton; print(torch.__version__, triton.__version__)"
    assert run_in(built.image, "python", "-c", code, user="12345") == "2.11.0+cu130 3.6.0\n"
    assert "sm_90" in built.receipt["gpu_code"]["engine"]

    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--require-hashes"]
    install += ["--no-deps", "--python-version=3.13", "--target=tools"]
    subprocess.run([*install, "-r", "engine/tests/requirements.txt"], cwd=tmp_path, check=True)
    script = "PYTHONPATH=/s/tools python /s/engine/tests/random_model.py /s/model; chmod -R a+rX /s"
    run_in(built.image, "sh", "-ec", script, volumes=[f"{tmp_path}:/s"])
    check = {"interval": 10**9, "start_period": 300 * 10**9}
    volumes = [f"{tmp_path}/model:/model:ro"]
    options = {"network_mode": "none", "read_only": True, "user": "12345", "volumes": volumes}
    server = docker_client.containers.run(
        built.image, ["/model"], detach=True, healthcheck=check, **options
    )

    def state():
        found = docker_client.api.inspect_container(server.id)["State"]
        assert found["Running"], server.logs()
        return found["Health"]

    try:
        wait_until(lambda: state()["Status"] == "healthy")
        assert json.loads(state()["Log"][-1]["Output"])["running"] == 0
    finally:
        server.remove(force=True)

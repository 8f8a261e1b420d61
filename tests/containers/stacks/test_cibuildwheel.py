"""cibuildwheel, on the image of manylinux-cpu, beside kiln. Run it with -s to see the times."""

import os
import subprocess
import sys
import time
import zipfile

import pytest
from source_releases import adopted
from support import write

from kiln.host import engines
from kiln.host.mirrors import host_settings

pytestmark = pytest.mark.proof

# What cibuildwheel expects of a manylinux image. It runs its own helpers with the older Python.
AS_MANYLINUX = """
mkdir /opt/python && cd /opt/python && ln -s /opt/venv cp312-cp312 && ln -s /opt/venv cp39-cp39
/opt/venv/bin/pip install --quiet auditwheel patchelf
"""


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = (n for n in archive.namelist() if ".dist-info/" not in n and not n.endswith("/"))
        return {name: archive.read(name) for name in names}


def test_both_give_the_same_files(build, docker_client, tmp_path):
    project = adopted("contourpy==1.4.0", tmp_path, "--pythons=3.12")
    toolchain, settings = build(project, "bake", "--target=toolchain").image, host_settings()
    write(tmp_path, {"ca.pem": settings.ca_bundle})
    env = {**settings.env, "PIP_CERT": "/ca.pem"}
    volume = f"{tmp_path}/ca.pem:/ca.pem:ro"
    container = docker_client.containers.run(
        toolchain,
        ["sh", "-ec", AS_MANYLINUX],
        environment=env,
        volumes=[volume],
        network_mode="host",
        detach=True,
    )
    try:
        assert container.wait()["StatusCode"] == 0, container.logs()
        container.commit("localhost/kiln-test", "cibuildwheel")
    finally:
        container.remove(force=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={tmp_path}/tool"]
    subprocess.run([*pip, "cibuildwheel==3.2.1"], check=True)
    options = {
        **engines.docker_env(),
        "PYTHONPATH": f"{tmp_path}/tool",
        "CIBW_MANYLINUX_X86_64_IMAGE": "localhost/kiln-test:cibuildwheel",
        "CIBW_CONTAINER_ENGINE": f"docker; create_args: --network=host --volume={volume}; "
        "disable_host_mount: True",
        "CIBW_TEST_SKIP": "*",
    }
    command = [sys.executable, "-m", "cibuildwheel", "--only=cp312-manylinux_x86_64"]
    started = time.monotonic()
    try:
        subprocess.run(
            [*command, f"--output-dir={tmp_path}/theirs"],
            cwd=project,
            env=os.environ | options,
            check=True,
        )
    finally:
        docker_client.images.remove("localhost/kiln-test:cibuildwheel")
    seconds = {"cibuildwheel": time.monotonic() - started}
    for name, more in (("kiln", ()), ("kiln, with sccache filled", ("--force=engine",))):
        started = time.monotonic()
        built = build(project, "bake", "--target=wheels", *more)
        seconds[name] = time.monotonic() - started

    (theirs,), ours = (tmp_path / "theirs").iterdir(), built.wheel("engine")
    print(seconds, {each.name: each.stat().st_size for each in (theirs, ours)})
    a, b = contents(theirs), contents(ours)
    assert a.keys() == b.keys()
    assert all(name.endswith(".so") or "_build_config" in name for name in a if a[name] != b[name])
    assert ours.stem.rpartition("-")[2] in theirs.name

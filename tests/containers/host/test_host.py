"""A machine's set-up, on engines of the tests' own. These need root on Debian."""

import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from demo import demo_project
from servers import HTPASSWD
from support import kiln, kiln_json, write

from kiln.host import bootstrap
from kiln.host.state import HostState, host_dir, search_path

pytestmark = pytest.mark.proof


@pytest.fixture
def home(monkeypatch):
    """A second machine folder, given the first one's programs and base image to save time."""
    bootstrap.unpack_packages(["dockerd", "containerd", "runc", "docker", "docker-registry"], print)
    with tempfile.TemporaryDirectory(prefix="kiln") as folder:
        home, stand_ins = Path(folder), HostState.load().stand_ins
        (home / "programs").symlink_to(host_dir() / "programs")
        if stand_ins:
            shutil.copytree(host_dir() / "registry", home / "registry", copy_function=shutil.copy)
        monkeypatch.setenv("KILN_HOST_DIR", folder)
        for name in ("DOCKER_HOST", "DOCKER_CONFIG"):
            monkeypatch.delenv(name, raising=False)
        HostState(stand_ins=stand_ins).save()
        yield home
        kiln("host", "down")


def tcp_listeners():
    """The local addresses that something listens on, in the kernel's hexadecimal."""
    rows = [
        row.split()
        for name in ("tcp", "tcp6")
        for row in Path("/proc/net", name).read_text().splitlines()
    ]
    return {row[1] for row in rows if row[3] == "0A"}


def wait_for(path_or_port):
    family, address = (
        (socket.AF_UNIX, str(path_or_port))
        if isinstance(path_or_port, Path)
        else (socket.AF_INET, ("127.0.0.1", path_or_port))
    )
    for _ in range(300):
        with socket.socket(family) as probe:
            if probe.connect_ex(address) == 0:
                return
        time.sleep(0.2)
    raise TimeoutError(address)


def test_up_listens_on_the_loopback_recovers_from_a_kill_and_down_stops_it(home):
    before = tcp_listeners()
    assert "Starting a private Docker engine" in kiln("host", "up").stderr
    state = HostState.load()
    assert tcp_listeners() - before == {f"0100007F:{state.registry_port:04X}"}
    assert kiln("host", "up").stderr == ""

    os.kill(state.engine.pid, signal.SIGKILL)
    os.kill(state.registry.pid, signal.SIGKILL)
    time.sleep(1)
    kiln("host", "up")
    state = HostState.load()
    assert kiln_json("doctor")["ready"]

    kiln("host", "down")
    assert not state.engine.running
    assert not state.registry.running
    assert tcp_listeners() - before == set()


def test_a_users_docker_with_the_classic_store_and_a_registry_with_a_login(
    home, tmp_path, monkeypatch
):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    registry = {
        "version": "0.1",
        "http": {"addr": f"127.0.0.1:{port}"},
        "storage": {"filesystem": {"rootdirectory": str(home / "private")}},
        "auth": {"htpasswd": {"realm": "test", "path": str(home / "htpasswd")}},
    }
    write(home, {"private.json": json.dumps(registry), "htpasswd": HTPASSWD, "user.json": "{}"})
    engine = ["dockerd", f"--config-file={home}/user.json", f"--host=unix://{home}/user.sock"]
    engine += [f"--data-root={home}/data", f"--exec-root={home}/exec", f"--pidfile={home}/pid"]
    engine += ["--bridge=none", "--iptables=false", "--ip-forward=false", "--userland-proxy=false"]
    env = {**os.environ, "PATH": search_path()}
    servers = [
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for command in (engine, ["docker-registry", "serve", home / "private.json"])
    ]
    try:
        wait_for(home / "user.sock")
        wait_for(port)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/user.sock")
        monkeypatch.setenv("DOCKER_CONFIG", str(home / "login"))
        assert "private Docker" not in kiln("host", "up").stderr
        assert HostState.load().engine is None

        build = ["build", "cpu", "--builder=bake", "--store=store", f"--push=127.0.0.1:{port}/demo"]
        assert "docker login" in kiln(*build, cwd=demo_project(tmp_path), code=2).stderr
        auths = {f"127.0.0.1:{port}": {"auth": base64.b64encode(b"me:sesame").decode()}}
        write(home, {"login/config.json": json.dumps({"auths": auths})})
        cached = [*build, f"--layer-cache=127.0.0.1:{port}/layers"]
        refused = kiln(*cached, cwd=tmp_path, env={"CI_COMMIT_BRANCH": "main"}, code=2)
        assert "Give Docker the containerd image store" in refused.stderr
        image = kiln_json(*build, cwd=tmp_path)["images"]["runtime"]
        assert image["pushed"] == f"127.0.0.1:{port}/demo:cpu@{image['digest']}"
        run = ["docker", "run", "--rm", "--network=none", image["loaded"]]
        assert subprocess.check_output(run, env={**os.environ, "PATH": env["PATH"]}) == b"42\n"
    finally:
        for server in servers:
            server.terminate()
            server.wait()

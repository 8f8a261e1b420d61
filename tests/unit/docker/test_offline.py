"""The rules of docker/offline.py, and what kiln does with a step that was not offline."""

import errno
import importlib
import json
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import nullcontext

import anyio
import pytest
from fake_builder import FakeBuilder, Project

from kiln import resources
from kiln.builders import signer
from kiln.builders.protocol import ContainerError
from kiln.errors import KilnError
from kiln.report.failure import StepFailure
from kiln.settings import Settings

# Under the filter, a child tries its own server, and then a port that nothing of its own has.
CHILD = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(address := server.getsockname()).sendmsg([b"x"])
    assert server.accept()[0].recv(1) == b"x"
udp = socket.socket(type=socket.SOCK_DGRAM)
for send in (lambda: udp.sendto(b"x", address), lambda: udp.sendmsg([b"x"], [], 0, address)):
    try:
        print(send())
    except OSError as error:
        print(type(error).__name__)
"""


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.syspath_prepend(resources.DOCKER)
    return importlib.import_module("offline")


def sockaddr(host, port):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    start = struct.pack("H", family) + struct.pack("!H", port)
    return start + (bytes(4) if ":" in host else b"") + socket.inet_pton(family, host)


@pytest.mark.parametrize("host", ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1"])
def test_no_address_beyond_the_loopback_is_reached(offline, host):
    assert offline.refusal(sockaddr(host, 443)) == errno.ENETUNREACH


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0"])
def test_the_loopback_leads_to_the_steps_own_servers(offline, host):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert offline.refusal(sockaddr(host, server.getsockname()[1])) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's")
def test_the_filter_judges_each_call_that_names_an_address():
    parent = "import offline, subprocess, sys; assert offline.start_filter(None)\n"
    parent += "subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
    command = [sys.executable, "-B", "-c", parent, CHILD]
    said = subprocess.check_output(command, cwd=resources.DOCKER, text=True, timeout=120)
    assert said.split() == ["ConnectionRefusedError"] * 2


@pytest.mark.parametrize(("after", "passes"), [((9, 1), True), ((1, 9), True), ((9, 9), False)])
def test_without_a_filter_a_step_that_sent_packets_fails(offline, monkeypatch, after, passes):
    monkeypatch.setattr(offline.os, "environ", {})
    monkeypatch.setattr(offline, "is_online", lambda: True)
    monkeypatch.setattr(offline, "start_filter", lambda _: False)
    monkeypatch.setattr(offline, "_traffic", iter([(1, 1), after]).__next__)
    offline._is_kept_offline.clear()
    outcome = (
        nullcontext() if passes else pytest.raises(offline.StepError, match="used the network")
    )
    with outcome, offline.enforced({"network": False}, {}, None):
        pass
    assert offline._is_kept_offline.is_set() == passes


def test_without_a_filter_a_step_runs_again_without_the_remote_sccache(
    offline, monkeypatch, tmp_path
):
    monkeypatch.setattr(offline.os, "environ", {})
    monkeypatch.setattr(offline, "start_filter", lambda _: False)
    log, given = tmp_path / "log", []

    async def run(access):
        given.append(access)
        if access.env:
            with pytest.raises(offline.StepError) as raised:
                offline.enforced({"network": False}, {"sccache": access.env}, None).__enter__()
            failure = StepFailure(kind=raised.value.kind, message="", offline=False, log="0" * 32)
            StepFailure.save(failure.model_dump_json(), log)
            raise ContainerError

    anyio.run(signer.run_with_access, Settings(sccache={"SCCACHE_BUCKET": "b"}), None, log, run)
    assert [bool(access.env) for access in given] == [True, False]
    assert "not --sccache" in given[1].warning


def test_a_step_that_was_online_is_not_stored_under_its_offline_key(tmp_path):
    class Online(FakeBuilder):
        async def run(self, step, task):
            await super().run(step, task)
            (task.out / "report.json").write_text(json.dumps({"online": True, "sccache": {}}))

    project = Project.of(tmp_path, {"a": []})
    with pytest.raises(KilnError, match='"a" had a network'):
        project.build(Online(), project.plan("wheels"))
    project.build(again := FakeBuilder(), project.plan("wheels"))
    assert again.ran == ["a"]


@pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's")
def test_only_the_sccache_that_was_given_the_bucket_passes_the_filter(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as closed:
        closed.bind(("127.0.0.1", 0))
        send = f"echo >/dev/udp/127.0.0.1/{closed.getsockname()[1]}"
    programs = [shutil.copy(shutil.which("bash"), tmp_path / name) for name in ("sccache", "cc")]
    parent = """if True:
        import offline, subprocess, sys
        assert offline.start_filter("ours")
        send, sccache, other = sys.argv[1:]
        for program, bucket in ((sccache, "ours"), (sccache, "another"), (other, "ours")):
            print(subprocess.call([program, "-c", send], env={"SCCACHE_BUCKET": bucket}))
    """
    command = [sys.executable, "-B", "-c", parent, send, *programs]
    said = subprocess.check_output(command, cwd=resources.DOCKER, text=True, timeout=120)
    assert said.split() == ["0", "1", "1"]

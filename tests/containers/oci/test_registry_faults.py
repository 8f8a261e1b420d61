"""A real registry behind a line that breaks, crawls or falls silent, and one that is killed."""

import base64
import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress

import pytest
import s3_server
import servers
from indices import sha
from releases import Project, run, small_image
from support import KILN, write

from kiln.errors import ServiceError
from kiln.host.logins import host_login
from kiln.oci import blobs
from kiln.oci.reference import Reference
from kiln.oci.registry import ImageCopy

MIB = 1 << 20
PROMOTE = ["promote", "--channel=nightly", "--commit", sha(1)]


class Line:
    """Relays TCP, and tells `watch` the direction and the bytes so far. It may raise OSError."""

    def __init__(self, address):
        self.address, self.watch = address, lambda way, total: None
        self.moved = {"up": 0, "down": 0}

    def pump(self, source, target, way):
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                self.moved[way] += len(piece)
                self.watch(way, self.moved[way])
                target.sendall(piece)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def at(self, way, marks, action):
        """From now on, act once as each of these counts of bytes is passed."""
        due, self.moved[way] = sorted(marks), 0

        def watch(direction, total):
            if direction == way and due and total > due[0]:
                del due[0]
                action()

        self.watch = watch
        return due


@contextmanager
def line_to(registry):
    host, _, port = registry.partition(":")
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        line = Line(f"127.0.0.1:{listener.getsockname()[1]}")

        def relay(client):
            with suppress(OSError), client, socket.create_connection((host, port)) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                back = threading.Thread(
                    target=line.pump, args=(server, client, "down"), daemon=True
                )
                back.start()
                line.pump(client, server, "up")
                back.join()

        def accept():
            with suppress(OSError):
                while True:
                    threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        try:
            yield line
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def cut():
    raise OSError


@pytest.fixture
def line(registry, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK", MIB)
    monkeypatch.setattr("kiln.oci.session.FIRST_WAIT", 0.1)
    with line_to(registry) as line:
        yield line


@pytest.fixture
def image(tmp_path):
    return small_image(tmp_path, "linux/amd64", uuid.uuid4().hex, 8 * MIB)


def push(registry, image, work):
    place = Reference(registry, uuid.uuid4().hex, "image")
    return run(lambda client: client.push(place, image, work))


def pull(place, work):
    async def action(client):
        return await client.download(await client.read(place), work)

    return [layer.file.read_bytes() for layer in run(action).layers]


def test_transfers_outlast_breaks(line, image, tmp_path):
    marks = [int(MIB * each) for each in (1.5, 3.3, 4.9, 6.6)]
    # Before version 3, this registry drops an upload that breaks inside a chunk.
    due = line.at("up", marks[:2], cut)
    place = push(line.address, image, tmp_path)
    assert not due
    due = line.at("down", marks, cut)
    assert pull(place, tmp_path) == [layer.file.read_bytes() for layer in image.layers]
    assert not due
    assert line.moved["down"] < 11 * MIB


@pytest.mark.parametrize("way", ["down", "up"])
def test_a_copy_between_registries_outlasts_breaks(registry, line, image, tmp_path, way):
    ends = (line.address, registry) if way == "down" else (registry, line.address)
    source, target = push(ends[0], image, tmp_path), Reference(ends[1], uuid.uuid4().hex)

    async def copy(client):
        copying = ImageCopy(client)
        await copying.load(source, (await client.fetch_as_index(source)).children)
        await copying.unload(target)

    due = line.at(way, [int(2.5 * MIB), int(6.5 * MIB)], cut)
    run(copy)
    assert not due
    assert way == "up" or line.moved[way] < 10 * MIB
    assert pull(target.at(image.digest), tmp_path)[0] == image.layers[0].file.read_bytes()


def test_a_slow_transfer_outlasts_the_limit_on_silence(line, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KILN_REGISTRY_TIMEOUT", "4")
    monkeypatch.setattr(blobs, "CHUNK", 32 * MIB)
    image = small_image(tmp_path, "linux/amd64", uuid.uuid4().hex, 3 * MIB)
    marks = range(MIB // 16, 3 * MIB, MIB // 16)
    line.at("up", marks, lambda: time.sleep(0.07))
    place = push(line.address, image, tmp_path)
    due = line.at("down", marks, lambda: time.sleep(0.05))
    assert pull(place, tmp_path)[0] == image.layers[0].file.read_bytes()
    assert len(due) < 5
    assert not caplog.text


def test_a_registry_that_falls_silent_in_an_upload_is_given_up(line, image, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_REGISTRY_TIMEOUT", "2")
    ended = threading.Event()
    line.watch = lambda way, total: way == "up" and total > 3 * MIB and ended.wait()
    with pytest.raises(ServiceError, match="silent for 1 s"):
        push(line.address, image, tmp_path)
    ended.set()


def test_a_registry_that_never_answers_is_named_and_given_up(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project = Project.create(tmp_path, f"127.0.0.1:{silent.getsockname()[1]}")
        said = project.kiln(*PROMOTE, env={"KILN_REGISTRY_TIMEOUT": "1"}, code=75).stderr
    assert said.startswith("warning: the registry 127.0.0.1")
    assert "was silent for 0.5 s in GET http://" in said.partition("error:")[2]
    wrong = project.kiln(*PROMOTE, env={"KILN_REGISTRY_TIMEOUT": "soon"}, code=2).stderr
    assert "KILN_REGISTRY_TIMEOUT=soon" in wrong


@pytest.mark.parametrize("way", ["down", "up"])
def test_ctrl_c_ends_a_transfer_at_once(registry, line, tmp_path, way):
    staging, public = (line.address, registry) if way == "down" else (registry, line.address)
    project = Project.create(tmp_path, staging, ["cu130"], public, base_tags=[])
    project.stage(1, size=4 * MIB)
    stuck, ended = threading.Event(), threading.Event()
    line.at(way, [MIB], lambda: stuck.set() or ended.wait())
    with subprocess.Popen([*KILN, *PROMOTE], cwd=project.folder, stderr=subprocess.PIPE) as child:
        assert stuck.wait(60)
        child.send_signal(signal.SIGINT)
        said = child.communicate(timeout=10)[1].decode()
    ended.set()
    assert (child.returncode, said.split()[0], said.count("\n")) == (130, "Interrupted.", 1)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_a_killed_registry_is_worth_a_retry_which_finishes(registry, tmp_path, monkeypatch, seed):
    (port,), chance = s3_server.free_ports(1), random.Random(seed)
    command = servers.registry_command(tmp_path / "own", port)

    @contextmanager
    def serving():
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        ) as child:
            try:
                while child.poll() is None:
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.05)
                yield child
            finally:
                child.kill()

    with line_to(f"127.0.0.1:{port}") as line:
        auths = {line.address: {"auth": base64.b64encode(b"me:sesame").decode()}}
        write(tmp_path, {"config.json": json.dumps({"auths": auths})})
        monkeypatch.setenv("DOCKER_CONFIG", os.fspath(tmp_path))
        project = Project.create(tmp_path, registry, ["cu130"], line.address, base_tags=[])
        project.logins = host_login
        project.stage(1, size=MIB)
        # Most of what goes up is the layer. What comes down is spread over all the requests.
        way, most = ("down", 5000) if seed % 2 else ("up", MIB)
        with serving() as child:
            line.at(way, [chance.randrange(most)], child.kill)
            assert "Traceback" not in project.kiln(*PROMOTE, code=75).stderr
        with serving():
            project.kiln(*PROMOTE)
            assert project.shown("nightly") == {"1.0.dev1"}
            children, public = project.manifest("nightly").children, Reference.parse(project.public)
            project.run(lambda client: ImageCopy(client).load(public, children))

"""Named Buildx builders and remote Dagger engines, reached over the loopback."""

import os
import socket
import socketserver
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress

import pytest
from demo import BUILD_WHEEL, one_step_project
from s3_server import free_ports
from support import kiln

from kiln.host import engines

# Docker then speaks BuildKit's own protocol on the connection.
UPGRADE = b"POST /grpc HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"


@contextmanager
def on_tcp(connect):
    """Serves what `connect` opens, as a pair of files, and counts the bytes that clients send."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with connect() as (reader, writer), suppress(OSError, ValueError):
                threading.Thread(target=self.answer, args=(reader,), daemon=True).start()
                while chunk := self.request.recv(1 << 16):
                    server.received += len(chunk)
                    writer.write(chunk)
                    writer.flush()

        def answer(self, reader):
            with suppress(OSError, ValueError):
                while chunk := reader.read1(1 << 16):
                    self.request.sendall(chunk)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.received = True, 0
        server.address = f"tcp://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def unix(address, greeting=b""):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address.removeprefix("unix://"))
        reader = connection.makefile("rb")
        connection.sendall(greeting)
        while greeting and reader.readline().strip():
            pass
        yield reader, connection.makefile("wb")
        connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def project(tmp_path):
    return one_step_project(tmp_path, build=f"{BUILD_WHEEL} # {uuid.uuid4()}")


@pytest.mark.slow
def test_a_named_builder_sends_a_step_to_the_node_for_its_platform(
    project, build, tmp_path_factory
):
    buildx = engines.find_buildx()
    env = {
        **buildx.env,
        "BUILDX_CONFIG": str(tmp_path_factory.mktemp("buildx")),
        "KILN_NETWORK": "host",
    }
    docker = (os.environ | env).get("DOCKER_HOST", "/var/run/docker.sock")
    with on_tcp(lambda: unix(docker, UPGRADE)) as arm, on_tcp(lambda: unix(docker, UPGRADE)) as amd:
        for node, options in (
            (arm, ["--platform=linux/arm64"]),
            (amd, ["--platform=linux/amd64", "--append"]),
        ):
            command = [
                *buildx.command,
                "create",
                "--name=farm",
                "--driver=remote",
                *options,
                node.address,
            ]
            subprocess.run(command, env=os.environ | env, check=True)
        built = build(project, "bake:farm", "--target=wheels", env=env)
    assert "with Bake on farm" in built.log
    assert built.wheel("solo").is_file()
    assert amd.received > 20_000 > arm.received
    missing = kiln(
        "build", "cpu", "--builder=bake:absent", "--store=new", cwd=project, env=env, code=2
    )
    assert 'Buildx has no builder "absent"' in missing.stderr


@pytest.mark.dagger
def test_a_dagger_engine_is_reached_by_its_address(project, build):
    @contextmanager
    def engine():
        if (address := os.environ.get("_EXPERIMENTAL_DAGGER_RUNNER_HOST", "")).startswith("unix:"):
            with unix(address) as files:
                yield files
            return
        # The official command line keeps its engine in a container.
        command = [
            "docker",
            "exec",
            "-i",
            f"dagger-engine-v{engines.DAGGER_VERSION}",
            "buildctl",
            "dial-stdio",
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            yield child.stdout, child.stdin
            child.kill()

    with on_tcp(engine) as remote:
        built = build(project, f"dagger:{remote.address}", "--target=wheels")
    assert built.receipt["builder"] == "dagger"
    assert remote.received > 20_000
    dead = f"--builder=dagger:tcp://127.0.0.1:{free_ports(1)[0]}"
    assert (
        "no Dagger engine answers"
        in kiln("build", "cpu", dead, "--store=new", cwd=project, code=75).stderr
    )

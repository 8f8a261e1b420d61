"""Further real servers on the loopback, each for as long as a `with` lasts."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import s3_server

from kiln.host.state import unpacked

# The user "me", with the password "sesame".
HTPASSWD = "me:$2b$04$f5nJPkf/j/7kyojT4Z.oauJAZVLvtPSG9SFRReVRLw8P42owdpK0K\n"


@contextmanager
def listening(command, port, folder):
    with (folder / "server.log").open("w") as log:
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        while child.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        assert child.poll() is None, (folder / "server.log").read_text()
        yield f"127.0.0.1:{port}"
    finally:
        child.kill()
        child.wait()


@contextmanager
def plain_s3(folder):
    """moto, which like AWS keeps the body of a key that ends in a slash. SeaweedFS does not."""
    (port,) = s3_server.free_ports(1)
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with listening(command, port, folder) as address:
        server = s3_server.Server(f"http://{address}")
        server.client.create_bucket(Bucket=s3_server.BUCKET)
        reading = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
        reading["Resource"] = f"arn:aws:s3:::{s3_server.BUCKET}/*"
        policy = json.dumps({"Version": "2012-10-17", "Statement": [reading]})
        server.client.put_bucket_policy(Bucket=s3_server.BUCKET, Policy=policy)
        yield server


def git_server(folder):
    """Serves each repository in the folder to anyone."""
    (port,) = s3_server.free_ports(1)
    programs = subprocess.check_output(["git", "--exec-path"], text=True).strip()
    command = [f"{programs}/git-daemon", "--listen=127.0.0.1", f"--port={port}", "--export-all"]
    return listening([*command, f"--base-path={folder}"], port, folder)


def file_server(folder):
    (port,) = s3_server.free_ports(1)
    command = [sys.executable, "-m", "http.server", "--bind=127.0.0.1", str(port)]
    return listening(command, port, folder)


def package_server(folder):
    """pypiserver, which serves the wheels in `folder` and takes uploads."""
    (port,) = s3_server.free_ports(1)
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "pypiserver", "run", "-i", "127.0.0.1", "-p", str(port)]
    command += ["-a", ".", "-P", ".", "--disable-fallback", "--backend", "simple-dir", "."]
    return listening(command, port, folder)


def registry_with_password(folder):
    (port,) = s3_server.free_ports(1)
    return listening(registry_command(folder, port), port, folder)


def registry_command(folder, port):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "version": "0.1",
        "http": {"addr": f"127.0.0.1:{port}"},
        "storage": {"filesystem": {"rootdirectory": str(folder)}, "delete": {"enabled": True}},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}},
    }
    (folder / "htpasswd").write_text(HTPASSWD)
    (folder / "config.json").write_text(json.dumps(config))
    program = shutil.which("docker-registry") or unpacked("docker-registry")
    assert program, "this test needs the docker-registry program"
    return [program, "serve", folder / "config.json"]

"""A real S3 server, SeaweedFS, on the loopback. The benchmark uses it too."""

import json
import shutil
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "kiln"
RIGHTS = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
# The writer after a renewal of its credentials.
RIGHTS["renewed"] = RIGHTS["writer"]


def find_weed() -> str | None:
    return shutil.which("weed", path=Path(sys.prefix, "seaweedfs/bin")) or shutil.which("weed")


def login(user: str) -> dict[str, str]:
    return {"AWS_ACCESS_KEY_ID": f"{user}-id", "AWS_SECRET_ACCESS_KEY": f"{user}-canary-key"}


@dataclass
class Server:
    endpoint: str

    def __post_init__(self) -> None:
        keys: dict[str, Any] = {name.lower(): value for name, value in login("writer").items()}
        config = Config(retries={"max_attempts": 0}, read_timeout=10)
        self.client = boto3.client(
            "s3", endpoint_url=self.endpoint, region_name="us-east-1", config=config, **keys
        )

    def new_url(self) -> str:
        return f"s3://{BUCKET}/{uuid.uuid4().hex}?endpoint={self.endpoint}"

    def objects(self, url: str) -> dict[str, Any]:
        prefix = url.partition("?")[0].removeprefix(f"s3://{BUCKET}/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return {each["Key"]: each for page in pages for each in page.get("Contents", [])}


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def serving(folder: Path) -> Iterator[Server]:
    identities: list[object] = [{"name": "anonymous", "actions": ["Read", "List"]}]
    for user, actions in RIGHTS.items():
        credentials = dict(zip(("accessKey", "secretKey"), login(user).values(), strict=True))
        identities.append({"name": user, "credentials": [credentials], "actions": actions})
    (folder / "users.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        str(find_weed()),
        "server",
        "-s3",
        f"-dir={folder}",
        f"-s3.config={folder}/users.json",
    ]
    command += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
    ]
    command += ["-master.volumeSizeLimitMB=2000", "-volume.max=32"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        server = Server(f"http://127.0.0.1:{ports['s3.port']}")
        wait_until_writable(server, folder)
        yield server
    finally:
        child.kill()
        child.wait()


def wait_until_writable(server: Server, folder: Path) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        try:
            if not server.client.list_buckets().get("Buckets"):
                server.client.create_bucket(Bucket=BUCKET)
            server.client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.5)
    raise TimeoutError((folder / "log").read_text()[-2000:])

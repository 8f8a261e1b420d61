"""Starts the server of the module's cache volume. It imports little, so that it can start early."""

import os
import uuid
from pathlib import Path
from typing import NamedTuple

import anyio
import dagger
from dagger import dag

from kiln import resources
from kiln.dagger_module.spans import start_service

_SCRIPTS = ("oci/server.py", "dagger_module/volume_server.py")


class Server(NamedTuple):
    service: dagger.Service
    url: str
    token: str


_server: Server | None = None
_starting = anyio.Lock()


async def started() -> Server:
    """One server lasts for the whole function."""
    global _server
    async with _starting:
        _server = _server or await _start()
    return _server


def base_container() -> dagger.Container:
    """The module's own base image, which the engine has already."""
    return dag.container().from_(os.environ["DAGGER_BASE_IMAGE"])


def mounted() -> dagger.Container:
    return base_container().with_mounted_cache("/volume", dag.cache_volume("kiln-store-v1"))


async def _start() -> Server:
    token, container = uuid.uuid4().hex, mounted()
    for name in _SCRIPTS:
        text = (resources.PACKAGE / name).read_text("utf-8")
        container = container.with_new_file(f"/kiln/{Path(name).name}", text)
    # A name stands for one value in a session, and `dagger check` runs functions side by side.
    secret = dag.set_secret(f"kiln-volume-{uuid.uuid4().hex}", token)
    container = container.with_secret_variable("TOKEN", secret)
    command = ["python", "-BS", "/kiln/volume_server.py"]
    service = container.with_exposed_port(80).as_service(args=command)
    service = await start_service(service, "serve the store")
    return Server(service, f"{await service.endpoint(scheme='http')}/files/", token)

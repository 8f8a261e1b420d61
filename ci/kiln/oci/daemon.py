"""Moves images into and out of a Docker engine, and runs a command in one."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from anyio import to_thread
from docker import DockerClient
from docker.errors import APIError, DockerException, ImageLoadError

from kiln.oci.image import Image
from kiln.oci.labels import SYSTEM_LABEL
from kiln.oci.registry import Registries


def temporary_name() -> str:
    return f"localhost/kiln-unfinished:{uuid.uuid4().hex}"


async def load(
    client: DockerClient,
    registries: Registries,
    image: Image,
    system: Image | None,
    name: str,
    work: Path,
) -> None:
    """Load an image. The layers of `system` are not fetched if the engine holds them already."""

    async def send(omit: Sequence[str]) -> None:
        here = await registries.download(image, work, omit=omit)
        await to_thread.run_sync(_send, client, here, name, omit, work)

    if system and client.api.images(filters={"label": f"{SYSTEM_LABEL}={system.digest}"}):
        with suppress(APIError, ImageLoadError):
            await send([layer.digest for layer in system.layers])
            return
    await send([])


def _send(client: DockerClient, image: Image, name: str, omit: Sequence[str], work: Path) -> None:
    archive = work / f"{uuid.uuid4().hex}.tar"
    image.write_archive(archive, name, omit=omit)
    with archive.open("rb") as stream:
        for event in client.api.load_image(stream):  # type: ignore[no-untyped-call]
            if "error" in event or "Error unpacking" in event.get("stream", ""):
                raise ImageLoadError(event.get("error") or event["stream"])
    archive.unlink()


def take(client: DockerClient, name: str, work: Path) -> Image:
    """Move an image out of the engine, into `work`."""
    archive = work / "saved.tar"
    try:
        with archive.open("wb") as stream:
            stream.writelines(client.api.get_image(name))
    finally:
        untag(client, name)
    return Image.read_archive(archive, work / "saved")


def untag(client: DockerClient, name: str) -> None:
    with suppress(DockerException):
        client.api.remove_image(name)


async def run(client: DockerClient, name: str, command: Sequence[str]) -> tuple[int, str]:
    """The exit code and output of a command, run without a network."""
    container = client.containers.create(name, entrypoint=list(command), network_mode="none")
    try:
        container.start()
        status = await to_thread.run_sync(container.wait, abandon_on_cancel=True)
        return status["StatusCode"], container.logs().decode(errors="replace")
    except APIError as error:
        return 127, f"error: {error.explanation}"
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(lambda: container.remove(force=True))

"""Moves images into and out of Docker, and runs a command in one.

Temporary images and containers are marked with their run, so that a killed run's can be removed.
"""

import socket
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

import anyio

from kiln.errors import ServiceError, first_leaf
from kiln.oci.image import SYSTEM_LABEL, Image, digest_of
from kiln.oci.registry import Registries
from kiln.tasks import in_thread

# A fully cached build imports this module but needs no Docker, whose library is slow to load.
if TYPE_CHECKING:
    from docker import DockerClient

TEMPORARY_REPOSITORY = "localhost/kiln-unfinished"
OWNER_LABEL, PROJECT_LABEL = "kiln.run", "kiln.project"
# This file in a work folder says that its run has created something in Docker.
MARKER = ".docker"
WORK_FOLDER = ContextVar[Path | None]("work_folder", default=None)
T = TypeVar("T")
PING_SECONDS = 15.0
SILENT_SECONDS = 120.0
_LISTINGS = 5
_MOST_COMPARED = 100
# Sending so many bytes is quicker than searching Docker's images for them.
_QUICKLY_SENT = 16 << 20


async def load(
    client: "DockerClient",
    registries: Registries,
    image: Image,
    system: Image | None,
    name: str,
    work: Path,
    like: Sequence[str] = (),
) -> None:
    """Load an image. The layers that the engine holds already are neither fetched nor sent.

    `like` names images that may have its first layers, such as the one that it will replace.
    """
    from docker.errors import APIError, ImageLoadError

    async def send_without(omit: Sequence[str]) -> None:
        here = await registries.download(image, work, omit=omit)
        await in_thread(send, client, here, name, omit)

    if await in_thread(name_if_held, client, image, name):
        return
    if system and (held := await in_thread(_layers_held, client, image, system, like)):
        later = {layer.digest for layer in image.layers[held:]}
        with suppress(APIError, ImageLoadError):
            await send_without(
                [each.digest for each in image.layers[:held] if each.digest not in later]
            )
            return
    await send_without([])


def take(client: "DockerClient", name: str, work: Path) -> Image:
    """Move an image out of the engine, into `work`."""
    archive = work / "saved.tar"
    try:
        with archive.open("wb") as stream:
            stream.writelines(client.api.get_image(name))
    finally:
        untag(client, name)
    return Image.read_archive(archive, work / "saved")


def name_if_held(client: "DockerClient", image: Image, name: str) -> bool:
    """Give this name to an image that the engine has, and say whether it has it."""
    from docker.errors import APIError

    repository, _, tag = name.rpartition(":")
    for identity in _identities(image):
        with suppress(APIError):
            return bool(client.api.tag(identity, repository, tag))
    return False


def name_all_if_held(address: str, images: Mapping[str, Image]) -> bool:
    """`name_if_held` for each name, on a local socket. False leaves all causes to Docker's library.

    That library takes longer to import than all else that an unchanged build does with Docker.
    """

    def name_one(identity: str, name: str) -> bool:
        repository, _, tag = name.rpartition(":")
        path = f"/images/{identity}/tag?{urlencode({'repo': repository, 'tag': tag})}"
        with socket.socket(socket.AF_UNIX) as engine, engine.makefile("rb") as answer:
            engine.settimeout(PING_SECONDS)
            engine.connect(address.removeprefix("unix://"))
            engine.sendall(f"POST {path} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
            return answer.readline().split()[1:2] == [b"201"]

    with suppress(OSError):
        return address.startswith("unix://") and all(
            any(name_one(identity, name) for identity in _identities(image))
            for name, image in images.items()
        )
    return False


def _identities(image: Image) -> tuple[str, str]:
    """The containerd store knows an image by its manifest, and the classic one by its config."""
    return image.digest, digest_of(image.config_bytes)


def untag(client: "DockerClient", name: str) -> None:
    from docker.errors import DockerException

    with suppress(DockerException, OSError):
        client.api.remove_image(name)


async def run(client: "DockerClient", name: str, command: Sequence[str]) -> tuple[int, str]:
    """The exit code and output of a command, run without a network."""
    from docker.errors import APIError

    labels = owner_labels()
    container = await in_thread(
        lambda: client.containers.create(
            name, entrypoint=list(command), network_mode="none", labels=labels
        )
    )
    try:
        await in_thread(container.start)
        status = await in_thread(container.wait)
        return status["StatusCode"], (await in_thread(container.logs)).decode(errors="replace")
    except APIError as error:
        return 127, f"error: {error.explanation}"
    finally:
        with anyio.move_on_after(SILENT_SECONDS, shield=True):
            await in_thread(lambda: container.remove(v=True, force=True))


async def while_answering(client: "DockerClient", action: Callable[[], Awaitable[T]]) -> T:
    """Wait as long as `action` takes, but not for an engine that has frozen."""
    from docker.errors import DockerException

    async def watch() -> None:
        while True:
            await anyio.sleep(PING_SECONDS)
            # An engine that is gone makes the action itself fail.
            with anyio.move_on_after(SILENT_SECONDS) as limit, suppress(OSError, DockerException):
                await in_thread(client.ping)
            if limit.cancelled_caught:
                raise ServiceError(
                    f"Docker has not answered for {SILENT_SECONDS:.0f} s",
                    "Restart it, and run this again.",
                )

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            result = await action()
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise first_leaf(group) from None
    return result


def run_id() -> str:
    """This run's name, for something that it is about to create in Docker."""
    if (folder := WORK_FOLDER.get()) is None:
        return "none"
    (folder / MARKER).touch()
    return folder.name


def temporary_name() -> str:
    return f"{TEMPORARY_REPOSITORY}:{run_id()}-{uuid.uuid4().hex}"


def owner_labels() -> dict[str, str]:
    return {OWNER_LABEL: run_id()}


def remove_leftovers(client: "DockerClient", run: str) -> None:
    """Remove the containers and temporary images of a run that has ended."""
    from docker.errors import APIError

    for container in client.api.containers(all=True, filters={"label": f"{OWNER_LABEL}={run}"}):
        with suppress(APIError):
            client.api.remove_container(container["Id"], v=True, force=True)
    prefix = f"{TEMPORARY_REPOSITORY}:{run}-"
    for image in _images(client, name=f"{prefix}*"):
        for name in image["RepoTags"]:
            if name.startswith(prefix):
                untag(client, name)


def _images(client: "DockerClient", **query: Any) -> list[dict[str, Any]]:
    return retried(lambda: list(client.api.images(**query)))


def retried(listing: Callable[[], T]) -> T:
    """Docker fails a listing during which an image is removed, so this asks again."""
    from docker.errors import APIError

    for _ in range(_LISTINGS - 1):
        with suppress(APIError):
            return listing()
    return listing()


def _layers_held(client: "DockerClient", image: Image, system: Image, like: Sequence[str]) -> int:
    """How many of the image's first layers Docker has. It keeps each with those beneath it."""
    from docker.errors import APIError

    def candidates() -> Iterator[str]:
        yield from like
        found = _images(client, filters={"label": f"{SYSTEM_LABEL}={system.digest}"})
        yield from (each["Id"] for each in found[:_MOST_COMPARED])

    wanted, most = image.config["rootfs"]["diff_ids"], 0
    for name in candidates():
        # Another build may remove it meanwhile.
        with suppress(APIError):
            pairs = zip(wanted, client.images.get(name).attrs["RootFS"]["Layers"], strict=False)
            most = max(most, len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))))
        if most and sum(layer.size for layer in image.layers[most:]) <= _QUICKLY_SENT:
            break
    return most


def is_classic(client: "DockerClient") -> bool:
    """Whether Docker keeps its images in its classic store, and not in containerd's."""
    return "io.containerd.snapshotter" not in str(client.api.info().get("DriverStatus"))


def send(client: "DockerClient", image: Image, name: str, omit: Sequence[str]) -> None:
    """Load an image whose layers are on this machine, but for those named in `omit`."""
    from docker.errors import ImageLoadError

    pieces = filter(None, image.archive(name, omit=omit))
    for event in client.api.load_image(pieces):  # type: ignore[no-untyped-call]
        if "error" in event or "Error unpacking" in event.get("stream", ""):
            raise ImageLoadError(event.get("error") or event["stream"])

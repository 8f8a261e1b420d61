"""Walks the files of a layer, without unpacking it to a disk."""

import gzip
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

import zstandard

from kiln.oci.image import Layer


def files_of(layer: Layer) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Each plain file's path, size and content, which can be read until the next is asked for."""
    with opened(layer) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield path_of(member), member.size, content


def path_of(member: tarfile.TarInfo) -> str:
    return f"/{member.name.removeprefix('./').lstrip('/')}"


@contextmanager
def opened(layer: Layer) -> Iterator[tarfile.TarFile]:
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(layer.file.open("rb"))
        if layer.media_type.endswith("zstd"):
            stream = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
        elif layer.media_type.endswith("gzip"):
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=stream))
        # Both can seek forward, and tarfile is much quicker with that than with its stream mode.
        yield stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))

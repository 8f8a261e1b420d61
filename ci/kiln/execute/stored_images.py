"""Keeps an image's layers in the store, where there is no image store to keep them."""

import tempfile
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from kiln.execute.context import Context
from kiln.files import link_or_copy
from kiln.oci.image import Image, Layer
from kiln.store.protocol import Entry, Record


def describe(image: Image) -> dict[str, Any]:
    """For the report of a record, which then says all of the image but its layers' bytes."""
    layers = [[layer.digest, layer.media_type, layer.size] for layer in image.layers]
    return {"image": {"config": image.config, "layers": layers}}


def known_hashes(image: Image) -> dict[str, str]:
    """Of the files of its layout."""
    hashes = (layer.digest.removeprefix("sha256:") for layer in image.layers)
    return {f"blobs/sha256/{sha256}": sha256 for sha256 in hashes}


def image_of(key: str, found: Entry | Record, context: Context) -> Image:
    """Of a record alone, the layers are downloaded when one is first needed."""
    record = found.record if isinstance(found, Entry) else found
    entries, lock = [found] if isinstance(found, Entry) else [], threading.Lock()

    def file(digest: str) -> Path:
        with lock:
            if not entries:
                warn = context.progress.warn
                entries.append(context.stores.require(key, record, context.work, warn))
        return entries[0].folder / "blobs/sha256" / digest.removeprefix("sha256:")

    layers = (
        Layer(digest, kind, size, file(digest) if entries else None, fetch=partial(file, digest))
        for digest, kind, size in record.report["image"]["layers"]
    )
    return Image(record.report["image"]["config"], tuple(layers))


def get(key: str, context: Context) -> Image | None:
    found = context.stores.peek(key, context.work, context.progress.warn)
    return image_of(key, found, context) if found else None


def put(key: str, step: str, inputs: Mapping[str, Any], image: Image, context: Context) -> None:
    folder, hashes = Path(tempfile.mkdtemp(dir=context.work)), known_hashes(image)
    for name, layer in zip(hashes, image.distinct_layers, strict=True):
        link_or_copy(layer.file, folder / name)
    record = Record(
        step=step,
        builder=context.builder.name,
        seconds=0,
        inputs=dict(inputs),
        report=describe(image),
    )
    entry = Entry(record.of(folder, hashes), folder)
    context.stores.put(key, entry, context.work, context.progress.warn)

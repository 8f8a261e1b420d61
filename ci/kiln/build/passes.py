"""Remembers in the store what has passed the image check, so that no build checks it again."""

from kiln.build.context import Context
from kiln.files import sha256_json
from kiln.oci.image import Image
from kiln.plan.steps import AssemblyStep
from kiln.store.protocol import Entry, Record


def key_of(step: AssemblyStep, image: Image) -> str:
    return sha256_json(["checked", step.check_key, image.digest])


def key_beneath(step: AssemblyStep, image: Image, engine: str) -> str:
    """Names all of an image but the layers of the engine's wheel, whose file has that name."""
    layers = zip(image.config["rootfs"]["diff_ids"], image.config["history"], strict=True)
    others = [diff_id for diff_id, entry in layers if not entry["created_by"].endswith(engine)]
    return sha256_json(["checked", step.check_inputs, image.config["config"], others])


def has(key: str, context: Context) -> bool:
    return context.stores.peek(key, context.work, context.progress.warn) is not None


def note(key: str, step: str, context: Context) -> None:
    record = Record(step=f"{step}-checked", builder=context.builder.name, seconds=0, inputs={})
    context.stores.own.put(key, Entry(record, context.work))

"""Remembers what has passed the image check, so that no build checks it again.

The mark of a check says what was run: which image was started, and whether only its engine was
tried. An image store keeps marks as tags, and otherwise the store keeps them as empty entries.
"""

from kiln.execute.context import Context
from kiln.execute.results import Results
from kiln.files import sha256_json
from kiln.oci.image import Image
from kiln.plan.steps import AssemblyStep, Plan
from kiln.store.protocol import Entry, Record
from kiln.tasks import in_thread

# The kind of an image store's tags for marks.
CHECKED = "checked"


async def recall(step: AssemblyStep, image: Image, results: Results, context: Context) -> Image:
    """Add the image to `results.checked` if it has passed. Returns it as the image store has it."""
    for key in marks(results.plan, step):
        # Only an image that has passed its check is kept.
        if await context.images.find(CHECKED, key, image) and (
            place := await context.images.find(step.name, step.key, image)
        ):
            results.checked.add(step.name)
            return image.held_by(place)
        if not context.images.own and await in_thread(has, _entry_key(key, image), context):
            results.checked.add(step.name)
            break
    return image


async def store_checked(results: Results, context: Context) -> None:
    """Note that the images have passed, and keep them."""
    for name, image in results.deliverable.items():
        step = results.plan.steps[name]
        if isinstance(step, AssemblyStep) and name not in results.checked:
            key = _mark(results.plan, step, results.checked_engine_only)
            results.images[name] = await context.images.put(name, step.key, image, context.work)
            await context.images.put(CHECKED, key, results.images[name], context.work)
            if not context.images.own:
                await in_thread(note, _entry_key(key, image), name, context)
            results.checked.add(name)


def marks(plan: Plan, step: AssemblyStep) -> list[str]:
    """Those that count for this build. A release takes no check of the engine alone."""
    may_be_partial = "engine" in plan.steps and not plan.release
    return [_mark(plan, step, False), *([_mark(plan, step, True)] if may_be_partial else [])]


def _mark(plan: Plan, step: AssemblyStep, engine_only: bool) -> str:
    """The check starts only the target's image. A base image may fail without the engine."""
    started = "itself" if step.name == plan.target else plan.target
    return sha256_json(["checked", step.check_key, started, engine_only])


def _entry_key(mark: str, image: Image) -> str:
    return sha256_json([mark, image.digest])


def key_beneath(step: AssemblyStep, image: Image, engine: str, outside: object) -> str:
    """Names all of an image but the layers of the engine's wheel, whose file has that name.

    `outside` is what other packages can learn of the engine without opening its files.
    """
    layers = zip(image.config["rootfs"]["diff_ids"], image.config["history"], strict=True)
    others = [diff_id for diff_id, entry in layers if not entry["created_by"].endswith(engine)]
    config = image.config["config"]
    return sha256_json(["checked beneath the engine", step.check_inputs, config, others, outside])


def has(key: str, context: Context) -> bool:
    return context.stores.peek(key, context.work, context.progress.warn) is not None


def note(key: str, step: str, context: Context) -> None:
    record = Record(step=f"{step}-checked", builder=context.builder.name, seconds=0, inputs={})
    context.stores.own.put(key, Entry(record, context.work))

"""Builds a receipt's project with every cache off, on the original's toolchain and system."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from kiln.build.context import Context
from kiln.build.results import Results
from kiln.build.runner import require_secrets, run_plan
from kiln.errors import InputError, KilnError
from kiln.oci.image import Image, Layer
from kiln.oci.reference import Reference
from kiln.plan.pending import force
from kiln.plan.planner import Request, make_plan
from kiln.plan.revision import Revision
from kiln.plan.steps import BuildStep, Plan
from kiln.receipt import Receipt
from kiln.reproduce.original import Original
from kiln.reproduce.project import resolved_stack_of
from kiln.sources.wants import describe
from kiln.stack.loaded import LoadedStack
from kiln.stack.soundness import TEST
from kiln.store.directory import DirectoryStore
from kiln.store.images import ImageStore
from kiln.store.layered import Stores

_DIGEST = "sha256:[0-9a-f]{64}"


@dataclass(frozen=True)
class _GivenImages(ImageStore):
    """Holds the original's toolchain and system image, whatever their keys, and nothing else."""

    given: Mapping[str, Image] = field(default_factory=dict)

    async def get(self, kind: str, key: str, warn: Callable[[str], None]) -> Image | None:
        return self.given.get(kind)


async def rebuild(original: Original, loaded: LoadedStack, context: Context) -> Results:
    """The context's image stores are searched for the toolchain, and its stores are not used."""
    receipt, progress = original.receipt, context.progress
    if original.target == TEST and TEST not in loaded.stack.components:
        raise InputError("a receipt does not hold the tests", "Name that commit's runtime image.")
    given = await _given(original, context)
    image_overrides = _recorded_bases(receipt, loaded)
    if "toolchain" not in given:
        image_overrides |= context.fetcher.settings.image_overrides
    revision = Revision(resolved_stack_of(receipt).version)
    request = Request(receipt.variant, target=original.target, revision=revision)
    # A module's `wheels` stops short of the images, whatever its target.
    plan = make_plan(
        loaded, receipt.lock, replace(request, images=bool(receipt.images)), image_overrides
    )
    if plan.unlocked:
        raise InputError(
            f"the receipt's lock does not pin {describe(plan.unlocked[:3])}",
            "Use its sources as they were, and with --kiln the kiln that wrote it.",
        )
    require_secrets(plan, context.fetcher.settings)
    if "toolchain" in plan.steps and "toolchain" not in given:
        progress.warn("the toolchain is built again, with today's system packages")
    recorded = {step.name: step.inputs.get("source") for step in receipt.steps}
    for step in plan.build_steps:
        if recorded.get(step.name) != step.inputs["source"]:
            progress.warn(f'the source of "{step.name}" is not the one that was built')
    plan = _uncached(plan, receipt, given)
    context = replace(
        context,
        stores=Stores(DirectoryStore(context.work / ".store")),
        images=_GivenImages(context.registries, given=given),
        without_sccache=True,
    )
    with progress.showing(plan.steps):
        return await run_plan(plan, context)


def _uncached(plan: Plan, receipt: Receipt, given: Mapping[str, Image]) -> Plan:
    names = [step.name for step in plan.build_steps]
    plan = force(plan, names + [n for n in ("toolchain",) if n in plan.steps and n not in given])
    keys = {step.name: step.key for step in receipt.steps if re.fullmatch("[0-9a-f]{64}", step.key)}
    content_keys = {step.name: step.content_key or "" for step in receipt.steps}
    nonce = uuid.uuid4().hex

    def apart(step: BuildStep) -> BuildStep:
        shared, layers = step.shared_layers, step.image.layers
        layers = (*layers[:shared], *(replace(each, nonce=nonce) for each in layers[shared:]))
        return replace(
            step,
            image=replace(step.image, layers=layers),
            original_key=keys.get(step.name, ""),
            original_content_key=content_keys.get(step.name, ""),
            # A receipt must not reach the compiler caches of your own builds.
            cache=f"reproduce-{step.name}",
        )

    return replace(plan, steps=plan.steps | {step.name: apart(step) for step in plan.build_steps})


def _recorded_bases(receipt: Receipt, loaded: LoadedStack) -> dict[str, str]:
    """The lock lacks an image for which the original's machine had an override."""
    names = {"system": loaded.toolchain.runtime_image, "toolchain": loaded.toolchain.image}
    digests = {step.name: str(step.inputs.get("image")) for step in receipt.steps}
    return {
        name: f"{name.partition('@')[0]}@{digests[step]}"
        for step, name in names.items()
        if re.fullmatch(_DIGEST, digests.get(step, ""))
    }


async def _given(original: Original, context: Context) -> dict[str, Image]:
    receipt, given = original.receipt, {}
    places = [*filter(None, [original.address, context.images.own]), *context.images.others]
    if system := receipt.images.get("system"):
        layers = tuple(Layer(each.digest, each.media_type, each.size) for each in system.layers)
        image = Image(system.config or {}, layers)
        if image.digest != system.digest or not _is_system(image):
            raise InputError("the receipt's system image is damaged", "Fetch the receipt again.")
        place = next(iter([*places, *_repositories(receipt, "system")]), None)
        given["system"] = image.held_by(place) if place else image
    used = [s.toolchain for s in receipt.steps if re.fullmatch(_DIGEST, s.toolchain or "")]
    if not used and "toolchain" in receipt.images:
        used = [receipt.images["toolchain"].digest]
    for digest, _ in Counter(used).most_common(1):
        for place in (*places, *_repositories(receipt, "toolchain")):
            # Any of these places may be private, or gone.
            with suppress(KilnError):
                found = await context.registries.read(replace(place, tag=None, digest=digest))
                if found and found.digest == digest:
                    return given | {"toolchain": found}
        context.progress.warn(
            f"the toolchain {digest} is out of reach. If you can read a repository that has it, "
            "name that with --read-image-store"
        )
    return given


def _is_system(image: Image) -> bool:
    config = image.config
    with suppress(KeyError, TypeError, AttributeError):
        settings, history = config["config"], config["history"]
        return (
            len(config["rootfs"]["diff_ids"]) == len(history) == len(image.layers) > 0
            and all(isinstance(entry["created_by"], str) for entry in history)
            and all(isinstance(value, str) for value in settings["Labels"].values())
            and all("=" in variable for variable in settings.get("Env") or [])
            and all(re.fullmatch(_DIGEST, layer.digest) for layer in image.layers)
        )
    return False


def _repositories(receipt: Receipt, step: str) -> Sequence[Reference]:
    """Where the original says that it kept this image."""
    image = receipt.images.get(step)
    with suppress(ValueError):
        return [Reference.parse(image.stored)] if image and image.stored else []
    return []

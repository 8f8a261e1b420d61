"""Writes a receipt out as a project, and builds that with every cache off.

The rebuild uses the original's toolchain and system image. A receipt is untrusted, so one that
names anything outside its project is refused.
"""

import base64
import binascii
import re
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from anyio import to_thread

from kiln.binaries.elf import printable
from kiln.errors import InputError, KilnError, choices, hints
from kiln.execute.context import Context
from kiln.execute.executor import execute, require_secrets
from kiln.execute.images import AFTER_WHEELS
from kiln.execute.packing import WheelLayer, as_image
from kiln.execute.results import Results
from kiln.oci.image import Image, Layer
from kiln.oci.reference import Reference
from kiln.plan.actions import force
from kiln.plan.planner import Request, make_plan
from kiln.plan.revision import SOURCES, CheckoutOrigin, ResolvedStack, Revision, public_url
from kiln.plan.steps import BuildStep, Plan
from kiln.receipt import Receipt
from kiln.reproduce import original
from kiln.reproduce.original import Original
from kiln.sources import checkout, tree
from kiln.sources.git import Git, HostGit
from kiln.sources.kinds import GitSource, describe
from kiln.stack import layering
from kiln.stack.load import DEFAULT_STACK, load
from kiln.stack.loaded import LoadedStack
from kiln.stack.validation import TEST
from kiln.store.directory import DirectoryStore
from kiln.store.images import ImageStore
from kiln.store.layered import Stores

_DIGEST = "sha256:[0-9a-f]{64}"


class UnsafeReceiptError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"the receipt {printable(what)}",
            "Kiln takes nothing from this machine on a receipt's word, and has run nothing.",
        )


@dataclass(frozen=True)
class _OriginalImages(ImageStore):
    """An image store with only what is taken from the original, by kind and under any key."""

    given: Mapping[str, Image] = field(default_factory=dict)

    async def get(self, kind: str, key: str, warn: Callable[[str], None]) -> Image | None:
        return self.given.get(kind)


async def rebuild(original: Original, loaded: LoadedStack, context: Context) -> Results:
    """Builds the project. `context`'s image stores may supply the toolchain, and nothing else."""
    receipt, progress = original.receipt, context.progress
    if original.target == TEST and TEST not in loaded.stack.components:
        raise InputError("a receipt does not hold the tests", "Name that commit's runtime image.")
    given = await _original_images(original, context)
    image_overrides = _recorded_bases(receipt, loaded)
    if "toolchain" not in given:
        image_overrides |= context.fetcher.settings.image_overrides
    revision = Revision(resolved_stack_of(receipt).version)
    request = Request(receipt.variant, target=original.target, revision=revision)
    # The Dagger module's `wheels` builds no images, whatever its target.
    plan = make_plan(
        loaded, receipt.lock, replace(request, images=bool(receipt.images)), image_overrides
    )
    if plan.unlocked:
        raise InputError(
            f"the receipt's lock does not pin {describe(plan.unlocked[:3])}",
            f"Use its sources as they were, and the kiln that wrote it. {hints().other_kiln()}",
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
        images=_OriginalImages(context.registries, given=given),
        without_sccache=True,
    )
    with progress.showing(plan.steps):
        return await execute(plan, context)


def resolved_stack_of(receipt: Receipt) -> ResolvedStack:
    if receipt.blueprint is None:
        raise InputError(
            "the receipt does not hold its stack, as an earlier kiln wrote it",
            f"Check out {printable(receipt.commit or 'its sources')}, build, and run kiln diff.",
        )
    return receipt.blueprint


async def write_project(
    receipt: Receipt, root: Path, given: Mapping[str, Path], git: Git, warn: Callable[[str], None]
) -> LoadedStack:
    """Writes a receipt's stack, lock, patches and sources into `root`, and loads the stack.

    `given` maps the names of some checkouts to local folders to take them from.
    """
    resolved, root = resolved_stack_of(receipt), root.resolve()
    if other := original.other_kiln(receipt):
        warn(f"{other}. {hints().other_kiln()}")
    for name in given.keys() - resolved.checkouts.keys():
        raise InputError(
            f'--source: the build has no checkout "{name}"', choices(name, resolved.checkouts)
        )
    root.mkdir(parents=True, exist_ok=True)
    stack = yaml.safe_dump(
        original.with_its_toolchain(resolved.stack, receipt), sort_keys=False, width=100
    )
    (root / DEFAULT_STACK).write_text(stack, encoding="utf-8")
    receipt.lock.write((root / DEFAULT_STACK).with_suffix(".lock"))
    for name, encoded in resolved.patches.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (root / name).write_bytes(base64.b64decode(encoded, validate=True))
        except binascii.Error:
            raise InputError("a patch in the receipt is damaged", "Fetch it again.") from None
    for name, origin in resolved.checkouts.items():
        await _fetch(name, origin, given.get(name), root / SOURCES / name, git, warn)
        checkout.save_tracked(root / SOURCES / name)
    loaded = load(DEFAULT_STACK, root, (), receipt.variant, receipt.platform)
    _require_contained(loaded, root)
    return loaded


async def _fetch(
    name: str,
    origin: CheckoutOrigin,
    folder: Path | None,
    target: Path,
    git: Git,
    warn: Callable[[str], None],
) -> None:
    advice = hints().pass_checkout(name)
    if folder and origin.commit and not origin.dirty and checkout.has_commits(folder.resolve()):
        await HostGit().checkout(GitSource(name, str(folder.resolve()), origin.commit), target)
    elif folder:
        files = await to_thread.run_sync(tree.scan, folder.resolve(), folder.resolve(), (), ())
        await to_thread.run_sync(files.copy_to, target)
    elif origin.url and origin.commit:
        if not public_url(origin.url):
            raise UnsafeReceiptError(f"names the repository {origin.url}, which is on this machine")
        if origin.dirty:
            warn(f'"{name}" had changes that its commit lacks. {advice}')
        try:
            await git.checkout(GitSource(name, origin.url, origin.commit), target)
        except InputError as error:
            raise InputError(error.cause, f"{advice} --trust lends git your logins.") from None
    else:
        raise InputError(f'the receipt does not say where the checkout "{name}" is from', advice)


def _require_contained(loaded: LoadedStack, root: Path) -> None:
    """Refuses a stack that names anything outside `root`.

    It checks the loaded stack, so that no `when` or YAML alias can hide a path.
    """
    if loaded.files != (root / DEFAULT_STACK,) or "release" in loaded.root.entries:
        raise UnsafeReceiptError("names another stack, a recipe or a place to publish to")
    for part in loaded.parts():
        paths = [root / name for name in part.spec.patches]
        for spec, node in part.sources():
            if (url := spec.source.git) and not (public_url(url) and re.match(r"[^/]*:", url)):
                raise UnsafeReceiptError(f"names the repository {url}, which is on this machine")
            if (url := spec.source.url) and not url.startswith(("http:", "https:")):
                raise UnsafeReceiptError(f"names the archive {url}, which is on this machine")
            if spec.source.path:
                paths.append(loaded.path_of(node.find("source", "path")))
        for path in paths:
            if not path.resolve().is_relative_to(root):
                raise UnsafeReceiptError(f'names {path.resolve()} for "{part.name}"')
    for target in loaded.stack.runtime.files:
        path = loaded.path_of(loaded.root.find("runtime", "files", target))
        if not path.is_relative_to(root):
            raise UnsafeReceiptError(f"names {path} in runtime.files")
    for _, node in layering.early_files(loaded.root):
        if not (path := (loaded.project / str(node.value)).resolve()).is_relative_to(root):
            raise UnsafeReceiptError(f"names {path} in early_files")
    # Planning reads requirements files, and would follow a link.
    for path in filter(Path.is_symlink, (root / SOURCES).rglob("*")):
        if path.exists() and not path.resolve().is_relative_to(root):
            raise UnsafeReceiptError(f"brings {path.relative_to(root)}, a link to {path.resolve()}")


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
            # An untrusted receipt must not reach the compiler caches of the user's own builds.
            cache=f"reproduce-{step.name}",
        )

    return replace(plan, steps=plan.steps | {step.name: apart(step) for step in plan.build_steps})


def _recorded_bases(receipt: Receipt, loaded: LoadedStack) -> dict[str, str]:
    """The digests of the original's base images. Its lock lacks those that had an override."""
    names = {"system": loaded.toolchain.runtime_image, "toolchain": loaded.toolchain.image}
    digests = {step.name: str(step.inputs.get("image")) for step in receipt.steps}
    return {
        name: f"{name.partition('@')[0]}@{digests[step]}"
        for step, name in names.items()
        if re.fullmatch(_DIGEST, digests.get(step, ""))
    }


async def _original_images(original: Original, context: Context) -> dict[str, Image]:
    receipt, given = original.receipt, {}
    places = [*filter(None, [original.address, context.images.own]), *context.images.others]
    if system := receipt.images.get("system"):
        layers = tuple(Layer(each.digest, each.media_type, each.size) for each in system.layers)
        image = Image(system.config or {}, layers)
        if image.digest != system.digest or not _is_system(image):
            raise InputError("the receipt's system image is damaged", "Fetch the receipt again.")
        place = next(iter([*places, *_repositories(receipt, "system")]), None)
        given["system"] = image.held_by(place) if place else image
    if layer := _after_wheels(original):
        place = next(iter([*places, *_repositories(receipt, original.target)]), None)
        given[AFTER_WHEELS] = layer.held_by(place) if place else layer
        context.progress.warn(
            "the layer of runtime.after_wheels is the original's, like the system image. "
            "Kiln does not verify what it holds"
        )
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


def _after_wheels(original: Original) -> Image | None:
    """The top layer of the original, if commands made it. They need not give the same bytes."""
    image = original.receipt.images.get(original.target)
    if not (image and image.config and image.layers and image.layers[-1].content == AFTER_WHEELS):
        return None
    top = image.layers[-1]
    with suppress(KeyError, TypeError, IndexError):
        diff_id = image.config["rootfs"]["diff_ids"][-1]
        if re.fullmatch(_DIGEST, top.digest) and re.fullmatch(_DIGEST, diff_id):
            layer = WheelLayer(Layer(top.digest, top.media_type, top.size), diff_id, AFTER_WHEELS)
            return as_image([layer], original.receipt.platform)
    raise InputError("the receipt's image is damaged", "Fetch the receipt again.")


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
    """The repository in which the receipt says that this step's image was stored."""
    image = receipt.images.get(step)
    with suppress(ValueError):
        return [Reference.parse(image.stored)] if image and image.stored else []
    return []

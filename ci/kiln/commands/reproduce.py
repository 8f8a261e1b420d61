"""`reproduce`: builds a receipt again and compares the result, or writes out its project."""

import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.commands.build import make_context, open_clients
from kiln.commands.environment import Environment
from kiln.commands.options import BuildOptions
from kiln.errors import InputError
from kiln.execute import output
from kiln.execute.delivery import Delivery, Destination, deliver
from kiln.execute.output import make_receipt
from kiln.oci.reference import Reference
from kiln.receipt import RECEIPT, Receipt
from kiln.reproduce.comparison import Comparison, compare
from kiln.reproduce.original import Original, find, of_file
from kiln.reproduce.rebuild import rebuild, resolved_stack_of, write_project
from kiln.wheels.folder import other_pythons


@dataclass(frozen=True)
class Reproduction:
    """What to reproduce."""

    # An image, a receipt's file, or the folder of one.
    name: str
    platform: str | None = None
    # Folders to read instead of fetching the receipt's checkouts, by the checkout's name.
    sources: Mapping[str, Path] = field(default_factory=dict)
    # Whether git and the containers get the user's logins.
    trust: bool = False


async def reproduce(env: Environment, wanted: Reproduction, options: BuildOptions) -> Comparison:
    """Rebuilds with every cache off. `options.out` and `options.tag` keep the new outputs.

    The wheels of an output folder's further Pythons are rebuilt too.
    """
    tag = Reference.to_write(options.tag, "--tag") if options.tag else None
    if out := Path(options.out) if options.out else None:
        output.check_writable(out)
    options = replace(options, store=None, read_stores=(), sccache=None)
    original = await _original(env, wanted)
    folders = other_pythons(original.folder) if original.folder and original.receipt.pythons else []
    others = {each.name: replace(of_file(each / RECEIPT), target="wheels") for each in folders}
    whole = await _reproduce_one(env, original, wanted, options, out, tag)
    for name, other in others.items():
        one = await _reproduce_one(env, other, wanted, options, out and out / name, None)
        whole.identical &= one.identical
        whole.outputs += one.outputs
    return whole


async def _reproduce_one(
    env: Environment,
    original: Original,
    wanted: Reproduction,
    options: BuildOptions,
    out: Path | None,
    tag: Reference | None,
) -> Comparison:
    async with open_clients(env, options) as clients:
        git, progress = env.git_for_receipts(trust=wanted.trust), clients.progress
        clients = replace(clients, fetcher=replace(clients.fetcher, git=git))
        with env.work_folder() as work:
            loaded = await write_project(
                original.receipt, work / ".checkouts", wanted.sources, git, progress.warn
            )
            pulls = [original.name, *options.read_image_stores, original.receipt.text()]
            context = await make_context(
                env, loaded, options, clients, work, "reproduce", pulls, lend_logins=wanted.trust
            )
            builder = f" with {context.builder_choice}" if context.builder_choice else ""
            progress.say(f"Reproducing {original.address or original.name}{builder}")
            results = await rebuild(original, loaded, context)
            delivery = Delivery()
            if tag and results.plan.image_targets:
                if not results.images["system"].origin:
                    raise InputError(
                        "--tag needs the system's layers, which the receipt does not hold",
                        "Name the image, or with --read-image-store a repository that has it.",
                    )
                destination = Destination(tag, local=True, check=False)
                with progress.showing(["check"]):
                    _, delivery = await deliver(results, context, destination, env.load_images)
            receipt = make_receipt(results, delivery.loaded, {})
            if out:
                output.write_output(out, results, receipt, delivery.archives)
            return await compare(original, results, receipt, context)


async def write_for_editing(env: Environment, wanted: Reproduction, folder: Path) -> str:
    """Writes the project to `folder`, whole or not at all. Returns the command that builds it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder", "Name a new one for --edit.")
    receipt = await receipt_of(env, wanted)
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.absolute().parent) as beside:
        root, git = Path(beside, "project"), env.git_for_receipts(trust=wanted.trust)
        loaded = await write_project(receipt, root, wanted.sources, git, env.progress().warn)
        root.replace(folder.resolve())
    words = ["kiln", "build", loaded.variant, "--source", str(folder)]
    if version := resolved_stack_of(receipt).version:
        words += ["--version", version]
    return shlex.join(words)


async def receipt_of(env: Environment, wanted: Reproduction) -> Receipt:
    return (await _original(env, wanted)).receipt


async def _original(env: Environment, wanted: Reproduction) -> Original:
    async with env.registries(env.settings()) as registries:
        return await find(wanted.name, registries, wanted.platform)

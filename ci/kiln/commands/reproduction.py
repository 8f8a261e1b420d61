"""`kiln reproduce` as the command line runs it."""

import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.commands.delivery import deliver
from kiln.errors import InputError
from kiln.execute import output
from kiln.execute.context import Context
from kiln.execute.delivery import Delivery, Destination
from kiln.execute.receipt import make_receipt
from kiln.host import kiln_source
from kiln.host.builders import choose_builder
from kiln.host.engines import work_folder
from kiln.host.environment import host_fetcher, host_registries, open_stores
from kiln.host.mirrors import host_settings
from kiln.host.state import new_log_folder
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.report.progress import Progress
from kiln.reproduce import original as originals
from kiln.reproduce.comparison import Comparison, compare
from kiln.reproduce.original import other_kiln, revision_of
from kiln.reproduce.rebuild import rebuild, resolved_stack_of, write_project
from kiln.sources.git import HostGit
from kiln.store.images import ImageStore


@dataclass(frozen=True)
class Reproduction:
    name: str
    platform: str | None = None
    sources: Mapping[str, Path] = field(default_factory=dict)
    # Whether git and the containers get your logins.
    trust: bool = False
    builder: str | None = None
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    read_image_stores: Sequence[str] = ()
    jobs: int | None = None
    out: Path | None = None
    tag: str | None = None


async def reproduce(job: Reproduction) -> Comparison:
    progress, settings = Progress(), host_settings(job.secrets, job.jobs)
    tag = Reference.to_write(job.tag, "--tag") if job.tag else None
    if job.out:
        output.check_writable(job.out)
    fetcher = replace(host_fetcher(settings), git=HostGit(anonymous=not job.trust))
    async with Registries(settings.tls, fetcher.logins) as registries:
        images = ImageStore.open(registries, None, job.read_image_stores)
        original = await originals.find(job.name, registries, job.platform)
        with work_folder() as work:
            loaded = await write_project(
                original.receipt, work / ".project", job.sources, fetcher.git, progress.warn
            )
            logs = new_log_folder("reproduce")
            lent = settings if job.trust else settings.without_logins()
            pulls = [original.name, *(job.read_image_stores or ()), original.receipt.text()]
            builder, reason = choose_builder(job.builder, lent, logs, pulls=pulls, work=work)
            progress.say(f"Reproducing {original.address or original.name} with {reason}")
            context = Context(builder, open_stores(None), images, fetcher, progress, work, logs)
            results = await rebuild(original, loaded, context)
            delivery = Delivery()
            if tag and results.plan.image_targets:
                if not results.images["system"].origin:
                    raise InputError(
                        "--tag needs the system's layers, which the receipt does not hold",
                        "Name the image, or with --read-image-store a repository that has it.",
                    )
                with progress.showing(["check"]):
                    delivery = await deliver(results, context, Destination(tag, None, True, False))
            receipt = make_receipt(results, delivery.loaded, {})
            if job.out:
                output.write_output(job.out, results, receipt, delivery.archives)
            return await compare(original, results, receipt, context)


async def install_its_kiln(name: str, platform: str | None, source: str) -> list[str] | None:
    """The command that runs the revision which made a receipt, unless that is this kiln."""
    async with host_registries() as registries:
        receipt = (await originals.find(name, registries, platform)).receipt
    progress, revision = Progress(), revision_of(receipt)
    if not (other := other_kiln(receipt)):
        progress.say("This kiln is the revision that made the receipt")
        return None
    progress.say(f"{other[0].upper()}{other[1:]}. Taking it from --kiln")
    with work_folder() as work:
        checkout = await kiln_source.check_out(source, revision, work, progress.warn)
        return await kiln_source.install(checkout, work, progress.say)


async def write_for_editing(job: Reproduction, folder: Path) -> str:
    """Returns the command that builds it. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder", "Name a new one for --edit.")
    async with host_registries() as registries:
        receipt = (await originals.find(job.name, registries, job.platform)).receipt
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.absolute().parent) as beside:
        root, git = Path(beside, "project"), HostGit(anonymous=not job.trust)
        loaded = await write_project(receipt, root, job.sources, git, Progress().warn)
        root.replace(folder.resolve())
    words = ["kiln", "build", loaded.variant, "--source", str(folder)]
    if version := resolved_stack_of(receipt).version:
        words += ["--version", version]
    return shlex.join(words)

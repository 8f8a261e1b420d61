"""Opens a step's container on Docker, laid out by the same code that lays it out for a build."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln import process, resources
from kiln.build import up_to
from kiln.build.context import Context
from kiln.build.refused import link_files
from kiln.build.runner import require_secrets
from kiln.builders import jobs
from kiln.builders.bake import BakeBuilder
from kiln.builders.protocol import ContainerError, Task
from kiln.errors import ServiceError
from kiln.files import write_private
from kiln.host import engines
from kiln.host.builders import bake_builder
from kiln.host.clients import host_fetcher
from kiln.host.folders import new_log_folder
from kiln.host.programs import search_path
from kiln.host.stores import open_stores
from kiln.lock import locked_plan
from kiln.oci import daemon, ownership
from kiln.oci.registry import Registries
from kiln.plan.planner import Request
from kiln.plan.steps import BuildStep, Plan
from kiln.report import failure
from kiln.report.progress import Progress
from kiln.settings import Settings
from kiln.stack.loaded import LoadedStack
from kiln.store.images import ImageStore


@dataclass(frozen=True)
class Shell:
    builder: BakeBuilder
    step: BuildStep
    task: Task
    image: str

    def enter(self, command: Sequence[str], *, network: bool) -> int:
        """Returns the command's exit code. The container and its image are then removed."""
        folder, settings = self.task.folder, self.builder.settings
        if settings.sccache_access:
            # Building what the step needs may have taken hours.
            settings = settings.with_sccache(settings.sccache_access)
        job = jobs.write_step(self.step, folder / "job")
        # The shell installs the large wheels itself.
        link_files(self.task.large_needs, self.task.needs)
        shutil.copyfile(resources.DOCKER / "shell.py", job / "shell.py")
        secrets = settings.mounts() | {
            "kiln-secrets": settings.granted(self.step.secrets),
            "kiln-grant": jobs.grant(self.task, settings.sccache, whole_output=True),
        }
        for name, content in secrets.items():
            write_private(folder / "secrets" / name, content.encode())
        mounts = {
            "/kiln": job,
            "/in/source": self.task.source,
            "/in/needs": self.task.needs,
            "/run/secrets": folder / "secrets",
        }
        online = network or self.step.network or settings.sccache
        words = ["run", "--rm", "--interactive", f"--platform={self.step.image.platform}"]
        words += [f"--label={ownership.LABEL}={ownership.claim()}"]
        words += ["--tty"] if sys.stdin.isatty() and sys.stdout.isatty() else []
        words += [f"--network={self.builder.network if online else 'none'}"]
        words += [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
        words += ["--entrypoint=sh", self.image, "/kiln/enter.sh", "python", "-B", "/kiln/shell.py"]
        try:
            return process.run_attached([_docker(), *words, *command], env=engines.docker_env())
        finally:
            daemon.untag(engines.connect_docker(), self.image)


async def open_shell(
    loaded: LoadedStack,
    request: Request,
    settings: Settings,
    work: Path,
    store: str | None,
    read_stores: Sequence[str] | None,
    image_store: str | None,
    read_image_stores: Sequence[str] | None,
) -> Shell:
    fetcher, stores, progress = host_fetcher(settings), open_stores(store, read_stores), Progress()
    plan = await locked_plan(loaded, request, fetcher, progress.say)
    require_secrets(plan, settings)
    builder, logs = bake_builder(settings, pulls=plan.base_images), new_log_folder("shell")
    async with Registries(settings.tls, fetcher.logins) as registries:
        images = ImageStore.open(registries, image_store, read_image_stores)
        context = Context(builder, stores, images, fetcher, progress, work, logs)
        return await prepare_shell(plan, context, builder)


async def prepare_shell(plan: Plan, context: Context, builder: BakeBuilder) -> Shell:
    """Build what the plan's target needs, unless a store has it."""
    up_to.require_container(plan)
    _docker()
    reached = await up_to.target_of(plan, replace(context, builder=builder))
    shell, name = Shell(builder, *reached, daemon.temporary_name()), plan.target
    try:
        await builder.load_step_image(shell.step, shell.task, shell.image)
    except ContainerError:
        raise failure.explain(f'the image of "{name}"', shell.task.log) from None
    return shell


def _docker() -> str:
    found = shutil.which("docker", path=search_path())
    if found is None:
        raise ServiceError("the docker command is not installed", engines.NO_DOCKER)
    return found

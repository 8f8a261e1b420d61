"""Opens a step's container on Docker, laid out by the same code that lays it out for a build."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln import process, resources
from kiln.builders import jobs
from kiln.builders.bake import BakeBuilder
from kiln.builders.protocol import ContainerError, Task
from kiln.errors import InputError, ServiceError
from kiln.execute import executor
from kiln.execute.context import Context
from kiln.execute.executor import require_secrets
from kiln.files import link_files, sha256_json, write_private
from kiln.host import engines
from kiln.host.builders import bake_builder
from kiln.host.environment import host_fetcher, open_stores
from kiln.host.state import new_log_folder, search_path
from kiln.lock import Say, locked_plan
from kiln.oci import daemon
from kiln.oci.registry import Registries
from kiln.plan.planner import Request
from kiln.plan.steps import BuildStep, ImageStep, Layer, Plan
from kiln.report import failure
from kiln.report.progress import Progress
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.sources.kinds import FolderSource
from kiln.stack.loaded import LoadedStack
from kiln.stack.validation import TEST_TOOLS
from kiln.store.images import ImageStore


@dataclass(frozen=True)
class Shell:
    builder: BakeBuilder
    step: BuildStep
    task: Task
    image: str
    # The folder to mount, and the project's.
    checkout: Path | None = None
    project: Path | None = None

    @property
    def volume(self) -> str:
        """Where the build folder is kept. CMake would miss a new compiler or environment."""
        step = self.step
        setting = [str(self.project), step.toolchain.inputs, step.env, step.sees]
        return f"{step.cache}-{sha256_json(setting)[:12]}"

    def enter(
        self,
        command: Sequence[str],
        *,
        network: bool,
        keep: bool = False,
        options: Sequence[str] = (),
    ) -> int:
        """Returns the command's exit code. The container and its image are then removed.

        `options` are for `docker run`.
        """
        folder, settings = self.task.folder, self.builder.settings
        if settings.sccache_access:
            # Building what the step needs may have taken hours.
            settings = settings.with_sccache(settings.sccache_access)
        job = jobs.write_step(self.step, folder / "job")
        # The shell installs the large wheels itself.
        link_files(self.task.large_needs, self.task.needs)
        for name in resources.SHELL_FILES:
            shutil.copyfile(resources.DOCKER / name, job / name)
        secrets = settings.for_commands(online=network or self.step.network).mounts() | {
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
        words += [f"--label={daemon.OWNER_LABEL}={daemon.run_id()}"]
        words += ["--tty"] if sys.stdin.isatty() and sys.stdout.isatty() else []
        words += [f"--network={self.builder.network if online else 'none'}"]
        words += [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
        if self.checkout:
            # The field is quoted as in CSV, so that the path may hold a comma or a colon.
            source = f"source={self.checkout}".replace('"', '""')
            words.append(f'--mount=type=bind,"{source}",target=/checkout')
        if keep:
            words += [f"--volume={self.volume}:/build", f"--env=KILN_KEPT={self.volume}"]
        words += [
            *options,
            "--entrypoint=sh",
            self.image,
            "/kiln/enter.sh",
            "python",
            "-B",
            "/kiln/shell.py",
        ]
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
    *,
    mount: bool = False,
) -> Shell:
    fetcher, stores, progress = host_fetcher(settings), open_stores(store, read_stores), Progress()
    plan = await locked_plan(loaded, request, fetcher, progress.say)
    require_secrets(plan, settings)
    checkout = _checkout(plan) if mount else None
    tools = await _test_packages(loaded, request, fetcher, progress.say) if mount else ()
    builder, logs = bake_builder(settings, pulls=plan.base_images), new_log_folder("shell")
    async with Registries(settings.tls, fetcher.logins) as registries:
        images = ImageStore.open(registries, image_store, read_image_stores)
        context = Context(builder, stores, images, fetcher, progress, work, logs)
        shell = await prepare_shell(plan, context, builder, tools)
    return replace(shell, checkout=checkout, project=loaded.project)


def _checkout(plan: Plan) -> Path:
    executor.require_container(plan)
    (source,) = (step.source for step in plan.build_steps if step.name == plan.target)
    if not isinstance(source, FolderSource):
        raise InputError(
            f'--mount: "{plan.target}" is built from {source}, which is no checkout',
            f"Clone it, and add --use {plan.target.replace('kernels', 'engine')}=path:DIR.",
        )
    return source.tree.folder


async def _test_packages(
    loaded: LoadedStack, request: Request, fetcher: Fetcher, say: Say
) -> list[Layer]:
    """The Python packages of the test image, or of the system image if the stack has no tests."""
    name = TEST_TOOLS if loaded.stack.tests else "system"
    step = (await locked_plan(loaded, replace(request, target=name), fetcher, say)).steps[name]
    assert isinstance(step, ImageStep)
    return [Layer(x.python, (), x.requirements, ()) for x in step.image.layers if x.requirements]


async def prepare_shell(
    plan: Plan, context: Context, builder: BakeBuilder, layers: Sequence[Layer] = ()
) -> Shell:
    """Build what the plan's target needs, unless a store has it. Its image also gets `layers`."""
    executor.require_container(plan)
    _docker()
    step, task = await executor.prepare_container(plan, replace(context, builder=builder))
    step = replace(step, image=replace(step.image, layers=(*step.image.layers, *layers)))
    shell, name = Shell(builder, step, task, daemon.temporary_name()), plan.target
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

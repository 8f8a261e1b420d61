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
from kiln.commands.build import Job, open_job, pinned_plan
from kiln.commands.environment import Environment
from kiln.commands.options import BuildOptions
from kiln.commands.plan import request_for
from kiln.errors import InputError, ServiceError
from kiln.files import link_files, sha256_json, write_private
from kiln.host import engines
from kiln.host.builders import LazyBuilder
from kiln.host.state import search_path
from kiln.oci import daemon
from kiln.plan.steps import BuildStep, ImageStep, InstallLayer, Plan
from kiln.report import failure
from kiln.sources.kinds import FolderSource
from kiln.stack.loaded import LoadedStack
from kiln.stack.validation import TEST_TOOLS


@dataclass(frozen=True)
class Shell:
    """A step's image in Docker, with the files to mount into its container."""

    builder: BakeBuilder
    step: BuildStep
    task: Task
    image: str
    # The checkout to mount, if any, and the project's folder.
    checkout: Path | None = None
    project: Path | None = None

    @property
    def volume(self) -> str:
        """The volume for `--keep`. Its name hashes what CMake would not notice a change of."""
        step = self.step
        setting = [str(self.project), step.toolchain.inputs, step.env, step.dependencies]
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
            # Renew the credentials, as building the dependencies may have taken hours.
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
            label = f"volume-label={daemon.PROJECT_LABEL}={self.builder.project}"
            words.append(f"--mount=type=volume,source={self.volume},target=/build,{label}")
            words.append(f"--env=KILN_KEPT={self.volume}")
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
    env: Environment, loaded: LoadedStack, options: BuildOptions, *, mount: bool = False
) -> Shell:
    """Builds the dependencies of `options.target`, and loads its image into Docker.

    The shell's files are in the work folder of `env`, which must outlast this call.
    """
    request = request_for(env, loaded, options, with_changes=False)
    async with open_job(env, loaded, replace(options, builder="bake"), request) as job:
        job.require_shell()
        checkout = _checkout(job.plan) if mount else None
        tools = await _test_packages(job) if mount else []
        _docker()
        lazy = job.context.builder
        assert isinstance(lazy, LazyBuilder)
        builder = lazy.real
        assert isinstance(builder, BakeBuilder)
        step, task = await job.prepare_shell()
        step = replace(step, image=replace(step.image, layers=(*step.image.layers, *tools)))
        shell = Shell(builder, step, task, daemon.temporary_name(), checkout, loaded.project)
        try:
            await builder.load_step_image(step, task, shell.image)
        except ContainerError:
            raise failure.explain(f'the image of "{step.name}"', task.log) from None
        return shell


def _checkout(plan: Plan) -> Path:
    (source,) = (step.source for step in plan.build_steps if step.name == plan.target)
    if not isinstance(source, FolderSource):
        raise InputError(
            f'--mount: "{plan.target}" is built from {source}, which is no checkout',
            f"Clone it, and add --use {plan.target.replace('kernels', 'engine')}=path:DIR.",
        )
    return source.tree.folder


async def _test_packages(job: Job) -> list[InstallLayer]:
    """The Python packages of the test image, or of the system image if the stack has no tests."""
    name = TEST_TOOLS if job.loaded.stack.tests else "system"
    request, fetcher = replace(job.request, target=name), job.context.fetcher
    step = (await pinned_plan(job.env, job.loaded, job.options, request, fetcher)).steps[name]
    assert isinstance(step, ImageStep)
    return [
        InstallLayer(x.python, (), x.requirements, ()) for x in step.image.layers if x.requirements
    ]


def _docker() -> str:
    found = shutil.which("docker", path=search_path())
    if found is None:
        raise ServiceError("the docker command is not installed", engines.NO_DOCKER)
    return found

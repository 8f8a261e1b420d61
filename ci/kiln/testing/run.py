"""`kiln test`: chooses the test areas, gets the images into Docker, and writes the reports."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from anyio import to_thread
from docker import DockerClient
from docker.errors import ImageNotFound
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kiln import resources
from kiln.builders import jobs
from kiln.commands.build import Job, run_job
from kiln.errors import InputError, KilnError, ServiceError
from kiln.execute import check, packing
from kiln.files import write_text
from kiln.host import checkout, ci, engines
from kiln.host.ci import Event
from kiln.host.engines import work_folder
from kiln.host.environment import host_fetcher, host_registries
from kiln.host.logins import host_login
from kiln.host.mirrors import host_settings
from kiln.host.state import new_log_folder
from kiln.lock import locked_plan
from kiln.oci import daemon
from kiln.oci.reference import REFRESH_TOKEN, Reference
from kiln.plan import planner as planning
from kiln.plan.planner import TEST_LABEL
from kiln.plan.steps import AssemblyStep, ImageStep, Plan
from kiln.report import failure
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import Benchmark, Runnable, Tests
from kiln.stack.validation import TEST, TEST_TOOLS
from kiln.store.images import ImageStore
from kiln.testing.against import ImageComparison
from kiln.testing.areas import (
    Changes,
    Choice,
    Shard,
    choose_areas,
    named_areas,
    run_shards,
    with_arguments,
)
from kiln.testing.sandbox import Gpus, Sandbox, docker_errors
from kiln.testing.verdict import Verdict

_INSTALL_SECONDS = 3600
_JUNIT, SUMMARY, _RUNS = "junit.xml", "summary.md", "runs"

Say = Callable[[str], None]


@dataclass(frozen=True)
class TestOptions:
    areas: Sequence[str] = ()
    shard: int | None = None
    everything: bool = False
    base: str | None = None
    gpus: str | None = None
    image: str | None = None
    against: str | None = None
    max_broken: int = 0
    arguments: Sequence[str] = ()


class TestRun:
    """One run of `kiln test`. `job` builds the test image, and `job.out` gets the results."""

    def __init__(self, job: Job, options: TestOptions, say: Callable[[str], None]) -> None:
        self.job, self.options, self.say, self.loaded = job, options, say, job.stack
        self.tests = self.loaded.stack.tests or Tests()
        if not (self.tests.areas or (options.against and self.tests.benchmarks)):
            raise InputError("the stack has no test areas", "Add tests.areas: see docs/testing.md.")
        self.gpus = (
            Gpus.parse(options.gpus, self.loaded.toolchain.backend) if options.gpus else None
        )
        self.settings = host_settings(job.secrets)
        self.choices = list(map(self._if_possible, self._wanted()))
        self.shards = self._shards()
        self.benchmarks: dict[str, Benchmark] = {}
        if options.against and not options.areas:
            every = self.tests.benchmarks.items()
            self.benchmarks = {name: spec for name, spec in every if self.gpus or not spec.gpus}
        self._plan: Plan | None = None

    def _warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def _wanted(self) -> list[Choice]:
        options = self.options
        if options.areas:
            return named_areas(self.tests.areas, options.areas)
        if options.everything or (options.against and not options.base):
            return choose_areas(self.tests, Changes(everything="all were asked for"))
        return choose_areas(self.tests, changes_of(self.loaded, options.base, self._warn))

    def _if_possible(self, choice: Choice) -> Choice:
        if not choice.runs or self.gpus or not self.tests.areas[choice.area].gpus:
            return choice
        if self.options.areas:
            raise InputError(f'"{choice.area}" needs a GPU', "Pass --gpus all.")
        return Choice(choice.area, False, "it needs a GPU, and --gpus was not given")

    def _shards(self) -> list[Shard]:
        areas = {each.area: self.tests.areas[each.area] for each in self.choices if each.runs}
        areas = {name: with_arguments(spec, self.options.arguments) for name, spec in areas.items()}
        shards = [Shard(name, spec, n) for name, spec in areas.items() for n in range(spec.shards)]
        if (only := self.options.shard) is None:
            return shards
        if len(self.options.areas) != 1 or only >= len(shards):
            raise InputError(
                f"--shard {only} is not a shard of one area",
                "Name one with --area. Its shards are counted from 0.",
            )
        return [shards[only]]

    def _require(self, name: str, spec: Runnable) -> None:
        if self.gpus:
            self.gpus.require(name, spec.gpus)
        for secret in spec.secrets:
            if secret not in self.job.secrets:
                raise InputError(f'"{name}" needs the secret {secret}', f"Pass --secret {secret}.")

    async def run(self) -> Verdict:
        for name, spec in (*((s.area, s.spec) for s in self.shards), *self.benchmarks.items()):
            self._require(name, spec)
        out, loaded = self.job.out, self.loaded
        _clear(out)
        verdict = Verdict(
            f"{loaded.stack.name} {loaded.variant} on {loaded.platform}", self.choices
        )
        if self.shards or self.benchmarks:
            with work_folder() as work, docker_errors():
                async with AsyncExitStack() as images:
                    verdict = await self._run_in(await self._sandboxes(images, work), verdict)
        write_text(out / _JUNIT, verdict.junit())
        write_text(out / SUMMARY, verdict.markdown())
        if self.job.annotate:
            styles: dict[str, ci.AnnotationStyle] = {"failed": "error", "failed softly": "warning"}
            style = styles.get(verdict.status, "success")
            ci.annotate(verdict.markdown(), style, f"tests {verdict.title}", self._warn)
        return verdict

    async def _run_in(self, sandboxes: Sequence[Sandbox], verdict: Verdict) -> Verdict:
        runs, options = self.job.out / _RUNS, self.options
        if not options.against:
            return replace(
                verdict, outcomes=await run_shards(sandboxes[0], self.shards, runs, self.say)
            )
        here = await run_shards(sandboxes[0], self.shards, runs / "here", self.say)
        self.say(f"The same in {options.against}")
        there = await run_shards(sandboxes[1], self.shards, runs / "there", self.say)
        comparison = ImageComparison(options.against, options.max_broken)
        comparison.add_tests(here, there)
        for name in () if options.areas else self.tests.benchmarks:
            if name not in self.benchmarks:
                comparison.notes.append(f"{name} was not run: it needs --gpus.")
        await comparison.add_benchmarks(
            (sandboxes[0], sandboxes[1]), self.benchmarks, runs, self.say
        )
        return replace(verdict, outcomes=here, comparison=comparison)

    async def _sandboxes(self, images: AsyncExitStack, work: Path) -> list[Sandbox]:
        """The sandbox of the image under test, followed by that of the `--against` image."""
        client, options, loaded = engines.connect_docker(), self.options, self.loaded
        env = {"KILN_VARIANT": loaded.variant, "KILN_BACKEND": loaded.toolchain.backend}
        empty = Sandbox(
            client, "", self.settings, engines.build_network(client), self.gpus, env=env
        )

        async def given(name: str, option: str) -> Sandbox:
            image = await _given_image(client, name, option, loaded.platform, self.say)
            sandbox, is_ours = replace(empty, image=image), _has_tests(client, image)
            if not is_ours:
                adding = _with_test_packages(
                    sandbox, await self._planned(), self.tests, work, self.say
                )
                sandbox = replace(sandbox, image=await images.enter_async_context(adding))
            if is_ours and not options.against:
                return sandbox
            files = await to_thread.run_sync(
                packing.workspace_tar, planning.test_files(loaded), work
            )
            return replace(sandbox, workspace=files)

        # This image comes first, so that a wrong name is found before the build.
        other = [await given(options.against, "--against")] if options.against else []
        if options.image:
            return [await given(options.image, "--image"), *other]
        job = replace(self.job, annotate=False)
        building = _built_image(client, job, await self._planned(), work, self.say)
        return [replace(empty, image=await images.enter_async_context(building)), *other]

    async def _planned(self) -> Plan:
        if self._plan is None:
            job, fetcher = self.job, host_fetcher(self.settings)
            self._plan = await locked_plan(
                job.stack, job.request, fetcher, self.say, frozen=job.locked
            )
        return self._plan


def changes_of(loaded: LoadedStack, base: str | None, warn: Callable[[str], None]) -> Changes:
    """What this checkout has changed since the merge base, for choosing test areas.

    If git cannot tell, every area runs: a missed test costs more than a needless one.
    """
    event, main = Event.of(os.environ), loaded.stack.ci.main_branch
    if (
        not base
        and not event.pull_request
        and (event.tag or event.scheduled or event.branch == main)
    ):
        return Changes(everything="this is a build of the main branch or of a tag")
    top = checkout.top_of(loaded.project)
    if base and not (top and checkout.resolved(top, base)):
        raise InputError(f"--base: git knows no commit {base}", "Fetch it, or pass --all.")
    branch = (event.pull_request and event.branch) or main
    for ref in [base] if base else [f"refs/remotes/origin/{branch}", f"refs/heads/{branch}"]:
        if top and (paths := checkout.changed_since(top, ref)) is not None:
            own = [file for file in loaded.own_files if file.is_relative_to(top)]
            names = [file.relative_to(top).as_posix() for file in own]
            return Changes(paths, "the merge base", own=names)
    warn("git finds no merge base, so every area runs. Fetch the history, or pass --base")
    return Changes(everything="there is no merge base")


@asynccontextmanager
async def _built_image(
    client: DockerClient, job: Job, plan: Plan, work: Path, say: Say
) -> AsyncIterator[str]:
    """Builds or loads this checkout's test image, and yields its name in Docker.

    The name is a temporary one, because another job on this machine may move the usual tag.
    """
    temporary = daemon.temporary_name()
    name = f"{temporary}-{TEST}"
    try:
        async with host_registries() as registries:
            store = ImageStore.open(registries, job.image_store, job.read_image_stores)
            step = plan.steps[TEST]
            assert isinstance(step, AssemblyStep)
            image = None
            for mark in check.marks(plan, step):
                image = image or await store.get(check.CHECKED, mark, say)
            if image:
                say(f"The test image exists: {image.address}")
                system = await store.get("system", plan.steps["system"].key, say)
                await daemon.load(client, registries, image, system, name, work)
        if not image:
            await run_job(replace(job, tag=temporary, out=work / "out", wheels=()))
        client.api.tag(name, f"localhost/{plan.stack}", plan.tag(TEST))
        yield name
    finally:
        daemon.untag(client, name)


async def _given_image(
    client: DockerClient, name: str, option: str, platform: str, say: Say
) -> str:
    """The ID of an image that the user named. As with `docker run`, a missing one is pulled."""
    reference = Reference.to_read(name, option)
    try:
        return str(client.images.get(name).id)
    except ImageNotFound:
        pass
    async with host_registries() as registries:
        if reference.registry == "localhost" or not await registries.resolve(reference):
            raise InputError(f"{option}: there is no image {name}", "Check its name and tag.")
    say(f"Pulling {name}")
    await to_thread.run_sync(_pull, client, reference, platform, abandon_on_cancel=True)
    return str(client.images.get(name).id)


def _pull(client: DockerClient, reference: Reference, platform: str) -> None:
    auth = None
    if login := host_login(reference.registry):
        auth = {"username": login.username, "password": login.password}
        auth = {"identitytoken": login.password} if login.username == REFRESH_TOKEN else auth
    for event in client.api.pull(
        str(reference), stream=True, decode=True, platform=platform, auth_config=auth
    ):
        if "error" in event:
            raise ServiceError(f"{reference} was not pulled: {event['error']}", "Try again.")


def _has_tests(client: DockerClient, image: str) -> bool:
    return TEST_LABEL in client.images.get(image).labels


@asynccontextmanager
async def _with_test_packages(
    sandbox: Sandbox, plan: Plan, tests: Tests, work: Path, say: Say
) -> AsyncIterator[str]:
    """Yields a copy of the sandbox's image with the tests' packages added.

    A package that the image has keeps its version, unless the stack asks for a version.
    """
    step = plan.steps.get(TEST_TOOLS)
    if not isinstance(step, ImageStep):
        yield sandbox.image
        return
    say("Adding the tests' packages to a copy of the image")
    sandbox, folder = replace(sandbox, gpus=None), Path(tempfile.mkdtemp(dir=work))
    python, present = await _installed(sandbox, folder / "packages.log")
    asked = map(Requirement, tests.python_packages)
    present -= {requirement.name for requirement in asked if requirement.specifier}
    layer = step.image.layers[-1]
    lines = layer.requirements.splitlines(keepends=True)
    lacking = "".join(line for line in lines if re.split(r"[=\s;]", line)[0] not in present)
    job = jobs.write_layer(replace(layer, python=python, requirements=lacking), folder / "job")
    files = {f"kiln/{file.name}": file.read_bytes() for file in job.iterdir()}
    name, log = daemon.temporary_name(), new_log_folder("tests") / "packages.log"
    async with sandbox.container(jobs.LAYER_COMMAND, {}, files, online=True, user="0") as container:
        if (await sandbox.watch(container, log, _INSTALL_SECONDS, echo=False)).code != 0:
            raise failure.explain("adding the tests' packages", log)
        repository, _, tag = name.partition(":")
        await to_thread.run_sync(sandbox.client.api.commit, container, repository, tag)
    try:
        yield name
    finally:
        daemon.untag(sandbox.client, name)


async def _installed(sandbox: Sandbox, log: Path) -> tuple[str, set[str]]:
    """The version of the image's Python, and the names of its packages."""
    names = ("enter.sh", "installed.py")
    files = {f"kiln/{name}": (resources.DOCKER / name).read_bytes() for name in names}
    command = ["sh", "/kiln/enter.sh", "python3", "/kiln/installed.py"]
    async with sandbox.container(command, {}, files, online=False) as container:
        ended = await sandbox.watch(container, log, _INSTALL_SECONDS, echo=False)
    if ended.code != 0:
        raise KilnError(
            f"the image's Python did not run: {log.read_text(errors='replace').strip()[-500:]}",
            "Name an image with python3 on its PATH.",
        )
    found = json.loads(ended.stdout.rpartition(b"kiln-installed ")[2])
    packages = {str(canonicalize_name(each["name"] or "")) for each in found["packages"]}
    return found["environment"]["python_version"], packages


def _clear(out: Path) -> None:
    """Removes the results of an earlier run. Their .gitignore marks them as kiln's."""
    marker, text = out / _RUNS / ".gitignore", "# kiln test writes this folder.\n*\n"
    is_ours = marker.is_file() and marker.read_text(errors="replace") == text
    for name in (_JUNIT, SUMMARY, _RUNS):
        if (out / name).exists() and not is_ours:
            raise InputError(f"{out / name} is not from kiln test", "Choose another --out.")
    for name in (_JUNIT, SUMMARY):
        (out / name).unlink(missing_ok=True)
    shutil.rmtree(out / _RUNS, ignore_errors=True)
    write_text(marker, text)

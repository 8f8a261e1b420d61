"""Gets the images of `kiln test` into Docker: this checkout's, or another with the tests added."""

import json
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from anyio import to_thread
from docker import DockerClient
from docker.errors import ImageNotFound
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kiln import resources
from kiln.builders import jobs
from kiln.commands.build import build_request, pinned_plan, run_build, settings_for
from kiln.commands.test import TestRun
from kiln.errors import InputError, KilnError, ServiceError
from kiln.execute import check, packing
from kiln.host import engines
from kiln.host.environment import host_registries
from kiln.host.logins import host_login
from kiln.host.state import new_log_folder
from kiln.oci import daemon
from kiln.oci.reference import REFRESH_TOKEN, Reference
from kiln.plan import planner as planning
from kiln.plan.planner import TEST_LABEL, Request
from kiln.plan.steps import AssemblyStep, ImageStep, Plan
from kiln.report import failure
from kiln.stack.model import Tests
from kiln.stack.validation import TEST, TEST_TOOLS
from kiln.store.images import ImageStore
from kiln.testing.sandbox import Sandbox, docker_errors

_INSTALL_SECONDS = 3600

Say = Callable[[str], None]


@asynccontextmanager
async def open_sandboxes(run: TestRun) -> AsyncIterator[Sequence[Sandbox]]:
    """The sandbox of the image under test, followed by that of the `--against` image."""
    with run.env.work_folder() as work, docker_errors():
        async with AsyncExitStack() as images:
            yield await _sandboxes(run, images, work)


async def _sandboxes(run: TestRun, images: AsyncExitStack, work: Path) -> list[Sandbox]:
    env, loaded, options, client = run.env, run.loaded, run.options, engines.connect_docker()
    settings = settings_for(env, replace(run.build, sccache=None, jobs=None))
    network, request = engines.build_network(client), build_request(env, loaded, run.build)
    empty = Sandbox(client, "", settings, network, run.gpus, env=run.variables)
    plan: Plan | None = None

    async def planned() -> Plan:
        nonlocal plan
        plan = plan or await pinned_plan(env, loaded, run.build, request, env.fetcher(settings))
        return plan

    async def given(name: str, option: str) -> Sandbox:
        image = await _given_image(client, name, option, loaded.platform, env.say)
        sandbox, is_ours = replace(empty, image=image), _has_tests(client, image)
        if not is_ours:
            adding = _with_test_packages(sandbox, await planned(), run.tests, work, env.say)
            sandbox = replace(sandbox, image=await images.enter_async_context(adding))
        if is_ours and not options.against:
            return sandbox
        files = await to_thread.run_sync(packing.workspace_tar, planning.test_files(loaded), work)
        return replace(sandbox, workspace=files)

    # This image comes first, so that a wrong name is found before the build.
    other = [await given(options.against, "--against")] if options.against else []
    if options.image:
        return [await given(options.image, "--image"), *other]
    building = _built_image(client, run, request, await planned(), work)
    return [replace(empty, image=await images.enter_async_context(building)), *other]


@asynccontextmanager
async def _built_image(
    client: DockerClient, run: TestRun, request: Request, plan: Plan, work: Path
) -> AsyncIterator[str]:
    """Builds or loads this checkout's test image, and yields its name in Docker.

    The name is a temporary one, because another job on this machine may move the usual tag.
    """
    temporary, build, say = daemon.temporary_name(), run.build, run.env.say
    name = f"{temporary}-{TEST}"
    try:
        async with host_registries() as registries:
            store = ImageStore.open(registries, build.image_store, build.read_image_stores)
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
            build = replace(build, tag=temporary, out=work / "out", wheels=())
            await run_build(run.env, run.loaded, build, request)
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

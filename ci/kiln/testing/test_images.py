"""Gets an image to test into Docker: this checkout's, or any other with the tests' packages."""

import json
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from anyio import to_thread
from docker import DockerClient
from docker.errors import ImageNotFound
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kiln import resources
from kiln.build import passes
from kiln.builders import jobs
from kiln.errors import InputError, KilnError, ServiceError
from kiln.host.clients import host_registries
from kiln.host.folders import new_log_folder
from kiln.host.logins import host_login
from kiln.local.build import Job, run_job
from kiln.oci import daemon
from kiln.oci.logins import REFRESH_TOKEN
from kiln.oci.reference import Reference
from kiln.plan.steps import AssemblyStep, ImageStep, Plan
from kiln.plan.test_image import TEST_LABEL
from kiln.report import failure
from kiln.stack.automation import Tests
from kiln.stack.soundness import TEST, TEST_TOOLS
from kiln.store.images import ImageStore
from kiln.testing.sandbox import Sandbox

Say = Callable[[str], None]
_INSTALL_SECONDS = 3600


@asynccontextmanager
async def built(
    client: DockerClient, job: Job, plan: Plan, work: Path, say: Say
) -> AsyncIterator[str]:
    """It has a name of its own meanwhile, as another job on this machine may move the usual one."""
    temporary = daemon.temporary_name()
    name = f"{temporary}-{TEST}"
    try:
        async with host_registries() as registries:
            store = ImageStore.open(registries, job.image_store, job.read_image_stores)
            step = plan.steps[TEST]
            assert isinstance(step, AssemblyStep)
            image = None
            for mark in passes.marks(plan, step):
                image = image or await store.get(passes.CHECKED, mark, say)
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


async def given(client: DockerClient, name: str, option: str, platform: str, say: Say) -> str:
    """The id of an image. As with `docker run`, it is pulled only if Docker lacks it."""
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


def has_tests(client: DockerClient, image: str) -> bool:
    return TEST_LABEL in client.images.get(image).labels


@asynccontextmanager
async def with_tools(
    sandbox: Sandbox, plan: Plan, tests: Tests, work: Path, say: Say
) -> AsyncIterator[str]:
    """An image plus the tests' packages. What it has keeps its version, unless the stack says."""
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
    """The image's Python, and its packages."""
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

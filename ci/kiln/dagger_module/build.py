"""What `build-rocm` returns. Nothing is built until a function asks for an output."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import anyio
import dagger
from dagger import Doc, function, object_type

from kiln import STARTED
from kiln.dagger_module.hints import reporting
from kiln.dagger_module.inputs import (
    Cosign,
    Key,
    KeyPassword,
    ModuleInputs,
    Signing,
    doc_of,
    uncached,
)
from kiln.tasks import in_thread

if TYPE_CHECKING:
    from kiln.dagger_module.outputs import BuildCall

Commit = Annotated[str, Doc("The commit id, as `git rev-parse HEAD` prints it")]
Staging = Annotated[str, doc_of("staging")]
Step = Annotated[
    str, Doc("The step: toolchain, system, a component, base, kernels, engine or runtime")
]
Compiled = Annotated[str, Doc("A component's name, kernels or engine")]
Version = Annotated[
    str, Doc("The engine's version: 1.2.3, or what `git describe --tags --long --dirty` prints")
]


@object_type
@dataclass(kw_only=True)
class Build:
    """The build of one variant"""

    inputs: ModuleInputs
    variant: str
    gpu_archs: str | None
    platform: str | None
    stop: str | None = None
    described: str | None = None
    is_release: bool = False
    repository: str = ""
    commit: str | None = None
    goes_on: bool = False
    syft: dagger.File | None = None
    signing: Signing | None = None
    attaches_toolchain: bool = False
    # Whether the project's own lock must hold every pin.
    is_locked: bool = False
    checks_image: bool = True
    pushes_to: str = ""
    python: str = ""

    @function
    def with_origin(
        self,
        repository: Annotated[str, Doc("The address of the source's git repository")],
        commit: Commit,
    ) -> "Build":
        """Record the source's repository in the receipt, so that anyone can reproduce the image"""
        return replace(self, repository=repository, commit=commit)

    @function
    def with_version(self, version: Version) -> "Build":
        """Set the engine's version, which a Dagger module cannot read from git"""
        return replace(self, described=version)

    @function
    def with_python(self, version: Annotated[str, Doc("A version such as 3.12")]) -> "Build":
        """Build for another of the variant's Pythons than its first"""
        return replace(self, python=version)

    @function
    def release(self, version: Version) -> "Build":
        """Build a release: refuse uncommitted changes, an incomplete lock and direct URLs"""
        return replace(self, described=version, is_release=True)

    @function
    def keep_going(self) -> "Build":
        """After a failure, finish the steps that it does not block, and list all failures"""
        return replace(self, goes_on=True)

    @function
    def without_check(self) -> "Build":
        """Do not start the image to check it, so that the engine needs none of its layers"""
        return replace(self, checks_image=False)

    @function
    def with_push(
        self, address: Annotated[str, Doc("Where to push, as REPOSITORY[:TAG]")]
    ) -> "Build":
        """Also push the base and runtime images, so that one call gives them and the receipt"""
        return replace(self, pushes_to=address)

    @function
    def base(self) -> "Build":
        """Build only the base wheels and the base image"""
        return replace(self, stop="base")

    @function
    def target(self, step: Step) -> "Build":
        """Build only one step and the steps that it needs"""
        return replace(self, stop=step)

    @function
    def with_sbom(
        self, syft: Annotated[dagger.File, Doc("The syft program, for Linux")]
    ) -> "Build":
        """Attach an SPDX document to each image that is published or staged"""
        return replace(self, syft=syft)

    @function
    def with_signature(self, cosign: Cosign, key: Key, password: KeyPassword = None) -> "Build":
        """Sign each image that is published or staged"""
        return replace(self, signing=Signing(cosign=cosign, key=key, password=password))

    @function
    def with_toolchain(self) -> "Build":
        """Attach the toolchain to each image that is published or staged, for `reproduce`"""
        return replace(self, attaches_toolchain=True)

    @uncached
    async def plan(self) -> str:
        """Say which steps would run, and why. Nothing is built"""
        async with _opened(self) as call:
            return await call.plan()

    @uncached
    async def shard(
        self,
        step: Compiled,
        shard: Annotated[str, Doc("The share to compile, as I/N. I counts from 1 to N")],
    ) -> str:
        """Compile one share of a step into sccache, where the step's own build then finds it"""
        async with _opened(self) as call:
            return await call.shard(step, shard)

    @uncached
    async def wheels(self) -> dagger.Directory:
        """Build the wheels and no image, and return them"""
        async with _opened(self) as call:
            return await call.wheels()

    @uncached
    async def image(self) -> dagger.Container:
        """Build the image, check that the engine imports in it, and return it"""
        async with _opened(self) as call:
            return await call.image()

    @uncached
    async def service(
        self,
        args: Annotated[list[str] | None, Doc("Arguments for the image's entry point")] = None,
    ) -> dagger.Service:
        """Run the image as a service on the stack's ports. End the call with `up`"""
        async with _opened(self) as call:
            return await call.service(args)

    @uncached
    async def shell(self, step: Compiled) -> dagger.Container:
        """Return a step's container, with its sources and all that it needs"""
        async with _opened(self) as call:
            return await call.shell(step)

    @uncached
    async def terminal(self, step: Compiled) -> dagger.Container:
        """Open a terminal in a step, where `kiln-build` runs its build"""
        return (await self.shell(step)).terminal()

    @uncached
    async def test(
        self,
        areas: Annotated[list[str] | None, Doc("The test areas to run, by default all")] = None,
    ) -> str:
        """Run the stack's test areas in the test image, and fail if one fails"""
        async with _opened(self) as call:
            return await call.test(areas)

    @uncached
    async def output(self) -> dagger.Directory:
        """Build everything, and return wheels/, the receipt, the reports and a release's sdist/"""
        async with _opened(self) as call:
            return await call.output()

    @uncached
    async def receipt(self) -> dagger.File:
        """Build everything, and return the receipt: the inputs and outputs, with their hashes"""
        async with _opened(self) as call:
            return await call.receipt()

    @uncached
    async def profile(self) -> dagger.File:
        """Build everything, and return profile.json: the critical path, and each compile's time"""
        async with _opened(self) as call:
            return await call.profile()

    @uncached
    async def summary(self) -> str:
        """Build everything, and say what each step did and how to get the outputs"""
        async with _opened(self) as call:
            return await call.summary()

    @uncached
    async def sync(self) -> str:
        """Build everything. This runs when a call asks for no output"""
        async with _opened(self) as call:
            return await call.sync()

    @uncached
    async def publish(
        self,
        address: Annotated[
            str, Doc("Where to push, as REPOSITORY[:TAG]. The default tag is the variant")
        ],
        username: Annotated[str, Doc("The user name for the registry")] = "",
        password: Annotated[dagger.Secret | None, Doc("The password for the registry")] = None,
    ) -> str:
        """Push the checked image, and return its reference with the digest"""
        async with _opened(self, (address, username, password)) as call:
            return await call.publish(address)

    @uncached
    async def stage(
        self,
        commit: Commit,
        staging: Staging = "",
    ) -> str:
        """Push the checked images to the staging repository, for `manifest` and `promote`"""
        async with _opened(self) as call:
            return await call.stage(commit, staging)

    @uncached
    async def log(self, step: Compiled) -> str:
        """Return the full log of a step's latest run with these inputs, or else with any"""
        async with _opened(self) as call:
            return await call.log(step)

    @uncached
    async def refused(self) -> dagger.Directory:
        """Build everything, and return what the gates refuse, in a folder for each step"""
        async with _opened(self) as call:
            return await call.refused()


@asynccontextmanager
async def _opened(
    build: Build, login: tuple[str, str, dagger.Secret | None] | None = None
) -> "AsyncIterator[BuildCall]":
    from kiln.dagger_module import volume_service
    from kiln.dagger_module.spans import quietly
    from kiln.report.profile import recording, timed

    with reporting(), recording(STARTED):
        # The engine starts the store's server while the rest of kiln is imported.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_thread, lambda: import_module("kiln.dagger_module.outputs"))
            with quietly("start the store"), timed("start the store"):
                await volume_service.started()
        from kiln.dagger_module.outputs import BuildCall

        yield await BuildCall.open(build, login)

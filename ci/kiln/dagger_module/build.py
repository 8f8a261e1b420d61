"""What `build-rocm` returns. Nothing is built until a function asks for an output."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import dagger
from dagger import Doc, function, object_type

from kiln.build import on_dagger
from kiln.build.context import Context
from kiln.build.delivery import Delivery, Destination
from kiln.build.main import Outputs, build
from kiln.build.results import Results
from kiln.builders.dagger import DaggerBuilder
from kiln.builders.protocol import Task
from kiln.dagger_module.inputs import SOURCE, ModuleInputs, reporting, say_always, uncached
from kiln.errors import InputError
from kiln.lock import locked_plan
from kiln.oci.logins import Login
from kiln.oci.reference import Reference
from kiln.plan.planner import Request
from kiln.plan.revision import NO_REVISION, Clone, Revision
from kiln.plan.steps import BuildStep, Plan
from kiln.receipt import RECEIPT, Receipt
from kiln.release.channel import is_among, whole_commit_id
from kiln.release.images.layout import layouts
from kiln.stack.loaded import LoadedStack

Commit = Annotated[str, Doc("The commit id, as `git rev-parse HEAD` prints it")]
Staging = Annotated[str, Doc("The staging repository, by default the stack's release.staging")]
Step = Annotated[
    str, Doc("The step: toolchain, system, a component, base, kernels, engine or runtime")
]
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
    def release(self, version: Version) -> "Build":
        """Build a release: refuse uncommitted changes, an incomplete lock and direct URLs"""
        return replace(self, described=version, is_release=True)

    @function
    def keep_going(self) -> "Build":
        """After a failure, finish the steps that it does not block, and list all failures"""
        return replace(self, goes_on=True)

    @function
    def base(self) -> "Build":
        """Build only the base wheels and the base image"""
        return replace(self, stop="base")

    @function
    def target(self, step: Step) -> "Build":
        """Build only one step and the steps that it needs"""
        return replace(self, stop=step)

    @uncached
    async def wheels(self) -> dagger.Directory:
        """Build the wheels and no image, and return them"""
        with reporting():
            plan, context = await self._plan(images=False)
            return (await _output(plan, context)).directory("wheels")

    @uncached
    async def image(self) -> dagger.Container:
        """Build the image, check that the engine imports in it, and return it"""
        with reporting():
            plan, context = await self._plan()
            _require_image(plan)
            results, _ = await _build(plan, context, Outputs())
            return await on_dagger.container_of(results, context, _builder(context))

    @uncached
    async def output(self) -> dagger.Directory:
        """Build everything, and return wheels/, the receipt and the reports"""
        with reporting():
            plan, context = await self._plan()
            return await _output(plan, context)

    @uncached
    async def receipt(self) -> dagger.File:
        """Build everything, and return the receipt: the inputs and outputs, with their hashes"""
        return (await self.output()).file(RECEIPT)

    @uncached
    async def sync(self) -> str:
        """Build everything. This runs when a call asks for no output"""
        # The CLI expects an id of whatever it syncs.
        return str(await (await self.output()).id())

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
        with reporting():
            reference = Reference.to_write(address, "--address")
            logins = {}
            if password:
                logins[reference.registry] = Login(username, await password.plaintext())
            plan, context = await self._plan(logins=logins)
            _require_image(plan)
            # Dagger's own publish stamps the time, and so never gives the same digest twice.
            outputs = Outputs(images=Destination(push=reference, target_only=True))
            _, receipt = await _build(plan, context, outputs)
            return str(receipt.images[plan.target].pushed)

    @uncached
    async def stage(
        self,
        commit: Commit,
        staging: Staging = "",
    ) -> str:
        """Push the checked images to the staging repository, for `manifest` and `promote`"""
        with reporting():
            loaded, plan, context = await replace(self, commit=self.commit or commit)._load()
            if not is_among(whole_commit_id(commit), [plan.revision.commit or commit]):
                raise InputError(
                    f"--version is of commit {plan.revision.commit}, not {commit}", "Correct one."
                )
            (layout,) = layouts(loaded, [self.variant], staging)
            _, receipt = await _build(plan, context, Outputs(stage=layout, commit=commit))
            return str(receipt.images["runtime"].staged)

    @uncached
    async def log(self, step: Annotated[str, Doc("A component's name, kernels or engine")]) -> str:
        """Return the full log of a step's latest run on this Dagger engine, failed or not"""
        with reporting():
            plan, context = await replace(self, stop=step)._plan()
            found, task = plan.steps.get(step), Task(context.work, context.logs / "latest")
            if isinstance(found, BuildStep):
                await _builder(context).recover_log(found, task)
            if not task.log.exists():
                raise InputError(f'"{step}" has left no log on this engine', "Build it first.")
            return task.log.read_text(errors="replace")

    @uncached
    async def refused(self) -> dagger.Directory:
        """Build everything, and return what the gates refuse, in a folder for each step"""
        with reporting():
            plan, context = await replace(self, goes_on=True)._plan()
            folder = context.work / ".refused"
            try:
                await _build(plan, replace(context, refused=folder), Outputs())
            except Exception:
                if not folder.exists():
                    raise
                return ModuleInputs.directory(folder)
            raise InputError("no gate refuses anything", "Ask for `output` or `wheels` instead.")

    async def _plan(
        self, *, images: bool = True, logins: Mapping[str, Login] | None = None
    ) -> tuple[Plan, Context]:
        return (await self._load(images=images, logins=logins))[1:]

    async def _load(
        self, *, images: bool = True, logins: Mapping[str, Login] | None = None
    ) -> tuple[LoadedStack, Plan, Context]:
        loaded, context = await self.inputs.open(logins, self.variant, self.platform)
        revision = NO_REVISION if self.described is None else Revision.parse(self.described)
        if self.commit:
            dirty = None if revision.changes is None else bool(revision.changes)
            clone = Clone(SOURCE, self.repository, whole_commit_id(self.commit), dirty)
            revision = replace(revision, commit=revision.commit or clone.commit, clones=(clone,))
        request = Request(
            self.variant,
            self.gpu_archs,
            self.platform,
            self.stop,
            images,
            revision,
            self.is_release,
        )
        if loaded.stack.notice:
            say_always(loaded.stack.notice.strip())
        plan = await locked_plan(loaded, request, context.fetcher, context.progress.say)
        return loaded, plan, replace(context, keep_going=self.goes_on)


def _builder(context: Context) -> DaggerBuilder:
    assert isinstance(context.builder, DaggerBuilder)
    return context.builder


def _require_image(plan: Plan) -> None:
    if not plan.image_targets:
        raise InputError(f'the step "{plan.target}" makes no image', "Ask for its wheels instead.")


async def _build(plan: Plan, context: Context, outputs: Outputs) -> tuple[Results, Receipt]:
    return await build(plan, context, outputs, _check)


async def _check(results: Results, context: Context, _: Destination) -> Delivery:
    await on_dagger.check(results, context, _builder(context))
    return Delivery()


async def _output(plan: Plan, context: Context) -> dagger.Directory:
    await _build(plan, context, Outputs(out := context.work / ".out"))
    return ModuleInputs.directory(out)

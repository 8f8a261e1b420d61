"""What the functions of a build do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dagger
from dagger import dag

from kiln.builders.dagger import LATEST_LOG, run_in
from kiln.builders.protocol import Task
from kiln.dagger_module import attesting, outputs, pins
from kiln.dagger_module.build import Build
from kiln.dagger_module.commands import COMMANDS, SOURCE
from kiln.dagger_module.inputs import ModuleInputs
from kiln.dagger_module.opening import builder_of
from kiln.dagger_module.spans import quietly, say_always
from kiln.dagger_module.uploads import LARGE
from kiln.dagger_module.volume import VolumeStore
from kiln.errors import InputError
from kiln.execute import executor
from kiln.execute.build import Outputs, build
from kiln.execute.check import Trial
from kiln.execute.context import Context
from kiln.execute.delivery import Delivery, Destination, Extras
from kiln.execute.results import Results
from kiln.masking import hide_login
from kiln.oci.reference import Login, Reference
from kiln.plan.actions import scoped
from kiln.plan.changes import without_history
from kiln.plan.planner import Request
from kiln.plan.revision import NO_REVISION, Clone, Revision
from kiln.plan.steps import AssemblyStep, BuildStep, Plan
from kiln.receipt import RECEIPT, Receipt
from kiln.release.channel import is_among, whole_commit_id
from kiln.release.images.layout import layouts
from kiln.stack.loaded import LoadedStack
from kiln.stack.validation import TEST


@dataclass(frozen=True)
class Building:
    build: Build

    def _with(self, **changes: Any) -> "Building":
        return Building(replace(self.build, **changes))

    async def wheels(self) -> dagger.Directory:
        plan, context = await self._plan(images=False)
        results, _ = await self._build(plan, context, Outputs())
        return await outputs.wheels(results, context)

    async def image(self) -> dagger.Container:
        return await self._container(*await self._plan())

    async def service(self, args: list[str] | None) -> dagger.Service:
        plan, context = await self._plan()
        step = plan.steps[plan.target]
        if not (isinstance(step, AssemblyStep) and step.launch.ports):
            raise InputError("the image has no port", "Add runtime.ports to the stack.")
        container = await self._container(plan, context)
        for number, _, kind in (port.partition("/") for port in step.launch.ports):
            protocol = dagger.NetworkProtocol((kind or "tcp").upper())
            container = container.with_exposed_port(int(number), protocol=protocol)
        return container.as_service(args=args or None, use_entrypoint=True)

    async def shell(self, step: str) -> dagger.Container:
        plan, context = await self._with(stop=step)._plan()
        executor.require_container(plan)
        return await builder_of(context).shell(*await executor.prepare_container(plan, context))

    async def test(self, areas: list[str] | None) -> str:
        from kiln.dagger_module import testing

        loaded, context = await self._open()
        choices = testing.choose(loaded, areas or (), context.fetcher.settings)
        if not any(each.runs for each in choices):
            return "The stack has no test area that runs without a GPU."
        plan, context = await self._with(stop=TEST)._plan_of(loaded, context)
        return await testing.run(loaded, choices, await self._container(plan, context), context)

    async def output(self) -> dagger.Directory:
        plan, context = await self._plan()
        out = context.work / ".out"
        results, _ = await self._build(plan, context, Outputs(out, wheels=(), adds_wheels=True))
        return await outputs.with_wheels(out, results, context)

    async def receipt(self) -> dagger.File:
        _, receipt = await self._build(*await self._plan(), Outputs())
        return dag.file(RECEIPT, receipt.text())

    async def summary(self) -> str:
        plan, context = await self._plan()
        _, receipt = await self._build(plan, context, Outputs())
        return outputs.summary(receipt, plan, self._command(plan))

    async def sync(self) -> str:
        say_always(text := await self.summary())
        # The CLI expects an id of whatever it syncs.
        with quietly("done"):
            return str(await dag.directory().with_new_file("summary.txt", text).id())

    async def publish(self, address: str, username: str, password: dagger.Secret | None) -> str:
        reference = Reference.to_write(address, "--address")
        logins = {}
        if password:
            logins[reference.registry] = Login(username, await password.plaintext())
        plan, context = await self._plan(logins=logins)
        _require_image(plan)
        # Dagger's own publish stamps the time, and so never gives the same digest twice.
        images = Destination(push=reference, target_only=True)
        _, receipt = await self._build(plan, context, Outputs(images=images))
        return str(receipt.images[plan.target].pushed)

    async def stage(self, commit: str, staging: str) -> str:
        loaded, plan, context = await self._with(commit=self.build.commit or commit)._load()
        if not is_among(whole_commit_id(commit), [plan.revision.commit or commit]):
            raise InputError(
                f"--version is of commit {plan.revision.commit}, not {commit}", "Correct one."
            )
        (layout,) = layouts(loaded, [self.build.variant], staging)
        _, receipt = await self._build(plan, context, Outputs(stage=layout, commit=commit))
        return str(receipt.images["runtime"].staged)

    async def log(self, step: str) -> str:
        plan, context = await self._with(stop=step)._plan()
        found = scoped(plan, context.stores.own.location).steps.get(step)
        task = Task(context.work, context.logs / "latest")
        if isinstance(found, BuildStep):
            # Another checkout may have run the step since.
            await builder_of(context).recover_log(
                found, task, f"logs/{found.for_container.key}", LATEST_LOG
            )
        if not task.log.exists():
            raise InputError(f'"{step}" has left no log on this engine', "Build it first.")
        return task.log.read_text(errors="replace")

    async def refused(self) -> dagger.Directory:
        plan, context = await self._with(goes_on=True)._plan()
        folder = context.work / ".refused"
        try:
            await self._build(plan, replace(context, refused=folder), Outputs())
        except Exception:
            if not folder.exists():
                raise
            return ModuleInputs.directory(folder)
        raise InputError("no gate refuses anything", "Ask for `output` or `wheels` instead.")

    async def _build(
        self, plan: Plan, context: Context, wanted: Outputs
    ) -> tuple[Results, Receipt]:
        images = replace(wanted.images, check=self.build.checks_image)
        if self.build.pushes_to and not images.push:
            images = replace(images, push=Reference.to_write(self.build.pushes_to, "--address"))
        if images.push or wanted.stage:
            images = replace(images, extras=await self._extras(context))
        return await build(plan, context, replace(wanted, images=images), _check)

    async def _extras(self, context: Context) -> Extras:
        sbom = await attesting.sbom(self.build.syft) if self.build.syft else None
        sign = await attesting.signer(self.build.signing, context) if self.build.signing else None
        return Extras(self.build.attaches_toolchain, sbom, sign)

    async def _container(self, plan: Plan, context: Context) -> dagger.Container:
        _require_image(plan)
        results, _ = await self._build(plan, context, Outputs())
        with quietly("hand the image to the engine"):
            return await _pulled(results, context)

    def _command(self, plan: Plan) -> str:
        """This call, as far as the module knows it."""
        is_usual = plan.variant in ("rocm", "cuda", "cpu")
        words = [f"build-{plan.variant}"] if is_usual else ["build", "--variant", plan.variant]
        given = {"--gpu-archs": self.build.gpu_archs, "--platform": self.build.platform}
        words += [word for option in given.items() if option[1] for word in map(str, option)]
        words += [word for use in self.build.inputs.uses for word in ("--use", hide_login(use))]
        if self.build.described:
            words += [
                "release" if self.build.is_release else "with-version",
                "--version",
                self.build.described,
            ]
        words += ["with-python", "--version", self.build.python] if self.build.python else []
        words += ["target", "--step", self.build.stop] if self.build.stop else []
        return COMMANDS.call(*words)

    async def _plan(
        self, *, images: bool = True, logins: Mapping[str, Login] | None = None
    ) -> tuple[Plan, Context]:
        return (await self._load(images=images, logins=logins))[1:]

    async def _load(
        self, *, images: bool = True, logins: Mapping[str, Login] | None = None
    ) -> tuple[LoadedStack, Plan, Context]:
        loaded, context = await self._open(logins)
        return loaded, *await self._plan_of(loaded, context, images=images)

    async def _open(self, logins: Mapping[str, Login] | None = None) -> tuple[LoadedStack, Context]:
        loaded, context = await self.build.inputs.open(
            logins, self.build.variant or None, self.build.platform
        )
        if self.build.python and loaded.with_python:
            loaded = loaded.with_python(self.build.python)
        if self.build.is_release and isinstance(own := context.stores.own, VolumeStore):
            context = replace(context, stores=replace(context.stores, own=own.of_releases()))
        return loaded, replace(context, keep_going=self.build.goes_on)

    async def _plan_of(
        self, loaded: LoadedStack, context: Context, *, images: bool = True
    ) -> tuple[Plan, Context]:
        revision = (
            NO_REVISION if self.build.described is None else Revision.parse(self.build.described)
        )
        if os.path.lexists(SOURCE / ".git"):
            is_described = bool(revision.commit)
            found = without_history(SOURCE, loaded.own_files, LARGE, is_described=is_described)
            revision = replace(revision, changes=(*(revision.changes or ()), *found))
        if self.build.commit:
            dirty = None if revision.changes is None else bool(revision.changes)
            clone = Clone(SOURCE, self.build.repository, whole_commit_id(self.build.commit), dirty)
            revision = replace(revision, commit=revision.commit or clone.commit, clones=(clone,))
        request = Request(
            loaded.variant,
            self.build.gpu_archs,
            self.build.platform,
            self.build.stop,
            images,
            revision,
            self.build.is_release,
        )
        if loaded.stack.notice:
            say_always(loaded.stack.notice.strip())
        frozen = self.build.is_locked or self.build.is_release
        return await pins.planned(loaded, request, context, frozen=frozen)


def _require_image(plan: Plan) -> None:
    if not plan.image_targets:
        raise InputError(f'the step "{plan.target}" makes no image', "Ask for its wheels instead.")


async def _pulled(results: Results, context: Context) -> dagger.Container:
    image = results.images[results.plan.target]
    return await builder_of(context).pulled(image, context.registries, context.work)


async def _check(
    results: Results, context: Context, _: Destination, trial: Trial | None
) -> Delivery:
    assert trial is not None
    with context.progress.running("check"):
        async with builder_of(context).connect():
            await trial(partial(run_in, await _pulled(results, context)))
    return Delivery()

"""What the functions of a build return. No stored wheel passes through a function."""

import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import dagger
from dagger import dag

from kiln.builders import jobs
from kiln.builders.dagger import LATEST_LOG
from kiln.builders.protocol import Task
from kiln.commands.build import Job, build_request, open_job, outputs_for, releases_sdist
from kiln.commands.options import BuildOptions
from kiln.commands.plan import forecast
from kiln.dagger_module.checkouts import export_tree
from kiln.dagger_module.environment import SIGNING_KEY, ModuleEnvironment, builder_of
from kiln.dagger_module.hints import CALL
from kiln.dagger_module.inputs import SCRATCH, engine_directory
from kiln.dagger_module.spans import SpanProgress, quietly, say_always
from kiln.dagger_module.volume import Volume
from kiln.errors import InputError, KilnError
from kiln.execute.build import Outputs
from kiln.execute.results import Results
from kiln.oci.reference import Login, Reference
from kiln.plan.actions import scoped
from kiln.plan.steps import SDIST, WORKSPACE, AssemblyStep, BuildStep, Plan
from kiln.receipt import RECEIPT, Receipt
from kiln.release.channel import is_among, whole_commit_id
from kiln.report.build_report import short_profile
from kiln.report.profile import Profile, recording
from kiln.report.text import duration
from kiln.settings import Settings
from kiln.sources.checkout import OUTPUT_MARKER
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import Runnable
from kiln.tasks import in_thread
from kiln.testing.sandbox import LOG, OUT, PRELUDE, Finished

if TYPE_CHECKING:
    from kiln.commands.test import TestRun
    from kiln.dagger_module.build import Build

# How many characters of a failed test's output an error shows.
_QUOTED = 2000


@dataclass(frozen=True)
class BuildCall:
    """A `Build` whose stack is loaded. Each public method is the Dagger function of that name."""

    build: "Build"
    env: ModuleEnvironment
    loaded: LoadedStack
    options: BuildOptions

    @classmethod
    async def open(
        cls, build: "Build", login: tuple[str, str, dagger.Secret | None] | None = None
    ) -> "BuildCall":
        """`login` is an image's address, and the user name and password for its registry."""
        logins = {}
        if login:
            registry = Reference.to_write(login[0], "--address").registry
            logins = {registry: Login(login[1], await login[2].plaintext())} if login[2] else {}
        if build.pushes_to:
            Reference.to_write(build.pushes_to, "--address")
        env = await ModuleEnvironment.open(build.inputs, logins=logins)
        env.origin = (build.repository, build.commit) if build.commit else None
        env.signing, env.syft = build.signing, build.syft
        options = replace(
            env.options,
            gpu_archs=build.gpu_archs,
            target=build.stop,
            version=build.described,
            release=build.is_release,
            locked=build.is_locked,
            keep_going=build.goes_on,
            check=build.checks_image,
            push=build.pushes_to,
        )
        loaded = env.load_stack(build.variant, build.inputs.uses, build.platform, build.python)
        CALL.build = _words_of(build, loaded.variant)
        return cls(build, env, loaded, options)

    async def plan(self) -> str:
        async with self.env.resolving_pins(self.loaded):
            found = await forecast(self.env, self.loaded, self.options)
        for warning in found.warnings:
            say_always(CALL.completed(f"warning: {warning}"))
        return str(found)

    async def shard(self, step: str, shard: str) -> str:
        from kiln.commands.shard import run_shard

        return await run_shard(self.env, self.loaded, replace(self.options, target=step), shard)

    async def wheels(self) -> dagger.Directory:
        async with self._job(images=False) as job:
            results, _ = await self._run(job)
            return await _wheels(await self.env.volume(), results)

    async def image(self) -> dagger.Container:
        async with self._job() as job:
            return await self._container(job)

    async def service(self, args: list[str] | None) -> dagger.Service:
        async with self._job() as job:
            step = job.plan.steps[job.plan.target]
            if not (isinstance(step, AssemblyStep) and step.launch.ports):
                raise InputError("the image has no port", "Add runtime.ports to the stack.")
            container = await self._container(job)
        for number, _, kind in (port.partition("/") for port in step.launch.ports):
            protocol = dagger.NetworkProtocol((kind or "tcp").upper())
            container = container.with_exposed_port(int(number), protocol=protocol)
        return container.as_service(args=args or None, use_entrypoint=True)

    async def shell(self, step: str) -> dagger.Container:
        async with self._with(target=step)._job() as job:
            return await builder_of(job.context).shell(*await job.prepare_shell())

    async def test(self, areas: list[str] | None) -> str:
        from kiln.commands.test import RUNS, TestOptions, TestRun

        nothing, tests = (
            "The stack has no test area that runs without a GPU.",
            self.loaded.stack.tests,
        )
        if not (areas or (tests and tests.areas)):
            return nothing
        out = SCRATCH / "tests"
        run = TestRun(self.env, self.loaded, self.options, TestOptions(areas or ()), out)
        if not run.shards:
            return nothing
        verdict = await run.run(self._test_runners)
        if failed := [each.shard.name for each in verdict.outcomes if each.fails_the_run]:
            said = (out / RUNS / failed[0] / LOG).read_text(errors="replace")[-_QUOTED:]
            raise KilnError(
                f"{verdict.text()}\n{failed[0]} ended with:\n{said}", "Fix those tests."
            )
        return verdict.text()

    async def output(self) -> dagger.Directory:
        async with self._job() as job:
            out = job.context.work / ".out"
            outputs = replace(await self._outputs(), folder=out, wheels=(), adds_wheels=True)
            results, _ = await self._run(job, outputs)
            with (out / OUTPUT_MARKER).open("a", encoding="utf-8") as marker:
                marker.writelines(f"{each.files.name}\n" for each in results.public_wheels.values())
            wheels = await _wheels(await self.env.volume(), results, "wheels/")
        if (
            job.request.release
            and job.plan.target in ("runtime", "wheels")
            and releases_sdist(self.loaded)
        ):
            sdist = self._with(target=SDIST, push=None)
            with recording(anew=True):
                async with sdist._job() as job:
                    await self._run(job, replace(await sdist._outputs(), folder=out / SDIST))
        with quietly("collect the reports"):
            return await wheels.with_directory("/", engine_directory(out)).sync()

    async def receipt(self) -> dagger.File:
        async with self._job() as job:
            _, receipt = await self._run(job)
        return dag.file(RECEIPT, receipt.text())

    async def profile(self) -> dagger.File:
        with recording() as whole:
            async with self._job() as job:
                await self._run(job)
        return dag.file("profile.json", json.dumps(Profile.of(whole).document(), indent=2) + "\n")

    async def summary(self) -> str:
        with recording() as whole:
            async with self._job() as job:
                _, receipt = await self._run(job)
        return CALL.completed(_summary(receipt, job.plan, Profile.of(whole)))

    async def sync(self) -> str:
        say_always(text := await self.summary())
        # The CLI expects an id of whatever it syncs.
        with quietly("done"):
            return str(await dag.directory().with_new_file("summary.txt", text).id())

    async def publish(self, address: str) -> str:
        # Dagger's own publish stamps the time, and so never gives the same digest twice.
        outputs = await self._with(push=address)._outputs()
        async with self._job() as job:
            _require_image(job.plan)
            images = replace(outputs.images, target_only=True)
            _, receipt = await self._run(job, replace(outputs, images=images))
        return str(receipt.images[job.plan.target].pushed)

    async def stage(self, commit: str, staging: str) -> str:
        self.env.origin = self.env.origin or ("", commit)
        outputs = await self._with(stage=True, staging=staging)._outputs()
        async with self._job() as job:
            built = job.plan.revision.commit
            if not is_among(whole_commit_id(commit), [built or commit]):
                raise InputError(f"--version is of commit {built}, not {commit}", "Correct one.")
            _, receipt = await self._run(job, replace(outputs, commit=commit))
        return str(receipt.images["runtime"].staged)

    async def log(self, step: str) -> str:
        async with self._with(target=step)._job() as job:
            plan, context = job.plan, job.context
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
        async with self._with(keep_going=True)._job() as job:
            try:
                await self._run(job)
            except Exception:
                if not ((folder := job.context.refused) and folder.exists()):
                    raise
                return engine_directory(folder)
        raise InputError("no gate refuses anything", "Ask for `output` or `wheels` instead.")

    def _with(self, **changes: Any) -> "BuildCall":
        return replace(self, options=replace(self.options, **changes))

    def _job(self, *, images: bool = True) -> AbstractAsyncContextManager[Job]:
        request = replace(build_request(self.env, self.loaded, self.options), images=images)
        return open_job(self.env, self.loaded, self.options, request)

    async def _outputs(self) -> Outputs:
        """The attachments apply only to a function that pushes, and the others ignore them."""
        options, build = self.options, self.build
        if options.push or options.stage:
            options = replace(
                options,
                attach_toolchain=build.attaches_toolchain,
                sbom=bool(build.syft),
                sign=SIGNING_KEY if build.signing else None,
            )
        return await outputs_for(self.env, self.loaded, options)

    async def _container(self, job: Job) -> dagger.Container:
        _require_image(job.plan)
        results, _ = await self._run(job)
        with quietly("hand the image to the engine"):
            image, context = results.images[results.plan.target], job.context
            return await builder_of(context).pulled(image, context.registries, context.work)

    @asynccontextmanager
    async def _test_runners(self, run: "TestRun") -> "AsyncIterator[Sequence[_TestRunner]]":
        async with replace(self, options=run.build)._job() as job:
            image = await self._container(job)
        scripts = jobs.write_job(job.context.work / ".scripts", ("enter.sh", "kiln_shard.py"), {})
        image = image.with_mounted_directory("/kiln", engine_directory(scripts))
        for name, value in run.variables.items():
            image = image.with_env_variable(name, value)
        yield [_TestRunner(image.with_workdir(WORKSPACE), job.context.fetcher.settings)]

    async def _run(self, job: Job, outputs: Outputs | None = None) -> tuple[Results, Receipt]:
        """Runs the build, and repeats the warnings of what was cached."""
        results, receipt = await job.run(outputs or await self._outputs())
        progress = job.context.progress
        assert isinstance(progress, SpanProgress)
        warnings = [f"{step.name}: {text}" for step in receipt.steps for text in step.warnings]
        if image := receipt.images.get(job.plan.target):
            volume, name = await self.env.volume(), f"warnings/{image.digest.partition(':')[2]}"
            if progress.check_warnings is None:
                kept = await in_thread(volume.read, name)
                warnings += json.loads(kept or "[]")
            else:
                await in_thread(volume.write, name, json.dumps(progress.check_warnings).encode())
        for text in warnings:
            if text not in progress.warnings:
                progress.warn(text)
        return results, receipt


@dataclass(frozen=True)
class _TestRunner:
    """Runs a test area's command on the Dagger engine."""

    image: dagger.Container
    settings: Settings

    async def run(self, spec: Runnable, env: Mapping[str, str], folder: Path) -> Finished:
        folder.mkdir(parents=True)
        container = self.image.with_directory(OUT, dag.directory(), permissions=0o777)
        for name, value in {**spec.env, **env, "KILN_OUT": OUT}.items():
            container = container.with_env_variable(name, value)
        for name in spec.secrets:
            secret = dag.set_secret(f"test-{name}", self.settings.secrets[name])
            container = container.with_secret_variable(name, secret)
        mounts = self.settings.for_commands(online=True).mounts() if spec.network else {}
        for name, text in mounts.items():
            secret = dag.set_secret(name, text)
            container = container.with_mounted_secret(f"/run/secrets/{name}", secret, mode=0o444)
        command = ["sh", "/kiln/enter.sh", "sh", "-c", PRELUDE, "sh", spec.command]
        code, output, started = None, "", time.monotonic()
        # Dagger caches a run that passed, and never one that failed.
        with quietly(f"test {folder.name}"), anyio.move_on_after(spec.timeout):
            try:
                done = container.with_exec(command)
                output = await done.combined_output()
                await export_tree(done.directory(OUT), folder)
                code = 0
            except dagger.ExecError as error:
                code, output = error.exit_code, f"{error.stdout}\n{error.stderr}"
        (folder / LOG).unlink(missing_ok=True)
        (folder / LOG).write_text(output, encoding="utf-8")
        return Finished(code, time.monotonic() - started, b"")


def _require_image(plan: Plan) -> None:
    if not plan.image_targets:
        raise InputError(f'the step "{plan.target}" makes no image', "Ask for its wheels instead.")


async def _wheels(volume: Volume, results: Results, folder: str = "") -> dagger.Directory:
    """A directory of the wheels. The largest come first, so that the engine caches most of it."""
    directory = dag.directory()
    files = {name: output.files for name, output in results.public_wheels.items()}
    for step in sorted(files, key=lambda name: (name == "engine", -files[name].record.size)):
        ((file, sha256),) = files[step].record.files.items()
        if not await in_thread(volume.has, sha256):
            await in_thread(volume.add, sha256, await in_thread(files[step].path))
        wheel = volume.directory(sha256, folder + Path(file).name)
        directory = directory.with_directory("/", wheel)
    with quietly("collect the wheels"):
        return await directory.sync()


def _words_of(build: "Build", variant: str) -> list[str]:
    """The functions and arguments that give this build again, without those that publish it."""
    words = CALL.build_function(variant)
    given = {"--gpu-archs": build.gpu_archs, "--platform": build.platform}
    words += [word for flag, value in given.items() if value for word in (flag, value)]
    if build.described:
        words += ["release" if build.is_release else "with-version", "--version", build.described]
    words += ["with-python", "--version", build.python] if build.python else []
    words += [] if build.checks_image else ["without-check"]
    return words + (["target", "--step", build.stop] if build.stop else [])


def _summary(receipt: Receipt, plan: Plan, profile: Profile) -> str:
    made = {wheel.step: wheel.filename for wheel in receipt.wheels}
    made |= {name: image.digest[:19] for name, image in receipt.images.items()}
    width, lines = max(len(step.name) for step in receipt.steps), [f"Built {plan}"]
    for step in receipt.steps:
        took = f" in {duration(step.seconds)}" if step.seconds else ""
        state = "cached" if step.cached else f"built{took} ({', '.join(step.reasons)})"
        lines.append(f"  {step.name:<{width}}  {state}  {made.get(step.name, '')}".rstrip())
    lines += [f"Pushed {each.pushed}" for each in receipt.images.values() if each.pushed]
    lines.append(short_profile(profile))
    following = {}
    if receipt.wheels:
        following["Export the wheels"] = "wheels export --path dist/wheels --wipe"
    if isinstance(image := plan.steps[plan.target], AssemblyStep):
        following["Run the image"] = "service up" if image.launch.ports else "image terminal"
    lines += [f"{what}: {CALL.of_build(*rest.split())}" for what, rest in following.items()]
    return "\n".join(lines)

"""What the functions of a build return. No stored wheel passes through a function."""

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
from kiln.commands.build import Job, build_request, open_job, outputs_for
from kiln.commands.options import BuildOptions
from kiln.dagger_module.checkouts import export_tree
from kiln.dagger_module.environment import SIGNING_KEY, ModuleEnvironment, builder_of
from kiln.dagger_module.hints import CALL
from kiln.dagger_module.inputs import SCRATCH, engine_directory
from kiln.dagger_module.spans import quietly, say_always
from kiln.dagger_module.volume import Volume
from kiln.errors import InputError, KilnError
from kiln.execute.build import Outputs
from kiln.execute.results import Results
from kiln.masking import hide_login
from kiln.oci.reference import Login, Reference
from kiln.plan.actions import scoped
from kiln.plan.steps import WORKSPACE, AssemblyStep, BuildStep, Plan
from kiln.receipt import RECEIPT, Receipt
from kiln.release.channel import is_among, whole_commit_id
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
        return cls(build, env, loaded, options)

    async def wheels(self) -> dagger.Directory:
        async with self._job(images=False) as job:
            results, _ = await job.run(await self._outputs())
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
            results, _ = await job.run(outputs)
            with (out / OUTPUT_MARKER).open("a", encoding="utf-8") as marker:
                marker.writelines(f"{each.files.name}\n" for each in results.public_wheels.values())
            wheels = await _wheels(await self.env.volume(), results, "wheels/")
        with quietly("collect the reports"):
            return await wheels.with_directory("/", engine_directory(out)).sync()

    async def receipt(self) -> dagger.File:
        async with self._job() as job:
            _, receipt = await job.run(await self._outputs())
        return dag.file(RECEIPT, receipt.text())

    async def summary(self) -> str:
        async with self._job() as job:
            _, receipt = await job.run(await self._outputs())
        return _summary(receipt, job.plan, self._command(job.plan))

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
            _, receipt = await job.run(replace(outputs, images=images))
        return str(receipt.images[job.plan.target].pushed)

    async def stage(self, commit: str, staging: str) -> str:
        self.env.origin = self.env.origin or ("", commit)
        outputs = await self._with(stage=True, staging=staging)._outputs()
        async with self._job() as job:
            built = job.plan.revision.commit
            if not is_among(whole_commit_id(commit), [built or commit]):
                raise InputError(f"--version is of commit {built}, not {commit}", "Correct one.")
            _, receipt = await job.run(replace(outputs, commit=commit))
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
                await job.run(await self._outputs())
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
        results, _ = await job.run(await self._outputs())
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
        return CALL.call(*words)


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


def _summary(receipt: Receipt, plan: Plan, call: str) -> str:
    """`call` is the command that gave this build."""
    made = {wheel.step: wheel.filename for wheel in receipt.wheels}
    made |= {name: image.digest[:19] for name, image in receipt.images.items()}
    width, lines = max(len(step.name) for step in receipt.steps), [f"Built {plan}"]
    for step in receipt.steps:
        took = f" in {duration(step.seconds)}" if step.seconds else ""
        state = "cached" if step.cached else f"built{took} ({', '.join(step.reasons)})"
        lines.append(f"  {step.name:<{width}}  {state}  {made.get(step.name, '')}".rstrip())
    lines += [f"Pushed {each.pushed}" for each in receipt.images.values() if each.pushed]
    following = {}
    if receipt.wheels:
        following["Export the wheels"] = "wheels export --path dist/wheels --wipe"
    if isinstance(image := plan.steps[plan.target], AssemblyStep):
        following["Run the image"] = "service up" if image.launch.ports else "image terminal"
    return "\n".join([*lines, *(f"{what}: {call} {rest}" for what, rest in following.items())])

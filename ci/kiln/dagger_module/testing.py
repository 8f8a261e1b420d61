"""Runs a stack's test areas on the Dagger engine."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio
import dagger
from dagger import dag

from kiln.builders import jobs
from kiln.dagger_module.inputs import ModuleInputs
from kiln.dagger_module.spans import quietly, say_always
from kiln.errors import InputError, KilnError
from kiln.execute.context import Context
from kiln.plan.steps import WORKSPACE
from kiln.settings import Settings
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import Runnable, Tests
from kiln.testing.areas import Changes, Choice, Shard, choose_areas, named_areas, run_shards
from kiln.testing.sandbox import LOG, OUT, PRELUDE, Finished
from kiln.testing.verdict import Verdict

_QUOTED = 2000


def choose(loaded: LoadedStack, names: Sequence[str], settings: Settings) -> list[Choice]:
    tests = loaded.stack.tests or Tests()
    every = Changes(everything="a module sees no history")
    chosen = named_areas(tests.areas, names) if names else choose_areas(tests, every)
    for name in (each.area for each in chosen):
        if tests.areas[name].gpus and names:
            raise InputError(f'"{name}" needs a GPU', "Run it with: kiln test --gpus all")
        for secret in {*tests.areas[name].secrets} - settings.secrets.keys():
            raise InputError(f'"{name}" needs the secret {secret}', "Pass it in --secrets.")
    return [
        Choice(each.area, False, "it needs a GPU") if tests.areas[each.area].gpus else each
        for each in chosen
    ]


async def run(
    loaded: LoadedStack, choices: Sequence[Choice], image: dagger.Container, context: Context
) -> str:
    areas = (loaded.stack.tests or Tests()).areas
    names = [each.area for each in choices if each.runs]
    shards = [Shard(name, areas[name], n) for name in names for n in range(areas[name].shards)]
    scripts = jobs.write_job(context.work / ".scripts", ("enter.sh", "kiln_shard.py"), {})
    image = image.with_mounted_directory("/kiln", ModuleInputs.directory(scripts))
    image = image.with_env_variable("KILN_VARIANT", loaded.variant).with_workdir(WORKSPACE)
    image = image.with_env_variable("KILN_BACKEND", loaded.toolchain.backend)
    runs = context.work / ".runs"
    outcomes = await run_shards(_Runner(image, context.fetcher.settings), shards, runs, say_always)
    verdict = Verdict(
        f"{loaded.stack.name} {loaded.variant} on {loaded.platform}", choices, outcomes
    )
    if failed := [each.shard.name for each in outcomes if each.fails_the_run]:
        said = (runs / failed[0] / LOG).read_text(errors="replace")[-_QUOTED:]
        raise KilnError(f"{verdict.text()}\n{failed[0]} ended with:\n{said}", "Fix those tests.")
    return verdict.text()


@dataclass(frozen=True)
class _Runner:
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
                await done.directory(OUT).export(str(folder))
                code = 0
            except dagger.ExecError as error:
                code, output = error.exit_code, f"{error.stdout}\n{error.stderr}"
        (folder / LOG).unlink(missing_ok=True)
        (folder / LOG).write_text(output, encoding="utf-8")
        return Finished(code, time.monotonic() - started, b"")

"""Hands a build's outputs to the caller. No stored wheel passes through the function."""

from pathlib import Path

import dagger
from dagger import dag

from kiln.dagger_module.inputs import ModuleInputs
from kiln.dagger_module.opening import volume_of
from kiln.dagger_module.spans import quietly
from kiln.execute.context import Context
from kiln.execute.results import Results
from kiln.plan.steps import AssemblyStep, Plan
from kiln.receipt import Receipt
from kiln.report.text import duration
from kiln.sources.checkout import OUTPUT_MARKER
from kiln.tasks import in_thread


async def wheels(results: Results, context: Context, folder: str = "") -> dagger.Directory:
    """The largest come first, so that the engine's cache has the directory up to what changed."""
    volume, directory = volume_of(context), dag.directory()
    files = {name: output.files for name, output in results.public_wheels.items()}
    for step in sorted(files, key=lambda name: (name == "engine", -files[name].record.size)):
        ((file, sha256),) = files[step].record.files.items()
        if not await in_thread(volume.has, sha256):
            await in_thread(volume.add, sha256, await in_thread(files[step].path))
        wheel = volume.directory(sha256, folder + Path(file).name)
        directory = directory.with_directory("/", wheel)
    with quietly("collect the wheels"):
        return await directory.sync()


async def with_wheels(out: Path, results: Results, context: Context) -> dagger.Directory:
    """An output folder that was written without its wheels, with them."""
    with (out / OUTPUT_MARKER).open("a", encoding="utf-8") as marker:
        marker.writelines(f"{each.files.name}\n" for each in results.public_wheels.values())
    directory = await wheels(results, context, "wheels/")
    with quietly("collect the reports"):
        return await directory.with_directory("/", ModuleInputs.directory(out)).sync()


def summary(receipt: Receipt, plan: Plan, call: str) -> str:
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

"""The image action, which the builder runs, and the assemble action, which needs no container."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from kiln.builders.protocol import Task
from kiln.checks import image as checks
from kiln.errors import InputError, KilnError, ServiceError, hints
from kiln.execute import packing
from kiln.execute.context import Context
from kiln.execute.layers import ImageRunner, layers_of, system_folders
from kiln.execute.packing import WheelLayer
from kiln.execute.results import Output
from kiln.execute.runner import Run, Runner, refused_folder
from kiln.files import sha256_json
from kiln.oci.image import FOLDERS, FOREIGN, PACKAGES, SYSTEM_LABEL, Image
from kiln.oci.layers import Folders
from kiln.plan.actions import Action, is_wanted
from kiln.plan.steps import WORKSPACE, AssemblyStep, ImageRecipe, ImageStep, InstallLayer, Launch
from kiln.stack import variables
from kiln.stack.fields import PLATFORMS
from kiln.tasks import each, in_thread

# The content of that layer in a receipt, and its kind in an image store.
AFTER_WHEELS = "after_wheels"
_CREATED = "1980-01-01T00:00:00Z"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class BuildImage(ImageRunner):
    """Builds the toolchain, the system image or the tests' packages, and exports it."""

    activity = "build and export the image"

    def __init__(self, run: Run, action: Action, task: Task) -> None:
        assert isinstance(action.step, ImageStep)
        self.step, self.task, self.tag_kind = action.step, task, action.step.name
        super().__init__(run, action.key, self.step.name, self.step.inputs)
        self.is_forced = self.step.name in self.plan.forced

    async def find(self, *, download: bool = False) -> Output | None:
        """The toolchain is too large for the store, unless it is the build's target."""
        if is_wanted(self.plan, self.step):
            return await super().find(download=download)
        return await self.find_in_image_store()

    async def run(self) -> Output:
        step, context = self.step, self.context
        if step.parent:
            parent, last = self.shared.results.images[step.parent], step.image.layers[-1]
            image = await layer_on(self.shared, parent, last, "the tests' packages", self.task)
        else:
            image = normalised(await context.builder.export(step.image, self.task))
        if step.name == "system":
            image = await checked_system(self.shared, image)
        else:
            await in_thread(checks.check_toolchain, image, context.secrets, step.name)
        return Output(image=image, is_new=True)

    async def judge(self, output: Output) -> None:
        context, image = self.context, output.image
        if image and self.step.name == "system":
            with setting_aside(self.step.name, image, context):
                await checks.recheck_system(self.plan, image, context.registries, context.work)


class Assemble(Runner):
    """Makes the base, runtime or test image. It takes seconds, so only its layers are cached."""

    def __init__(self, run: Run, action: Action, task: Task) -> None:
        assert isinstance(action.step, AssemblyStep)
        self.step, self._task = action.step, task
        super().__init__(run, action.key, self.step.name, {})

    async def run(self) -> Output:
        step, images = self.step, self.shared.results.images
        unset = variables.undefined(step.env, _environment(images["system"]))
        for name, reference in unset if step.name == self.plan.target else ():
            self.warn(
                f"the image's {name} has {reference}, which is not set and so is empty. "
                "For a plain dollar sign, write \\$"
            )
        libraries = {name: self.outputs[name].facts.libraries for name in step.wheels}
        checks.check_abi(images["system"], libraries, PLATFORMS[self.plan.platform])
        packed = await each(lambda name: layers_of(self.shared, name, step), step.wheels)
        added = [layer for name in step.tools for layer in packing.layers_of(images[name])]
        added += [layer for own in packed for layer in own]
        if step.copies:
            added.append(await in_thread(self._copy_files))
        prefixes = {name: self.outputs[name].facts.prefix for name in step.prefixes}
        if step.after_wheels:
            # Without the settings that the commands do not see, a new label runs none again.
            bare = replace(step, labels={}, entrypoint=(), launch=Launch(), files=None)
            below = assemble(images["system"], added, bare, prefixes)
            runner = AfterWheels(self.shared, step.name, below, step.after_wheels, self._task)
            image = (await self.shared.output_of(runner)).image
            assert image is not None
            added += packing.layers_of(image)
        if step.files:
            added.append(await in_thread(packing.workspace_layer, step.files, self.context.work))
        return Output(image=assemble(images["system"], added, step, prefixes), is_new=True)

    async def judge(self, output: Output) -> None:
        name, context, image = self.step.name, self.context, output.image
        assert image is not None
        checks.check_settings(name, image, context.secrets)
        # The size limits are for what users pull, and so not for the test image.
        if self.step.files is None:
            with setting_aside(name, image, context):
                await checks.check_size(self.plan, name, image, context.registries, context.work)

    async def store(self, output: Output) -> Output:
        """The image's check stores it, once it has passed."""
        return output

    def _copy_files(self) -> WheelLayer:
        step, context = self.step, self.context
        layer = packing.copies_layer(step.copies, system_folders(self.shared), context.work)
        alone = packing.as_image([layer], self.plan.platform)
        checks.check_toolchain(alone, context.secrets, step.name)
        return layer


class AfterWheels(ImageRunner):
    """Runs `runtime.after_wheels` on an assembled image. Its output is that one layer."""

    tag_kind = AFTER_WHEELS
    activity = "run the commands after the wheels"

    def __init__(self, run: Run, step: str, below: Image, layer: InstallLayer, task: Task) -> None:
        inputs = {"image": below.digest, "layers": [layer.inputs]}
        super().__init__(run, sha256_json([AFTER_WHEELS, inputs]), f"{step}-commands", inputs)
        self._step, self._below, self._task = step, below, task
        self.is_forced = step in self.plan.forced
        self._layer = replace(layer, nonce=uuid.uuid4().hex) if self.is_forced else layer

    async def run(self) -> Output:
        async with self.context.builder.connect():
            image = await layer_on(self.shared, self._below, self._layer, AFTER_WHEELS, self._task)
        await in_thread(checks.check_toolchain, image, self.context.secrets, self._step)
        return Output(image=image, is_new=True)


async def recipe_on(run: Run, image: Image, layers: Sequence[InstallLayer]) -> ImageRecipe:
    """These layers on an image that kiln has. The builder pulls it if a registry has it."""
    base, held = str(image.address), None
    if not image.address:
        base = f"localhost/kiln@{image.digest}"
        held = await run.context.registries.download(image, run.context.work)
    return ImageRecipe(base, base, run.results.plan.platform, tuple(layers), held)


async def layer_on(
    run: Run, below: Image, layer: InstallLayer, description: str, task: Task
) -> Image:
    """Build one layer on an image, and return an image of that layer alone."""
    whole = await run.context.builder.export(await recipe_on(run, below, [layer]), task)
    top = WheelLayer(whole.layers[-1], whole.config["rootfs"]["diff_ids"][-1], description)
    return packing.as_image([top], run.results.plan.platform)


async def checked_system(run: Run, image: Image) -> Image:
    """Check the system image or a stage of it, and add to its config what later layers need."""
    with setting_aside("system", image, run.context):
        image = await in_thread(checks.check_system, run.results.plan, image, run.context.secrets)
    folders = await in_thread(Folders.of, image.layers)
    return Image(image.config | {FOLDERS: folders.model_dump(mode="json")}, image.layers)


@contextmanager
def setting_aside(name: str, image: Image, context: Context) -> Iterator[None]:
    """If the block refuses the image, write it as an OCI layout for the user to look at.

    That is left out if the image holds a secret, or if only a registry has one of its layers.
    """
    try:
        yield
    except ServiceError:
        raise
    except KilnError as error:
        if all(layer.path for layer in image.layers):
            with suppress(KilnError, OSError):
                checks.check_settings(name, image, context.secrets)
                checks.check_toolchain(image, context.secrets, name)
                image.write_layout(folder := refused_folder(name, context))
                error.next_step += f"\n  {hints().refused_output(folder)}"
        raise


def normalised(image: Image) -> Image:
    """An image as a builder exported it, less the builder's times and history."""
    config = {
        key: image.config[key]
        for key in ("architecture", "variant", "os", "config", "rootfs")
        if key in image.config
    }
    history = [{"created": _CREATED, "created_by": "kiln: system"} for _ in image.layers]
    return Image(config | {"created": _CREATED, "history": history}, image.layers)


def assemble(
    system: Image,
    layers: Sequence[WheelLayer],
    step: AssemblyStep,
    prefixes: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
) -> Image:
    """The system image with these layers and the step's settings. No builder leaves a trace.

    `prefixes` has the search paths of each install prefix. The default is its bin and its lib.
    """
    settings = dict(system.config.get("config") or {})
    try:
        env = variables.applied(step.env, _environment(system))
    except ValueError as error:
        raise InputError.of_value("runtime.env", error) from None
    for name, prefix in step.prefixes.items():
        paths = (prefixes or {}).get(name, {})
        env["PATH"] = ":".join([env["PATH"], *paths.get("PATH", [f"{prefix}/bin"])])
        libraries = paths.get("LD_LIBRARY_PATH", [f"{prefix}/lib"])
        env["LD_LIBRARY_PATH"] = ":".join([*libraries, env.get("LD_LIBRARY_PATH", "")]).rstrip(":")
    settings["Env"] = [f"{name}={value}" for name, value in sorted(env.items())]
    settings["Labels"] = (
        (settings.get("Labels") or {}) | step.labels | {SYSTEM_LABEL: system.digest}
    )
    if step.entrypoint:
        settings["Entrypoint"] = list(step.entrypoint)
        settings.pop("Cmd", None)
    settings |= _launch_settings(step.launch, settings)
    if step.files:
        settings["WorkingDir"] = WORKSPACE
    config = {k: v for k, v in system.config.items() if k not in (PACKAGES, FOREIGN, FOLDERS)}
    return layered(Image(config | {"config": settings}, system.layers), layers)


def layered(image: Image, layers: Sequence[WheelLayer]) -> Image:
    """The image with these layers on top."""
    diff_ids = [*image.config["rootfs"]["diff_ids"], *(each.diff_id for each in layers)]
    history = [{"created": _CREATED, "created_by": f"kiln: {each.description}"} for each in layers]
    config = image.config | {
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "history": [*image.config["history"], *history],
    }
    return Image(config, (*image.layers, *(each.layer for each in layers)))


def _environment(image: Image) -> dict[str, str]:
    listed = (image.config.get("config") or {}).get("Env") or []
    return {"PATH": _DEFAULT_PATH} | dict(variable.split("=", 1) for variable in listed)


def _launch_settings(launch: Launch, inherited: Mapping[str, Any]) -> dict[str, Any]:
    ports, volumes = (inherited.get(key) or {} for key in ("ExposedPorts", "Volumes"))
    settings: dict[str, Any] = {
        "Cmd": list(launch.cmd),
        "User": launch.user,
        "WorkingDir": launch.workdir,
        "ExposedPorts": {**ports, **{port: {} for port in launch.ports}},
        "Volumes": {**volumes, **{folder: {} for folder in launch.volumes}},
        "StopSignal": launch.stop_signal,
    }
    if check := launch.healthcheck:
        times = {"Interval": check.interval, "Timeout": check.timeout}
        times["StartPeriod"] = check.start_period
        settings["Healthcheck"] = {
            "Test": list(check.command),
            **{name: seconds * 10**9 for name, seconds in times.items() if seconds},
            **({"Retries": check.retries} if check.retries else {}),
        }
    return {name: value for name, value in settings.items() if value}

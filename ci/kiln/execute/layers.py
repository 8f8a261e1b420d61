"""The layer and bytecode actions, which turn a step's output into layers of an image."""

import re
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from kiln.binaries.library import open_wheel
from kiln.builders.protocol import ContainerError, Task
from kiln.checks import image as checks
from kiln.errors import KilnError
from kiln.execute import packing
from kiln.execute.packing import Part, WheelLayer, site_packages
from kiln.execute.results import Facts, Output, StoredFiles
from kiln.execute.runner import Run, Runner
from kiln.files import link_or_copy, sha256_json
from kiln.oci.image import FOLDERS, PACKAGES, Image, Layer
from kiln.oci.layers import Folders
from kiln.plan import cache_versions
from kiln.plan.steps import VENV, AssemblyStep, BuildStep, ImageRecipe, ImageStep, layer_packing
from kiln.report import failure
from kiln.sources.kinds import NoSource
from kiln.store.protocol import Entry, Record
from kiln.tasks import in_thread

_PULLED_AHEAD = 256 << 20
_MODULE = re.compile(r"(?:[^/]+\.data/(?:pure|plat)lib/|(?![^/]+\.data/))(.+\.py)")


class ImageRunner(Runner):
    """An action whose output is an image. The image store keeps it, or else the store."""

    # The KIND of the image store's tag v1-KIND-KEY.
    tag_kind: str
    # Whether it runs again, and the build goes on with that output, whatever the caches have.
    is_forced = False

    async def find(self, *, download: bool = False) -> Output | None:
        if self.is_forced:
            return None
        return await self.find_in_image_store() or await super().find(download=download)

    async def find_in_image_store(self) -> Output | None:
        image = await self.context.images.get(self.tag_kind, self.key, self.warn)
        return Output(image=image) if image else None

    async def store(self, output: Output) -> Output:
        image = output.image
        assert image is not None
        if not self.context.images.own:
            if not output.is_new:
                return output
            here = await self.context.registries.download(image, self.context.work)
            return await super().store(await in_thread(self._with_files, here, output.facts))
        image = await self.context.images.put(self.tag_kind, self.key, image, self.context.work)
        return replace(output, image=image)

    def put(self, entry: Entry) -> Entry:
        if self.is_forced:
            return self.context.stores.put_forced(self.key, entry, self.context.work, self.warn)
        return super().put(entry)

    def stored(self, found: Entry | Record) -> Output:
        output = super().stored(found)
        assert output.facts.image is not None
        layers = [_layer(output.files, *each) for each in output.facts.image["layers"]]
        return replace(output, image=Image(output.facts.image["config"], tuple(layers)))

    def _with_files(self, image: Image, facts: Facts) -> Output:
        folder, hashes = self.new_folder(), {}
        for layer in image.distinct_layers:
            link_or_copy(layer.file, folder / _blob(layer.digest))
            hashes[_blob(layer.digest)] = layer.digest.removeprefix("sha256:")
        layers = [[layer.digest, layer.media_type, layer.size] for layer in image.layers]
        facts = replace(facts, image={"config": image.config, "layers": layers})
        return self.made(folder, facts, hashes)


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _layer(files: StoredFiles, digest: str, media_type: str, size: int) -> Layer:
    """A layer of a stored image. A remote store's is downloaded when it is first needed."""

    def path() -> Path:
        return files.entry().folder / _blob(digest)

    return Layer(digest, media_type, size, path() if files.is_local else None, fetch=path)


async def layers_of(run: Run, name: str, image: AssemblyStep) -> list[WheelLayer]:
    """The layers of one step's output. Its kernels get one that no edit to Python changes."""
    output, found = run.results.outputs[name], list[WheelLayer]()
    parts: list[Part] = ["kernels", "rest"] if output.facts.kernel_files else ["rest"]
    for part in parts:
        packed = (await run.output_of(Layers(run, name, image, part))).image
        assert packed is not None
        for layer in packing.layers_of(packed):
            # The kernels' bytes are the same in every version of the wheel.
            renamed = replace(layer, description=f"kernels of {output.filename}")
            found.append(renamed if part == "kernels" else layer)
    return found


def system_folders(run: Run) -> Folders:
    """The links and owners of the system image, which the layers on it must keep."""
    return Folders.model_validate(run.results.images["system"].config.get(FOLDERS, {}))


def layers_key(
    files: Mapping[str, str],
    python: str,
    kernels: Collection[str],
    bytecode: object,
    beneath: Folders,
) -> str:
    """The hash of all that a wheel's layers depend on. `files` maps its name to its hash."""
    folders = beneath.model_dump(mode="json")
    return sha256_json(
        ["layer", files, python, sorted(kernels), bytecode, folders, layer_packing()]
    )


class Layers(ImageRunner):
    """Packs an install prefix, or one part of a wheel."""

    tag_kind = "wheel"

    def __init__(self, run: Run, name: str, image: AssemblyStep, part: Part) -> None:
        self._name, self._image, self._part = name, image, part
        self._output = output = run.results.outputs[name]
        self._prefix = image.prefixes.get(name)
        self._beneath = packing.around(self._prefix or VENV, system_folders(run))
        self._uncompiled = [] if image.verbatim_bytecode else list(output.facts.verbatim_files)
        files, bytecode = output.files.record.files, None
        if part == "kernels":
            files = {"kernels": output.facts.kernels_hash}
        elif not self._prefix:
            bytecode = [_bytecode_inputs(run, image), self._uncompiled]
        key = layers_key(files, image.python, output.facts.kernel_files, bytecode, self._beneath)
        super().__init__(run, key, f"{name}-layer", output.files.record.files)

    async def run(self) -> Output:
        file, work = await in_thread(self._output.files.path), self.context.work
        if self._prefix:
            layers = await in_thread(packing.prefix_layers, file, self._prefix, work, self._beneath)
        else:
            bytecode = await self._bytecode(file) if self._part == "rest" else None
            python, kernels = self._image.python, self._output.facts.kernel_files
            layers = await in_thread(
                packing.wheel_layers,
                file,
                python,
                kernels,
                work,
                bytecode,
                self._part,
                self._beneath,
            )
        return Output(image=packing.as_image(layers, self.plan.platform), is_new=True)

    async def judge(self, output: Output) -> None:
        assert output.image is not None
        registries, work = self.context.registries, self.context.work
        await checks.check_size(self.plan, f'"{self._name}"', output.image, registries, work)

    async def _bytecode(self, wheel: Path) -> Path | None:
        """A zip file to unpack at the image's root, unless the wheel has no Python."""
        task = Task(self.new_folder(), self.context.logs / f"{self._name}-bytecode.log")
        site = site_packages(self._image.python)
        if not (modules := await in_thread(_gather, wheel, self._uncompiled, site, task.source)):
            return None
        inputs = _bytecode_inputs(self.shared, self._image) | {"files": sha256_json(modules)}
        output = await self.shared.output_of(Bytecode(self.shared, self._name, inputs, task))
        return output.files.path()


class Bytecode(Runner):
    """Has the image's own Python compile a wheel's modules.

    Its key hashes the modules, so a new version, new kernels or an edit to a verbatim file starts
    no container for it.
    """

    def __init__(self, run: Run, name: str, inputs: Mapping[str, Any], task: Task) -> None:
        super().__init__(run, sha256_json(["bytecode", inputs]), f"{name}-bytecode", inputs)
        self._name, self._task = name, task

    async def find(self, *, download: bool = True) -> Output | None:
        return await super().find(download=download)

    async def run(self) -> Output:
        owner, task = self.plan.steps[self._name], self._task
        nonce = owner.nonce if isinstance(owner, BuildStep) else ""
        try:
            await run_script(
                self.shared, "bytecode.py", self.label, await self._image(), task, nonce
            )
        except ContainerError:
            raise failure.explain(f'the bytecode of "{self._name}"', task.log) from None
        return await in_thread(self.made, task.out, Facts())

    async def _image(self) -> ImageRecipe:
        """The system image where a registry has it, or a released image that was built on it."""
        system, first = self.shared.results.images["system"], _system_with_python(self.shared)
        if "system" not in self.shared.results.reasons:
            for place in filter(None, (system.address, system.origin)):
                if (place.tag or place.digest) and (
                    digest := await self.context.registries.resolve(place)
                ):
                    return replace(first, base=str(place.at(digest)), layers=())
        return first


async def pull_for_bytecode(run: Run, task: Task) -> None:
    """Have the builder pull the image that compiles bytecode, while a component still compiles.

    The new wheel may not need it, so a large image is left alone, and so is any failure.
    """
    system = run.results.images.get("system")
    if not (system and system.address) or "system" in run.results.reasons:
        return
    if sum(layer.size for layer in system.layers) <= _PULLED_AHEAD:
        task.folder.mkdir()
        image = replace(_system_with_python(run), base=str(system.address), layers=())
        with suppress(ContainerError, KilnError):
            await run.context.builder.prepare(image, task)


async def run_script(
    run: Run,
    script: str,
    name: str,
    image: ImageRecipe,
    task: Task,
    nonce: str = "",
    *,
    network: bool = False,
) -> None:
    """Run a script of docker/ on `task.source`, and bring its /out to `task.out`."""
    step = BuildStep(
        name=name,
        output="files",
        source=NoSource(),
        image=image,
        env={},
        command=None,
        secrets=(),
        direct_dependencies=(),
        dependencies={},
        memory_per_job=None,
        cache="kiln-bytecode",
        shared_layers=len(image.layers),
        network=network,
        nonce=nonce,
        script=script,
    )
    task.needs.mkdir()
    # Each of these containers uses every CPU.
    async with run.locks["script"], run.context.builder.connect():
        await run.context.builder.run(step, task)


def _bytecode_inputs(run: Run, image: AssemblyStep) -> dict[str, object]:
    """All that bytecode depends on, but for the modules."""
    packages = run.results.images["system"].config.get(PACKAGES, [])
    return {
        "system": _system_with_python(run).inputs,
        "python": [each for each in packages if each.startswith(f"python{image.python}=")],
        "kiln": {"layer": cache_versions.LAYER},
    }


def _system_with_python(run: Run) -> ImageRecipe:
    """The start of the system image, as far as the layer that has its Python."""
    system = run.results.plan.steps["system"]
    assert isinstance(system, ImageStep)
    layers = system.stages or system.image.layers
    first = next(number for number, layer in enumerate(layers) if layer.python)
    return replace(system.image, layers=layers[: first + 1])


def _gather(wheel: Path, without: Collection[str], site: str, folder: Path) -> dict[str, str]:
    """Write the wheel's modules to a zip file in `folder`, and return the hash of each."""
    folder.mkdir()
    hashes = {}
    with open_wheel(wheel) as archive, zipfile.ZipFile(folder / "python.zip", "w") as modules:
        for member in sorted(set(archive.namelist()) - set(without)):
            if found := _MODULE.fullmatch(member):
                path, content = f"{site.lstrip('/')}/{found[1]}", archive.read(member)
                modules.writestr(zipfile.ZipInfo(path), content)
                hashes[path] = sha256(content).hexdigest()
    return hashes

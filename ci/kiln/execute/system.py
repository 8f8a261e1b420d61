"""Builds a system image that has Python packages, so that a new pin moves one package alone.

The builder makes the stages that run apt or commands. Each pinned package is an action of its own:
the image's pip installs it, and kiln packs it into a layer whose bytes never vary. A large package
keeps that layer. The small ones are joined into a few layers, each by the hash of its name.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from kiln.builders.protocol import Task
from kiln.checks import image as checks
from kiln.execute import packing
from kiln.execute.images import (
    BuildImage,
    checked_system,
    layered,
    normalised,
    recipe_on,
    setting_aside,
)
from kiln.execute.layers import ImageRunner, run_script
from kiln.execute.results import Facts, Output
from kiln.execute.runner import Run
from kiln.files import sha256_json
from kiln.oci.image import FOLDERS, FOREIGN, PACKAGES, Image
from kiln.oci.layers import Folders
from kiln.plan.actions import Action
from kiln.plan.steps import VENV, ImageStep, InstallLayer, package_packing
from kiln.tasks import each, in_thread

# Docker runs an image of up to 125 layers. The rest is for images that users build on kiln's.
MOST_LAYERS = 100
# A package is large if its compressed layer has this many bytes.
LARGE = 1_000_000
# How many layers the small packages share.
GROUPS = 8
# Keys of a package's config: a short hash of each path, and whether it replaces another version.
_PATHS, _REPLACES = "kiln.paths", "kiln.replaces"


def image_runner(run: Run, action: Action, task: Task) -> BuildImage:
    assert isinstance(action.step, ImageStep)
    return (BuildSystem if action.step.stages else BuildImage)(run, action, task)


class BuildSystem(BuildImage):
    """Builds the stages of the system image in turn. Each but the last is cached by itself."""

    async def run(self) -> Output:
        first, *stages = self.step.stages
        self._made_from: list[str] = []
        image, due = None, [replace(first, nonce=self.step.image.layers[0].nonce)]
        for number, stage in enumerate(stages):
            if stage.requirements:
                image = await self._with_commands(image, due)
                image, due = await self._with_packages(image, stage, stages[number + 1 :]), []
            else:
                due.append(stage)
        if due:
            image = (await Commands(self, image, due).run()).image
        assert image is not None
        return Output(Facts(made_from=self._made_from), image=image, is_new=True)

    async def _with_commands(self, below: Image | None, layers: Sequence[InstallLayer]) -> Image:
        if layers:
            runner = Commands(self, below, layers)
            below = (await self.shared.output_of(runner)).image
            self._made_from.append(runner.key)
        assert below is not None
        return below

    async def _with_packages(
        self, below: Image, stage: InstallLayer, later: Sequence[InstallLayer]
    ) -> Image:
        # pip installs from the last name to the first, which decides a file that two packages have.
        runners = [Package(self, below, line) for line in stage.requirements.splitlines()]
        runners.sort(key=lambda runner: runner.name, reverse=True)
        found = dict(zip(runners, await each(Package.find, runners), strict=True))
        if missing := [runner for runner in runners if not found[runner]]:
            await self._install(below, missing)
        outputs = await each(lambda runner: runner.perform(found[runner]), runners)
        packages = {
            runner.name: output.image
            for runner, output in zip(runners, outputs, strict=True)
            if output.image and output.image.config[_PATHS]
        }
        if replaced := [name for name, image in packages.items() if image.config[_REPLACES]]:
            command = f"python -m pip uninstall --yes {' '.join(replaced)}"
            below = await self._with_commands(
                below, [InstallLayer(stage.python, (), "", (command,))]
            )
        room = MOST_LAYERS - self.step.spare_layers - len(below.layers) - len(later)
        room //= 1 + sum(bool(other.requirements) for other in later)
        sizes = {name: image.layers[0].size for name, image in packages.items()}
        large, groups = arrangement(sizes, room)
        hidden = _hidden_paths(packages)

        async def joined(names: Sequence[str]) -> Image | None:
            if len(names) == 1 and not hidden[names[0]]:
                return packages[names[0]]
            group = Group(self.shared, [(packages[name], hidden[name]) for name in names])
            return (await self.shared.output_of(group)).image

        parts = [*(packages[name] for name in large), *filter(None, await each(joined, groups))]
        image = layered(below, [layer for part in parts for layer in packing.layers_of(part)])
        return Image(image.config | _contents([below, *packages.values()]), image.layers)

    async def _install(self, below: Image, packages: Sequence["Package"]) -> None:
        """One container installs all the packages that no cache has."""
        task = replace(self.task, folder=self.new_folder())
        task.source.mkdir()
        (task.source / "requirements.txt").write_text("".join(f"{p.line}\n" for p in packages))
        recipe = await recipe_on(self.shared, below, ())
        name, nonce = self.step.name, self.step.image.layers[0].nonce
        await run_script(self.shared, "packages.py", name, recipe, task, nonce, network=True)
        replaced = json.loads((task.out / "replaced.json").read_bytes())
        for number, package in enumerate(packages):
            package.installed, package.replaces = task.out / f"{number}.zip", number in replaced


def arrangement(sizes: dict[str, int], room: int) -> tuple[list[str], list[list[str]]]:
    """The packages that keep a layer of their own, and the groups of the others, in their order.

    A package's place depends on its own name and size alone, until there are more large ones than
    `room` has layers for. Then the smallest of those join their groups.
    """
    count = max(1, min(GROUPS, room // 4))
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[: max(0, room - count)]
    large = [name for name in sizes if name in largest and sizes[name] >= LARGE]
    groups: list[list[str]] = [[] for _ in range(count)]
    for name in (name for name in sizes if name not in large):
        groups[int(sha256_json(name), 16) % count].append(name)
    return large, list(filter(None, groups))


class Commands(ImageRunner):
    """Has the builder run some stages, on the base image or on the stages before them."""

    tag_kind = "stage"
    activity = "build and export the image"

    def __init__(
        self, system: BuildSystem, below: Image | None, layers: Sequence[InstallLayer]
    ) -> None:
        self._system, self._below = system, below
        self._recipe = replace(system.step.image, layers=tuple(layers))
        inputs = self._recipe.inputs | ({"image": below.digest} if below else {})
        super().__init__(system.shared, sha256_json(["stage", inputs]), "system-stage", inputs)
        self.is_forced = system.is_forced

    async def run(self) -> Output:
        below, recipe = self._below, self._recipe
        if below:
            recipe = await recipe_on(self.shared, below, recipe.layers)
        task = replace(self._system.task, folder=self.new_folder())
        built = await self.context.builder.export(recipe, task)
        image = await checked_system(self.shared, normalised(built))
        if below:
            # A builder may compress the layers beneath in its own way.
            count = len(below.layers)
            history = [*below.config["history"], *image.config["history"][count:]]
            image = Image(image.config | {"history": history}, below.layers + image.layers[count:])
        return Output(image=image, is_new=True)


class Package(ImageRunner):
    """Packs what pip installed of one line of a requirements file. That may be nothing."""

    tag_kind = "package"
    activity = "pack the Python packages"
    # Set before it runs, from the output of docker/packages.py.
    installed: Path
    replaces: bool

    def __init__(self, system: BuildSystem, below: Image, line: str) -> None:
        self.line, self._pin = line, re.split(r"[\s;]", line)[0]
        self.name = self._pin.partition("==")[0]
        self._beneath = packing.around(VENV, Folders.model_validate(below.config[FOLDERS]))
        inputs = {"image": below.digest, "pin": self._pin, "kiln": package_packing()}
        key = sha256_json(["package", inputs, line])
        super().__init__(system.shared, key, "system-package", inputs)
        self.is_forced = system.is_forced

    async def run(self) -> Output:
        layer, paths = await in_thread(
            packing.package_layer, self.installed, self._pin, self.context.work, self._beneath
        )
        self.installed.unlink()
        image = packing.as_image([layer], self.plan.platform)
        with setting_aside("system", image, self.context):
            image = await in_thread(checks.check_system, self.plan, image, self.context.secrets)
        found = {_PATHS: " ".join(map(_short, paths)), _REPLACES: self.replaces}
        return Output(image=Image(image.config | found, image.layers), is_new=True)


class Group(ImageRunner):
    """Joins the layers of small packages. Each comes with the hashes of paths to leave out."""

    tag_kind = "packages"
    activity = "pack the Python packages"

    def __init__(self, run: Run, members: Sequence[tuple[Image, set[str]]]) -> None:
        self._members = members
        inputs = [[image.digest, sorted(hidden)] for image, hidden in members]
        key = sha256_json(["packages", inputs, package_packing()])
        super().__init__(run, key, "system-packages", {})

    async def run(self) -> Output:
        registries, work = self.context.registries, self.context.work
        images = await each(lambda member: registries.download(member[0], work), self._members)
        layers = [packing.layers_of(image)[0] for image in images]

        def is_kept(number: int, path: str) -> bool:
            return _short(path) not in self._members[number][1]

        layer = await in_thread(packing.joined_layer, layers, is_kept, work)
        return Output(image=packing.as_image([layer], self.plan.platform), is_new=True)


def _hidden_paths(packages: dict[str, Image]) -> dict[str, set[str]]:
    """For each package, the paths that pip would write again for a later one."""
    hidden, later = {}, set[str]()
    for name in reversed(packages):
        own = set(packages[name].config[_PATHS].split())
        hidden[name] = own & later
        later |= own
    return hidden


def _contents(images: Sequence[Image]) -> dict[str, object]:
    """What the checks found in these parts of one image."""
    listed = {name for image in images for name in image.config[PACKAGES]}
    foreign = {k: v for image in images for k, v in image.config.get(FOREIGN, {}).items()}
    packages = sorted(listed, key=lambda name: ("==" in name, name))
    return {PACKAGES: packages, **({FOREIGN: foreign} if foreign else {})}


def _short(path: str) -> str:
    return sha256(path.encode(errors="surrogateescape")).hexdigest()[:14]

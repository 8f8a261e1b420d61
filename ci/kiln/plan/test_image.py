"""The steps of the test image."""

from dataclasses import replace
from pathlib import Path

from kiln.plan.installs import Installs
from kiln.plan.steps import AssemblyStep, ImageStep, Launch, Step
from kiln.sources import tree
from kiln.sources.paths import scan_path
from kiln.stack.loaded import LoadedStack
from kiln.stack.soundness import TEST, TEST_TOOLS

# Marks an image that has the tests' packages and files.
TEST_LABEL = "kiln.tests"


def steps(installs: Installs, system: ImageStep, runtime: AssemblyStep) -> list[Step]:
    """The packages lie beneath the wheels, so that a new commit does not install them again."""
    loaded = installs.pins.loaded
    if (tests := loaded.stack.tests) is None:
        return []
    tools = [
        ImageStep(TEST_TOOLS, replace(system.image, layers=(*system.image.layers, layer)), "system")
        for layer in installs.for_tests(tests, system.image.layers)
    ]
    image = replace(
        runtime,
        name=TEST,
        entrypoint=(),
        launch=Launch(),
        labels=runtime.labels | {TEST_LABEL: "1"},
        tools={step.name: step.key for step in tools},
        files=files(loaded) if installs.pins.hashing else None,
    )
    return [*tools, image]


def files(loaded: LoadedStack) -> tree.Tree:
    found: dict[str, str] = {}
    for name in loaded.stack.tests.files if loaded.stack.tests else ():
        path = loaded.project / name
        if not path.exists():
            raise loaded.root.find("tests", "files").error(
                f"the project has no {name}", "Name what the tests need in tests.files."
            )
        scanned = scan_path(path, loaded.project, loaded.own_files)
        below = scanned.folder.relative_to(loaded.project)
        for file, entry in scanned.files.items():
            found[Path(below, file).as_posix()] = entry
    return tree.Tree(loaded.project, dict(sorted(found.items())))

"""A project that every contender builds, and the changes that the rows make to it."""

import random
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

HERE = Path(__file__).parent
_PYTHON_FILES = 1000


@dataclass
class Workload:
    folder: Path
    python_revision: int = 0

    # Its folder in benchmarks/, whose files replace those of project/.
    PROJECT: ClassVar[str] = "project"
    # The projects of its wheels, and the steps whose source releases the baselines are handed.
    WHEELS: ClassVar[tuple[str, ...]]
    FETCHED: ClassVar[tuple[str, ...]] = ()
    # Whether a runner is asked for the engine's wheel alone, and whether there is an image.
    ONLY_ENGINE: ClassVar[bool] = False
    HAS_IMAGE: ClassVar[bool] = True

    def create(self, parent: str) -> None:
        """Write the project as it is before any change, on top of this image."""
        shutil.copytree(HERE / "project", self.folder)
        shutil.copytree(HERE / self.PROJECT, self.folder, dirs_exist_ok=True)
        self.edit_stack("debian:13-slim", parent)
        (self.folder / "engine/motor").mkdir()
        # So that no contender finds another's work in a builder that they share.
        (self.folder / "engine/motor/__init__.py").write_text(f"# {uuid.uuid4()}\n")
        names = random.Random(0)
        for index in range(_PYTHON_FILES):
            (self.folder / f"engine/motor/model_{index}.py").write_text(_module(names))
        self.write_main()

    def change(self, row: str) -> None:
        if row.endswith("python"):
            self.python_revision += 1
            self.write_main()

    def write_main(self) -> None:
        raise NotImplementedError

    @property
    def answer(self) -> str:
        """What `python -m motor` prints in an image that has every change so far."""
        raise NotImplementedError

    @property
    def variables(self) -> dict[str, str]:
        """What the baselines' Bake file is told, which kiln reads from the stack."""
        return {}

    def edit_stack(self, old: str, new: str) -> None:
        stack = self.folder / "kiln.yaml"
        stack.write_text(stack.read_text().replace(old, new))


def _module(names: random.Random) -> str:
    """About 8 KB that compress as code does."""
    return "".join(
        f"def layer_{names.getrandbits(32):x}(hidden, weight):\n"
        f"    return hidden * {names.random()} + weight[{names.randrange(4096)}]\n\n\n"
        for _ in range(90)
    )

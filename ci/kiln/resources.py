"""The data that ships with kiln, wherever kiln is installed."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the folders under kiln/data; in a checkout they lie at the top.
ROOT = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent.parent

STACKS = ROOT / "ci" / "stacks"
TOOLCHAINS = STACKS / "toolchains"
RECIPES = STACKS / "recipes"
GPUS = STACKS / "hardware" / "gpus.yaml"
DOCKER = ROOT / "docker"
BAKE_FILE = ROOT / "bake" / "docker-bake.hcl"
BAKE_CI_FILE = ROOT / "bake" / "ci.hcl"
# The stack that is built unless another is named.
DEFAULT_STACK = "kiln.yaml"


def shipped(folder: Path) -> dict[str, Path]:
    """The stacks, toolchains or recipes in a folder, by name."""
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


# What a shell gets of docker/, beside a step's files.
SHELL_FILES = ("shell.py", "syncing.py")

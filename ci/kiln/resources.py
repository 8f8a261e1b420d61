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

# The files of docker/ that each kind of container is given.
LAYER_FILES = ("layer.Dockerfile", "enter.sh", "install.sh", "_kiln_any_user.py")
CONDA_FILES = ("conda_forge.py", "conda.txt")
STEP_FILES = (
    "step.Dockerfile",
    "enter.sh",
    "step.py",
    "cache.py",
    "capacity.py",
    "compile_key.py",
    "compilers.py",
    "console.py",
    "determinism.py",
    "environment.py",
    "hip.py",
    "jobs.py",
    "launcher.py",
    "links.py",
    "loading.py",
    "masking.py",
    "needs.py",
    "objects.py",
    "offline.py",
    "ordered.py",
    "packing.py",
    "prefixes.py",
    "preflight.py",
    "progress.py",
    "project.py",
    "reads.py",
    "relay.py",
    "sources.py",
    "tracked_files.py",
    "trial.py",
    "wrappers.py",
)
CHECK_FILES = ("installed.py", "loading.py", "probe.py", "watch.py")
# What a shell gets of docker/, beside a step's files.
SHELL_FILES = ("shell.py", "syncing.py")


def shipped(folder: Path) -> dict[str, Path]:
    """The stacks, toolchains or recipes in a folder, by name."""
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}

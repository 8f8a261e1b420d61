"""The data that ships with kiln, wherever kiln is installed."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the folders under kiln/data; in a checkout they lie at the top.
ROOT = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent.parent

STACKS = ROOT / "ci" / "stacks"
TOOLCHAINS = STACKS / "toolchains"
RECIPES = STACKS / "recipes"
GPUS = STACKS / "hardware" / "gpus.yaml"
RUNTIME_NEEDS = STACKS / "needs" / "runtime.yaml"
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
    "call.py",
    "capacity.py",
    "compile_cache.py",
    "compilers.py",
    "console.py",
    "digests.py",
    "environment.py",
    "hip.py",
    "hit_server.py",
    "launcher.py",
    "linked.py",
    "loading.py",
    "manifests.py",
    "masking.py",
    "offline.py",
    "ordered.py",
    "packing.py",
    "project.py",
    "reads.py",
    "sccache_server.py",
    "shards.py",
    "sdist.py",
    "sources.py",
    "tracked_files.py",
    "trial.py",
    "version_flow.py",
)
NEED_FILES = ("need.Dockerfile", "enter.sh", "environment.py")
# probe.py comes after the scripts that it imports.
PROBE_FILES = ("loading.py", "programs.py", "probe.py")
CHECK_FILES = ("installed.py", *PROBE_FILES, "watch.py")
# What a shell gets of docker/, beside a step's files.
SHELL_FILES = ("shell.py",)


def shipped(folder: Path) -> dict[str, Path]:
    """The stacks, toolchains or recipes in a folder, by name."""
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}

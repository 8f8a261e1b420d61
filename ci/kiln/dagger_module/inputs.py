"""The arguments that a call gathers on its way to the function that uses them.

Dagger imports this module at each start, so it holds only declarations.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import dagger
from dagger import Doc, dag, function, object_type

from kiln.commands.options import BuildOptions, option_of

F = TypeVar("F")

# A function starts in an empty folder, and only files below it can be handed to the engine.
SCRATCH = Path.cwd()
SOURCE = SCRATCH / "source"

# What a call leaves out when it uploads a checkout.
LARGE = [
    "**/.venv",
    "**/.kiln",
    "**/.*_cache",
    "**/__pycache__",
    "dist/**/*.whl",
    "dist/**/*.tar*",
]
# These keep only the indexes of a .git folder. A submodule may itself be named "index".
NOT_INDEX = ["*", "!**/index", "**/index/*", "!**/index/index", "!**/info/exclude"]
NOT_SOURCE = [
    *(f"!**/.git/{each[1:]}" if each[0] == "!" else f"**/.git/{each}" for each in NOT_INDEX),
    *LARGE,
]

Cosign = Annotated[dagger.File, Doc("The cosign program, for Linux")]
Key = Annotated[dagger.Secret, Doc("The private key that `cosign generate-key-pair` wrote")]
KeyPassword = Annotated[dagger.Secret | None, Doc("The password of the private key")]


@object_type
@dataclass(kw_only=True)
class Signing:
    """What images are signed with"""

    cosign: dagger.File
    key: dagger.Secret
    password: dagger.Secret | None


@object_type
@dataclass(kw_only=True)
class Caches:
    """Where a build finds earlier work, and keeps its own"""

    store: str
    read_stores: list[str]
    image_store: str
    read_image_stores: list[str]
    sccache: str
    aws: dagger.Secret | None
    storage: dagger.Service | None


@object_type
@dataclass(kw_only=True)
class ModuleInputs:
    """The sources and settings of a build"""

    # Without it, the project is the folder of the workspace that the call was made in.
    source: dagger.Directory | None
    workspace: dagger.Workspace | None
    stack: str
    secrets: dagger.Secret | None
    ca_bundle: dagger.File | None
    mirrors: dagger.Secret | None
    image_overrides: str
    registry: dagger.Service | None
    logins: dagger.Secret | None
    caches: Caches
    uses: list[str]
    build_args: list[str]
    git_dir: dagger.Directory | None = None


def doc_of(option: Any, note: str = "") -> Doc:
    """The help of a build option, given as a field's name or as its type. `note` is added."""
    if isinstance(option, str):
        option = BuildOptions.__dataclass_fields__[option].type
    declared = option_of(option)
    assert declared is not None
    default = f"By default {declared.otherwise}" if declared.otherwise else ""
    return Doc(f"{declared.help} {note or default}".rstrip(". "))


def uncached(method: F) -> F:
    """A Dagger function that always runs, as a ref, a mirror or a registry may have changed."""
    # The SDK takes `cache`, but its type hints leave it out.
    return cast(F, function(cache="never")(method))  # type: ignore[call-overload]


def project_of(inputs: ModuleInputs) -> dagger.Directory:
    if inputs.source or not inputs.workspace:
        return inputs.source or dag.directory()
    return inputs.workspace.directory(".", exclude=NOT_SOURCE)


def engine_file(path: Path) -> dagger.File:
    """Hands a file below `SCRATCH` to the engine."""
    return dag.current_module().workdir_file(str(path.relative_to(SCRATCH)))


def engine_directory(path: Path) -> dagger.Directory:
    """Hands a folder below `SCRATCH` to the engine."""
    return dag.current_module().workdir(str(path.relative_to(SCRATCH)))

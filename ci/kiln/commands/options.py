"""The options of a build, each declared once with its type, default and help.

The command line makes its flags from these declarations, the Python API its keywords, and the
Dagger module the help of its arguments. Each imports this module at start-up, so it imports no
library. To add an option, add a field to `BuildOptions`, and read it in `commands.build`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

Place = str | PathLike[str]


@dataclass(frozen=True)
class Option:
    """What describes an option, beside the name, type and default of its field."""

    help: str
    # What the value is called in the help.
    metavar: str | None = None
    # What applies if the option is left out, in words.
    otherwise: str = ""
    # The flag, if that is not the field's name.
    flag: str = ""
    # An environment variable that the command line reads if the flag is left out.
    variable: str | None = None
    minimum: int | None = None
    repeated: bool = False


def option_of(annotation: Any) -> Option | None:
    """The `Option` in an `Annotated` type."""
    extras = getattr(annotation, "__metadata__", ())
    return next((each for each in extras if isinstance(each, Option)), None)


# These choose the stack, and so are read before it is loaded.
Stack = Annotated[
    str | None, Option("A stack file, or the name of a shipped stack.", "FILE_OR_NAME", "kiln.yaml")
]
Source = Annotated[
    Path,
    Option("The project's folder. --stack and a shipped stack's paths are relative to it.", "DIR"),
]
Use = Annotated[
    Sequence[str],
    Option(
        "Turn on an optional component, or switch the source of a component or the engine. "
        "SOURCE is ref:REF, path:DIR, git:URL#REF, url:ARCHIVE, sdist:NAME==VERSION or "
        "wheel:NAME==VERSION@INDEX. `prebuilt` or `prebuilt@INDEX` takes every base as a wheel, "
        "at the version that the engine asks for.",
        "NAME[=SOURCE]",
        repeated=True,
    ),
]
BuildArgs = Annotated[
    Mapping[str, str],
    Option(
        "Set one of the stack's `args`. Without a VALUE, it is that of the variable NAME.",
        "NAME[=VALUE]",
        flag="--build-arg",
        repeated=True,
    ),
]
Platform = Annotated[
    str | None, Option("The platform to build for.", "OS/ARCH", "the variant's first")
]
Python = Annotated[
    str | None,
    Option("One of the variant's Pythons.", "3.N", "its first; a build adds the others' wheels"),
]

# Other commands take these one by one.
Version = Annotated[str | None, Option("The engine's version.", "VERSION", "from git's tags")]
Store = Annotated[
    Place | None,
    Option(
        "The store, which caches each step's output.",
        "DIR_OR_S3",
        "the user's cache folder",
        variable="KILN_STORE",
    ),
]
Staging = Annotated[
    str | None, Option("The staging repository.", "REPO", "the stack's release.staging")
]
Secrets = Annotated[
    Mapping[str, str],
    Option(
        "Pass a secret, from the variable NAME or from a file.",
        "NAME[=FILE]",
        flag="--secret",
        repeated=True,
    ),
]
Sign = Annotated[str | None, Option("Sign the images with this cosign key.", "KEY")]


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The options that decide which steps a build has, and which of them are cached."""

    gpu_archs: Annotated[
        str | None,
        Option(
            'The GPU architectures to compile for, such as "gfx90a;gfx942" or "8.0 9.0a+PTX".',
            "LIST",
            "the variant's",
        ),
    ] = None
    target: Annotated[
        str | None,
        Option(
            'Build only this step and what it needs. "wheels" builds the wheels and no image, '
            'and "sdist" the engine\'s sdist.',
            "STEP",
        ),
    ] = None
    version: Version = None
    store: Store = None
    read_stores: Annotated[
        Sequence[Place],
        Option(
            "Also read from this store, but never write to it.",
            "DIR_OR_S3",
            flag="--read-store",
            repeated=True,
        ),
    ] = ()
    image_store: Annotated[
        str | None,
        Option(
            "A repository that caches the toolchain and the other images.",
            "REPO",
            variable="KILN_IMAGE_STORE",
        ),
    ] = None
    read_image_stores: Annotated[
        Sequence[str],
        Option(
            "Also read from this image store, but never write to it.",
            "REPO",
            flag="--read-image-store",
            repeated=True,
        ),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class BuildOptions(PlanOptions):
    """Every option of `kiln build`. The other commands that build take some of them."""

    builder: Annotated[
        str | None,
        Option(
            "The builder to use, with an optional Buildx builder name or Dagger engine address.",
            "bake[:NAME]|dagger[:ADDRESS]",
            "Dagger if it is running, else Bake",
        ),
    ] = None
    release: Annotated[
        bool,
        Option("Build a release: refuse uncommitted changes, an incomplete lock and direct URLs."),
    ] = False
    locked: Annotated[bool, Option("Fail if the lock lacks a pin, instead of adding it.")] = False
    secrets: Secrets = field(default_factory=dict, repr=False)
    sccache: Annotated[
        str | None,
        Option(
            "Keep sccache's cache at this S3 address, instead of in the builder.",
            "S3",
            variable="KILN_SCCACHE",
        ),
    ] = None
    layer_cache: Annotated[
        str | None,
        Option(
            "A repository for Bake's layer caches, one for each branch.",
            "REPO",
            variable="KILN_LAYER_CACHE",
        ),
    ] = None
    force: Annotated[
        Sequence[str], Option("Build this step even if it is stored.", "STEP", repeated=True)
    ] = ()
    # In bytes.
    memory: Annotated[
        int | None,
        Option("The memory that the build may plan for, such as 64GiB.", "SIZE", "the builder's"),
    ] = None
    jobs: Annotated[
        int | None,
        Option("The most compiler jobs that a step may run.", "N", "the number of CPUs", minimum=1),
    ] = None
    parallel: Annotated[int, Option("The most steps that may compile at once.", "N", minimum=1)] = 4
    keep_going: Annotated[
        bool, Option("After a failure, finish the steps that do not need the failed one.")
    ] = False
    out: Annotated[
        Place | None,
        Option("The folder for the wheels, receipt and reports.", "DIR", "dist/VARIANT"),
    ] = None
    wheels: Annotated[
        Sequence[str] | None,
        Option("Write only the wheels of these comma-separated steps, or none.", "STEPS", "all"),
    ] = None
    report: Annotated[
        Place | None, Option("Also write the reports to this folder, even after a failure.", "DIR")
    ] = None
    annotate: Annotated[
        bool, Option("On Buildkite or GitHub, post the summary to the build's page.")
    ] = True
    check: Annotated[bool, Option("Start and check a new image before tagging or pushing it.")] = (
        True
    )
    load: Annotated[bool, Option("Load images that are not pushed into Docker.")] = True
    tag: Annotated[
        str | None, Option("The image's name in Docker.", "NAME[:TAG]", "localhost/STACK:VARIANT")
    ] = None
    push: Annotated[
        str | None,
        Option("Push the images to this repository once they pass the check.", "REPO[:TAG]"),
    ] = None
    stage: Annotated[
        bool, Option("Push the images to the staging repository, tagged by commit.")
    ] = False
    staging: Staging = None
    sbom: Annotated[bool, Option("Attach an SPDX document to each image, through syft.")] = False
    sign: Sign = None
    attach_toolchain: Annotated[
        bool, Option("Push the toolchain image too, for kiln reproduce.")
    ] = False

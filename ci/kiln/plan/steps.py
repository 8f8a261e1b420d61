"""What a plan is made of. A step's key hashes all that can change its output."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal

from kiln import resources
from kiln.files import sha256_file, sha256_json
from kiln.plan.revision import Revision
from kiln.sources.kinds import FolderSource, PinnedSource, ReleaseSource
from kiln.stack.lock import Lock, Want
from kiln.stack.model import Checks
from kiln.wheels.stamp import Stamp

# The files of docker/ that each kind of container is given.
LAYER_FILES = ("layer.Dockerfile", "enter.sh", "install.sh")
STEP_FILES = (
    "step.Dockerfile",
    "enter.sh",
    "step.py",
    "capacity.py",
    "compilers.py",
    "console.py",
    "jobs.py",
    "packing.py",
    "project.py",
)

# Both images keep their Python packages here.
VENV = "/opt/venv"


@cache
def _hashes(files: tuple[str, ...]) -> dict[str, str]:
    return {name: sha256_file(resources.DOCKER / name) for name in files}


@dataclass(frozen=True)
class Layer:
    """One run of docker/install.sh."""

    python: str
    packages: tuple[str, ...]
    # A requirements file with hashes.
    requirements: str
    setup: tuple[str, ...]
    # Set for a forced rebuild. It is in the builder's cache key, but not in kiln's.
    nonce: str = ""

    @property
    def inputs(self) -> dict[str, Any]:
        return {
            "python": self.python,
            "packages": self.packages,
            "python_packages": self.requirements and sha256_json(self.requirements),
            "setup": self.setup,
            "docker": _hashes(LAYER_FILES),
        }


@dataclass(frozen=True)
class ImageRecipe:
    # The image to start from, as the stack names it, and the reference to pull.
    name: str
    base: str
    platform: str
    layers: tuple[Layer, ...]

    @property
    def inputs(self) -> dict[str, Any]:
        return {
            # Only the digest: where an image is pulled from does not change it.
            "image": self.base.rpartition("@")[2],
            "platform": self.platform,
            "layers": [layer.inputs for layer in self.layers],
        }


@dataclass(frozen=True)
class ImageStep:
    """The toolchain or the system image."""

    name: str
    image: ImageRecipe

    @property
    def needs(self) -> tuple[str, ...]:
        return ()

    @property
    def inputs(self) -> dict[str, Any]:
        return self.image.inputs

    @cached_property
    def key(self) -> str:
        return sha256_json(self.inputs)


@dataclass(frozen=True)
class BuildStep:
    """One container that turns a source into a wheel, or into files for the engine's wheel."""

    name: str
    output: Literal["wheels", "files"]
    source: PinnedSource
    image: ImageRecipe
    env: dict[str, str]
    command: str | None
    secrets: tuple[str, ...]
    # The steps that it names, and the key of every step whose output it sees.
    wanted: tuple[str, ...]
    sees: dict[str, str]
    # For one job, with all its nvcc threads.
    memory_per_job: int | None
    # Names its compiler cache, which outlives changes to its source.
    cache: str
    # How many of its image's layers are the toolchain's. Any after them is its own.
    shared_layers: int
    # What is written into its wheel once that is built, and the key of each step that it may pin.
    stamp: Stamp | None = None
    pins: dict[str, str] = field(default_factory=dict)
    # These three only judge an output, so that here they are in no key.
    missing_gpu_archs: dict[str, tuple[str, ...]] = field(default_factory=dict)
    gpu_libraries: tuple[str, ...] = ()
    external_libraries: tuple[str, ...] = ()
    nonce: str = ""

    @property
    def prebuilt(self) -> bool:
        return isinstance(self.source, ReleaseSource) and self.source.kind == "wheel"

    @property
    def verbatim(self) -> Collection[str]:
        return self.source.verbatim_files.files if isinstance(self.source, FolderSource) else ()

    @property
    def stand_ins(self) -> Collection[str]:
        return self.source.tree.stand_ins if isinstance(self.source, FolderSource) else ()

    @cached_property
    def frame(self) -> "BuildStep | None":
        """The part of this step that takes a container, if its output is kept too.

        It has no stamp and stand-ins for verbatim files, so its key outlasts a change to those.
        """
        if not (self.stamp and (self.verbatim or self.stamp.is_engine)):
            return None
        source = self.source
        if isinstance(source, FolderSource):
            source = FolderSource(source.path, source.tree.standing_in_for(self.verbatim))
        return replace(self, source=source, stamp=None, pins={})

    def on(self, toolchain: ImageRecipe) -> "BuildStep":
        """This step, for a builder that gets the toolchain in another way."""
        layers = toolchain.layers + self.image.layers[self.shared_layers :]
        image = replace(toolchain, layers=layers)
        return replace(self, image=image, shared_layers=len(toolchain.layers))

    @property
    def needs(self) -> tuple[str, ...]:
        if self.prebuilt:
            return self.wanted
        pinned = self.pins if self.frame else ()
        return tuple(dict.fromkeys(("toolchain", *self.wanted, *pinned)))

    @property
    def inputs(self) -> dict[str, Any]:
        source = {"source": self.source.pin or str(self.source)}
        if self.prebuilt:
            return source
        shared, own = (
            self.image.layers[: self.shared_layers],
            self.image.layers[self.shared_layers :],
        )
        patterns = self.source.verbatim if isinstance(self.source, FolderSource) else ()
        return source | {
            **({"verbatim": patterns} if patterns else {}),
            **({"stamp": asdict(self.stamp), "pins": self.pins} if self.stamp else {}),
            "output": self.output,
            "toolchain": sha256_json(replace(self.image, layers=shared).inputs),
            "additions": [layer.inputs for layer in own],
            "env": self.env,
            "build": self.command,
            "secrets": self.secrets,
            "needs": self.sees,
            "docker": _hashes(STEP_FILES),
        }

    @cached_property
    def key(self) -> str:
        return sha256_json(self.inputs)


@dataclass(frozen=True)
class AssemblyStep:
    """The base or the runtime image: the system image, with layers for the wheels of steps."""

    name: str
    python: str
    # The key of the system step, and of each step whose wheels it holds, in layer order.
    system: str
    wheels: dict[str, str]
    env: dict[str, str]
    labels: dict[str, str]
    conflicts: dict[str, tuple[str, ...]]
    entrypoint: tuple[str, ...] = ()
    check: tuple[str, ...] = ()

    @property
    def needs(self) -> tuple[str, ...]:
        return ("system", *self.wheels)

    @property
    def inputs(self) -> dict[str, Any]:
        return {
            "system": self.system,
            "needs": self.wheels,
            "env": self.env,
            "labels": self.labels,
            "entrypoint": self.entrypoint,
            # An image is kept under its key once it has passed these.
            "check": self.check,
            "conflicts": self.conflicts,
            "docker": _hashes(("installed.py", "probe.py")),
        }

    @cached_property
    def key(self) -> str:
        return sha256_json(self.inputs)


Step = ImageStep | BuildStep | AssemblyStep


@dataclass(frozen=True)
class Plan:
    stack: str
    variant: str
    platform: str
    gpu_archs: tuple[str, ...]
    target: str
    # Each step comes after those that it needs.
    steps: dict[str, Step]
    # The part of the lock that it used, and what the lock lacks.
    lock: Lock
    unlocked: Sequence[Want]
    checks: Checks
    revision: Revision
    release: bool
    forced: frozenset[str] = frozenset()

    @property
    def build_steps(self) -> list[BuildStep]:
        return [step for step in self.steps.values() if isinstance(step, BuildStep)]

    def tag(self, step: str, runtime_tag: str | None = None) -> str:
        """The tag of a step's image: the variant, then the step's name unless it is the runtime."""
        return (runtime_tag or self.variant) + ("" if step == "runtime" else f"-{step}")

    @property
    def image_targets(self) -> list[str]:
        """The steps whose images were asked for, the target last."""
        names = ["base", "runtime"] if self.target == "runtime" else [self.target]
        return [n for n in names if isinstance(self.steps.get(n), ImageStep | AssemblyStep)]

    def __str__(self) -> str:
        gpus = f" for {' '.join(self.gpu_archs)}" if self.gpu_archs else ""
        return f"{self.stack} {self.variant}{gpus} on {self.platform}"

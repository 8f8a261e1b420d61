"""The steps of a plan. A step's key hashes all that can change its output."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Literal

from kiln import resources
from kiln.files import EPOCH, sha256_file, sha256_json
from kiln.plan import cache_versions
from kiln.plan.patterns import Pattern
from kiln.plan.revision import ResolvedStack, Revision
from kiln.sources.kinds import FolderSource, GitSource, LockQuery, PinnedSource, ReleaseSource
from kiln.sources.tree import Tree
from kiln.stack import variables
from kiln.stack.loaded import ResolvedToolchain
from kiln.stack.lock import Lock
from kiln.stack.model import Checks, Healthcheck
from kiln.wheels.stamp import Stamp, version_placeholder, version_scheme

if TYPE_CHECKING:
    from kiln.oci.image import Image

# Both images keep their Python packages here.
VENV = "/opt/venv"
# Where the test image has the tests.
WORKSPACE = "/workspace"
# The folder of a step's own source, beside those of its inputs. No variable has this name.
MAIN_SOURCE = "main-source"
# What the step of an install prefix yields.
PREFIX_FILE = "prefix/files.tar"
# The step that makes the engine's sdist, unless a component has this name.
SDIST = "sdist"
# These tell a build its version, as its source has no .git to ask.
VERSION_VARIABLES = ("KILN_VERSION", "SETUPTOOLS_SCM_PRETEND_VERSION")
# Stands for the version among the verbatim files that a build has read. No file has this name.
VERSION = "/version"


def layer_packing() -> dict[str, Any]:
    """Kiln's share in the bytes of a layer that it packs."""
    return {"layer": cache_versions.LAYER, "epoch": EPOCH, **cache_versions.layer_libraries()}


def package_packing() -> dict[str, Any]:
    """Kiln's share in the bytes of a Python package's layer."""
    versions = {"package": cache_versions.PACKAGE, "build tool": cache_versions.BUILD_TOOL}
    return versions | layer_packing()


@dataclass(frozen=True)
class Copy:
    """One entry of `runtime.files` or of `early_files`."""

    target: str
    tree: Tree
    # Whether the tree's one file was named, and not its folder.
    is_file: bool

    @property
    def inputs(self) -> list[object]:
        return [self.target, self.is_file, sha256_json(self.tree.files)]


@dataclass(frozen=True)
class InstallLayer:
    """One run of docker/install.sh."""

    # Empty in a layer that lies beneath any Python.
    python: str
    packages: tuple[str, ...]
    # A requirements file with hashes.
    requirements: str
    setup: tuple[str, ...]
    before_packages: tuple[str, ...] = ()
    # Set for a forced rebuild. It is in the builder's cache key, but not in kiln's.
    nonce: str = ""
    # The conda environments, as docker/conda_forge.py reads them.
    conda: str = ""
    # The files of docker/ that its `setup` takes from /kiln. A cache version stands for their text.
    scripts: tuple[str, ...] = ()
    # The project's files, which are copied before anything runs.
    early_files: tuple[Copy, ...] = field(default=(), hash=False)

    @property
    def inputs(self) -> dict[str, Any]:
        return {
            "python": self.python,
            "packages": self.packages,
            "python_packages": self.requirements and sha256_json(self.requirements),
            "setup": self.setup,
            "before_packages": self.before_packages,
            **({"early_files": [e.inputs for e in self.early_files]} if self.early_files else {}),
            **({"conda_environments": sha256_json(self.conda)} if self.conda else {}),
            "kiln": {"install": cache_versions.INSTALL},
        }


@dataclass(frozen=True)
class ImageRecipe:
    # The image to start from, as the stack names it, and the reference to pull.
    name: str
    base: str
    platform: str
    layers: tuple[InstallLayer, ...]
    # The base itself, with its layers on this machine, if no registry has it. No plan has one.
    held: "Image | None" = field(default=None, compare=False)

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
    """The toolchain, the system image, or the layer that tests add to that."""

    name: str
    image: ImageRecipe
    # The step that makes all its layers but the last. Only that one is then its output.
    parent: str | None = None
    # The bytes that its image fills on the builder's disk, if the stack says. It is in no key.
    disk: int | None = None
    # Of a system image with Python packages: its layers, with those packages as stages of their
    # own, and how many layers it leaves to the wheels and files above it.
    stages: tuple[InstallLayer, ...] = ()
    spare_layers: int = 0

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.parent,) if self.parent else ()

    @property
    def inputs(self) -> dict[str, Any]:
        if not self.stages:
            return self.image.inputs
        return self.image.inputs | {"kiln": package_packing() | {"spare layers": self.spare_layers}}

    @cached_property
    def key(self) -> str:
        return sha256_json(self.inputs)


@dataclass(frozen=True)
class Extra:
    """A further source of a step, from the stack's `inputs`."""

    source: PinnedSource
    subdirectory: str
    # A file of the step's own source, and the ref that it must hold. It is in no key.
    named_in: tuple[str, str] | None = None


def _identity(source: PinnedSource) -> str:
    pin = source.pin or str(source)
    chosen = source.submodules if isinstance(source, GitSource) else None
    return pin if chosen is None else f"{pin} with the submodules [{', '.join(sorted(chosen))}]"


@dataclass(frozen=True)
class Shard:
    """One of the shares that a step's files are compiled in. `index` counts from 1."""

    index: int
    count: int
    # What each file took when it was last compiled.
    seconds: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildStep:
    """One container that turns a source into a wheel, an install prefix or kernels."""

    name: str
    output: Literal["wheels", "prefix", "files"]
    source: PinnedSource
    image: ImageRecipe
    env: dict[str, str]
    command: str | None
    secrets: tuple[str, ...]
    direct_dependencies: tuple[str, ...]
    # The content key of each direct or transitive dependency.
    dependencies: dict[str, str]
    # For one job, with all its nvcc threads.
    memory_per_job: int | None
    # Names its compiler cache, which outlives changes to its source.
    cache: str
    # How many of its image's layers are the toolchain's. Any after them is its own.
    shared_layers: int
    # What kiln writes into its wheel, and the content key of each step that the wheel may pin.
    stamp: Stamp | None = None
    pinned: dict[str, str] = field(default_factory=dict)
    subdirectory: str = "."
    # Each patch's name and content, the files to skip in them, and further sources by variable.
    patches: tuple[tuple[str, bytes], ...] = ()
    unpatched: tuple[str, ...] = ()
    extras: dict[str, Extra] = field(default_factory=dict)
    network: bool = False
    # The folder that it fills, if it is an install prefix, and those of the steps that it sees.
    prefix: str | None = None
    prefixes: dict[str, str] = field(default_factory=dict)
    image_only: bool = False
    # These four are settings of checks, so they are in no key.
    gpu_archs: tuple[str, ...] = ()
    missing_gpu_archs: dict[str, tuple[str, ...]] = field(default_factory=dict)
    gpu_libraries: tuple[str, ...] = ()
    external_libraries: tuple[str, ...] = ()
    nonce: str = ""
    strip: bool = True
    # In a reproduction: the keys that the original had. The second is in its wheel's version.
    original_key: str = ""
    original_content_key: str = ""
    # In seconds. It is in no key.
    timeout: int | None = None
    # These two are settings of checks too.
    optional_libraries: tuple[str, ...] = ()
    native_cpu: bool = False
    # The user's own patterns for its output. Kiln reports those that match nothing.
    patterns: tuple[Pattern, ...] = field(default=(), compare=False)
    # A script of docker/ to run in place of step.py. No step of a plan has one.
    script: str | None = None
    # The verbatim files, and `VERSION`, that its build turned out to read. It gets the real ones.
    read: frozenset[str] = frozenset()
    # Whether its output is the engine's wheel before the kernels are added.
    lacks_kernels: bool = False
    # The bytes that its container fills on the builder's disk, if the stack says. It is in no key.
    disk: int | None = None
    # If its container only compiles this share into sccache, and has no output.
    shard: Shard | None = None

    @property
    def prebuilt(self) -> bool:
        return isinstance(self.source, ReleaseSource) and self.source.kind == "wheel"

    @property
    def is_sdist(self) -> bool:
        return (self.name, self.output) == (SDIST, "files")

    @property
    def sdist(self) -> "BuildStep":
        """The step that makes this one's sdist, and proves it with the same compiler cache."""
        version, source = self.stamp and self.stamp.version, self.source
        return replace(
            self,
            name=SDIST,
            output="files",
            source=replace(source, verbatim=()) if isinstance(source, FolderSource) else source,
            env=self.env | (dict.fromkeys(VERSION_VARIABLES, version) if version else {}),
            # pip runs the back end, and has no kernels to add.
            command=None,
            direct_dependencies=tuple(n for n in self.direct_dependencies if n != "kernels"),
            dependencies={n: key for n, key in self.dependencies.items() if n != "kernels"},
            stamp=None,
            pinned={},
            gpu_libraries=(),
            patterns=(),
        )

    @property
    def sources(self) -> dict[str, PinnedSource]:
        return {MAIN_SOURCE: self.source} | {k: extra.source for k, extra in self.extras.items()}

    @property
    def is_public(self) -> bool:
        """Whether it makes a wheel that users install."""
        return self.output == "wheels" and not self.image_only

    @property
    def verbatim(self) -> Collection[str]:
        """The files that kiln copies into its wheel, in place of their placeholders."""
        return [name for name in self._listed_verbatim if name not in self.read]

    @property
    def _listed_verbatim(self) -> Collection[str]:
        return self.source.verbatim_files.files if isinstance(self.source, FolderSource) else ()

    def reading(self, names: Collection[str]) -> "BuildStep":
        """The same step and key, after its build has read these verbatim files or its version.

        A build that goes on to read more files gets them all, so that it runs four times at most.
        """
        is_again = self.read - {VERSION} and {*names} - {VERSION}
        return replace(self, read=self.read.union(names, self._listed_verbatim if is_again else ()))

    @property
    def deferred_version(self) -> str | None:
        """The version, if its build gets a placeholder for it, which kiln replaces afterwards."""
        version = self.stamp and self.stamp.version
        if not (version and self.verbatim and version_placeholder(version)) or VERSION in self.read:
            return None
        texts = (self.command or "", *self.env.values())
        is_named = any(name in text for name in VERSION_VARIABLES for text in texts)
        is_told = all(self.env.get(name) == version for name in VERSION_VARIABLES)
        return version if is_told and not is_named else None

    @property
    def placeholders(self) -> Collection[str]:
        return self.source.tree.placeholders if isinstance(self.source, FolderSource) else ()

    @cached_property
    def raw(self) -> "BuildStep":
        """This step without the stamp, and with placeholders for its verbatim files and version.

        Its key names the raw wheel, which outlasts a new version and an edit to those files.
        """
        if not self.stamp:
            return self
        source, env = self.source, self.env
        if placeholder := self.deferred_version and version_placeholder(self.deferred_version):
            env = env | dict.fromkeys(VERSION_VARIABLES, placeholder)
        if isinstance(source, FolderSource) and source.verbatim:
            source = FolderSource(source.path, source.tree.with_placeholders(self.verbatim))
        return replace(
            self,
            source=source,
            env=env,
            stamp=None,
            pinned={},
            original_key="",
            original_content_key="",
        )

    @property
    def reads_needs(self) -> bool:
        """Whether its build names the files of the steps that it sees, as they are mounted."""
        return any("/in/needs" in text for text in (self.command or "", *self.env.values()))

    @cached_property
    def for_container(self) -> "BuildStep":
        """The part of this step that its container does. Kiln adds the kernels afterwards."""
        step = self.raw
        if "kernels" not in step.dependencies:
            return step
        hidden = () if step.reads_needs else ("kernels",)
        kept = {name: key for name, key in step.dependencies.items() if name not in hidden}
        direct = tuple(name for name in step.direct_dependencies if name not in hidden)
        return replace(step, dependencies=kept, direct_dependencies=direct, lacks_kernels=True)

    @property
    def toolchain(self) -> ImageRecipe:
        """Its image, less its own layers."""
        return replace(self.image, layers=self.image.layers[: self.shared_layers])

    def on(self, toolchain: ImageRecipe) -> "BuildStep":
        """This step on another recipe of the same toolchain, such as its stored image."""
        layers = toolchain.layers + self.image.layers[self.shared_layers :]
        image = replace(toolchain, layers=layers)
        return replace(self, image=image, shared_layers=len(toolchain.layers))

    @property
    def needs(self) -> tuple[str, ...]:
        if self.prebuilt:
            return self.direct_dependencies
        pinned = self.pinned if self.stamp and self.stamp.is_engine else ()
        return tuple(dict.fromkeys(("toolchain", *self.direct_dependencies, *pinned)))

    @property
    def inputs(self) -> dict[str, Any]:
        inputs = self._content_inputs
        if self.prebuilt:
            return inputs | {"kiln": {"download": cache_versions.DOWNLOAD}}
        if self.stamp:
            inputs["stamp"] = asdict(self.stamp)
            inputs["kiln"]["manylinux"] = cache_versions.manylinux_policies(self.stamp.machine)
            inputs["kiln"]["repair"] = cache_versions.REPAIR
        if self.stamp or "kernels" in self.dependencies:
            inputs["kiln"]["zlib"] = cache_versions.deflate_identity()
        return inputs

    @property
    def _content_inputs(self) -> dict[str, Any]:
        source = {"source": _identity(self.source)}
        if self.prebuilt:
            return source
        own = self.image.layers[self.shared_layers :]
        patterns = self.source.verbatim if isinstance(self.source, FolderSource) else ()
        kiln: dict[str, Any] = {"build": cache_versions.BUILD, "epoch": EPOCH}
        kiln |= {"sdist": cache_versions.SDIST} if self.is_sdist else {}
        stamping = {}
        if self.stamp:
            kiln |= {"stamp": cache_versions.STAMP, "version scheme": version_scheme()}
            stamp = asdict(self.stamp.of_content)
            stamping = {"stamp": stamp, "pins": self.pinned}
        return source | {
            **({"verbatim": patterns} if patterns else {}),
            **stamping,
            **({"lacks_kernels": True} if self.lacks_kernels else {}),
            **({} if self.strip else {"strip": False}),
            "output": self.output,
            "prefix": self.prefix,
            "subdirectory": self.subdirectory,
            "patches": [sha256(content).hexdigest() for _, content in self.patches],
            "inputs": {
                name: [_identity(extra.source), extra.subdirectory]
                for name, extra in self.extras.items()
            },
            "network": self.network,
            "toolchain": sha256_json(self.toolchain.inputs),
            "additions": [layer.inputs for layer in own],
            "env": self.env,
            "build": self.command,
            "secrets": self.secrets,
            "needs": self.dependencies,
            "kiln": kiln,
        }

    @cached_property
    def key(self) -> str:
        """Its first eight digits are the content key's, which a wheel's version shows."""
        return self.original_key or self.content_key[:8] + sha256_json(self.inputs)[8:]

    @cached_property
    def content_key(self) -> str:
        """Its key, less what only decides its wheel's copies, platform tag and compression.

        The wheel's version and the keys of its dependents hold this one, so that a change to
        `external_libraries` compiles nothing.
        """
        return self.original_content_key or self.original_key or sha256_json(self._content_inputs)


@dataclass(frozen=True)
class Launch:
    """How a container of the runtime image starts, beside its entry point."""

    cmd: tuple[str, ...] = ()
    user: str | None = None
    workdir: str | None = None
    ports: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    volumes: tuple[str, ...] = ()
    stop_signal: str | None = None

    @property
    def inputs(self) -> dict[str, Any]:
        healthcheck = self.healthcheck and self.healthcheck.model_dump(exclude_none=True)
        return {k: v for k, v in (vars(self) | {"healthcheck": healthcheck}).items() if v}


@dataclass(frozen=True)
class AssemblyStep:
    """The base, runtime or test image: the system image, with layers for the wheels of steps."""

    name: str
    python: str
    # The key of the system step, and of each step whose wheels it holds, in layer order.
    system: str
    wheels: dict[str, str]
    # Each is set over the system image's variables and the earlier ones, as by Docker's ENV.
    env: variables.Assignments
    labels: dict[str, str]
    conflicts: dict[str, tuple[str, ...]]
    # Of those steps, the ones that are install prefixes, with their folders.
    prefixes: dict[str, str] = field(default_factory=dict)
    entrypoint: tuple[str, ...] = ()
    check: tuple[str, ...] = ()
    # Of the test image: the keys of image steps that lie beneath the wheels, and the files on top.
    tools: dict[str, str] = field(default_factory=dict)
    files: Tree | None = None
    # For each step that names them, the modules that must import.
    imports: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # For each step that has any, the patterns of its libraries that need not load.
    optional_libraries: dict[str, tuple[str, ...]] = field(default_factory=dict)
    shared_files: tuple[str, ...] = ()
    launch: Launch = field(default_factory=Launch)
    copies: tuple[Copy, ...] = ()
    verbatim_bytecode: bool = False
    # The commands that run on the image once it has its wheels and `runtime.files`.
    after_wheels: InstallLayer | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return ("system", *self.tools, *self.wheels)

    @property
    def inputs(self) -> dict[str, Any]:
        return {
            "system": self.system,
            "needs": self.tools | self.wheels,
            **({"files": sha256_json(self.files.files)} if self.files else {}),
            "env": self._env_inputs,
            "labels": self.labels,
            "entrypoint": self.entrypoint,
            **self.launch.inputs,
            **({"runtime.files": [each.inputs for each in self.copies]} if self.copies else {}),
            **({"verbatim_bytecode": True} if self.verbatim_bytecode else {}),
            **({"after_wheels": self.after_wheels.inputs} if self.after_wheels else {}),
            "layer order": self.needs,
            "kiln": {"image": cache_versions.IMAGE, **layer_packing()},
        }

    @property
    def _env_inputs(self) -> dict[str, str]:
        """Each last value, with a hash of those that it refers to. Any other order is in no key."""
        found: dict[str, str] = {}
        for name, value in self.env:
            earlier = {each: found[each] for each in variables.names_in(value) if each in found}
            found[name] = f"{value} after {sha256_json(earlier)[:16]}" if earlier else value
        return found

    @cached_property
    def key(self) -> str:
        return sha256_json(self.inputs)

    @cached_property
    def check_key(self) -> str:
        """Names the image together with all that its check asks of it."""
        return sha256_json([self.key, *self.check_inputs])

    @cached_property
    def check_inputs(self) -> list[object]:
        scripts = [sha256_file(resources.DOCKER / name) for name in resources.CHECK_FILES]
        excuses = [self.conflicts, self.optional_libraries, self.shared_files]
        return [self.check, self.imports, excuses, scripts]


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
    unlocked: Sequence[LockQuery]
    checks: Checks
    revision: Revision
    release: bool
    # The components that this build leaves out, and why.
    skipped: dict[str, str] = field(default_factory=dict)
    forced: frozenset[str] = frozenset()
    # Of its variant: every platform that the stack declares, and whether it is the default.
    platforms: tuple[str, ...] = ()
    is_default: bool = False
    resolved_stack: ResolvedStack | None = None
    toolchain: ResolvedToolchain | None = None
    # What looks like a mistake in the stack, but stops nothing.
    warnings: tuple[str, ...] = ()
    # All that its variant lists.
    pythons: tuple[str, ...] = ()
    # Whether the image takes further packages from the engine's built wheel.
    dynamic_dependencies: bool = False
    # The value of each of the stack's `args` that has one.
    args: dict[str, str] = field(default_factory=dict)

    @property
    def skips(self) -> list[str]:
        return [f"Skipping {name}: {reason}" for name, reason in self.skipped.items()]

    @property
    def build_steps(self) -> list[BuildStep]:
        return [step for step in self.steps.values() if isinstance(step, BuildStep)]

    @property
    def base_images(self) -> list[str]:
        """What a builder pulls."""
        return [s.image.base for s in self.steps.values() if not isinstance(s, AssemblyStep)]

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
        python = f", Python {self.toolchain.python}" if self.pythons and self.toolchain else ""
        return f"{self.stack} {self.variant}{gpus} on {self.platform}{python}"

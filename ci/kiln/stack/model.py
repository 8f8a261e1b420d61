"""The schema of a stack file. The descriptions are the source of docs/stack-reference.md."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kiln.errors import choices
from kiln.stack import fields as f
from kiln.stack.archs import Backend


class UnknownKeyError(ValueError):
    def __init__(self, key: str, valid: list[str]) -> None:
        super().__init__(f'unknown key "{key}"\n{choices(key, valid)}')
        self.key = key


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise UnknownKeyError(key, list(cls.model_fields))
        # A key with nothing after it is a key left out.
        return {key: value for key, value in data.items() if value is not None}


class Source(Model):
    """Where code comes from. Give one of `path`, `git`, `sdist` and `wheel`."""

    path: f.Line | None = None
    """A folder, relative to the stack file."""
    git: f.GitUrl | None = None
    """A git repository, with its submodules."""
    ref: f.GitRef | None = None
    """With `git`: a branch, tag or commit. The default is the repository's HEAD."""
    sdist: f.Release | None = None
    """A source release on the package index, as `NAME==VERSION`."""
    wheel: f.Release | None = None
    """A prebuilt wheel on the package index, as `NAME==VERSION`."""
    exclude: f.Texts = ()
    """With `path`: patterns in .gitignore's syntax to leave out. `!PATTERN` lets files back in."""
    verbatim: f.Texts = ()
    """With `path`: patterns of files that the build only copies. Editing one runs no container."""

    @property
    def release(self) -> str:
        """What the lock knows it by. A folder is not locked."""
        return f"{self.git}@{self.ref or 'HEAD'}" if self.git else self.sdist or self.wheel or ""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(bool(kind) for kind in (self.path, self.git, self.sdist, self.wheel)) != 1:
            raise ValueError(
                "a source needs exactly one of path, git, sdist and wheel\n"
                "Write, for example, source: {path: src}"
            )
        if self.ref and not self.git:
            raise ValueError("only a git source has a ref\nRemove ref, or use git.")
        for key in ("exclude", "verbatim"):
            if getattr(self, key) and not self.path:
                raise ValueError(f"only a path source has {key}\nRemove {key}, or use path.")
        return self


class Additions(Model):
    packages: f.SystemPackages = ()
    """System packages to install with apt."""
    python_packages: f.Requirements = ()
    """Python requirements to install. The lock pins them and their dependencies by hash."""
    setup: f.Texts = ()
    """**Shell commands**, run after those are installed."""


class Compiled(Additions):
    source: Source
    """Where its code comes from."""
    needs: f.Names = ()
    """Components whose wheels, with all that they need, are installed before it builds."""
    env: dict[f.Variable, f.Text] = Field(default_factory=dict)
    """Variables for its build, taken literally."""
    build: f.Text | None = None
    """**A shell command** that replaces the default build, and writes to `$KILN_OUT`."""
    memory_per_job: f.Memory | None = None
    """What one compiler takes, such as `2GiB`. A CUDA job counts it `NVCC_THREADS` times."""
    secrets: f.Variables = ()
    """Secrets that its build may read, as variables of these names."""
    gpu_libraries: f.Texts = ()
    """Patterns of paths in its wheel. In a GPU variant, each must match a library with GPU code."""
    missing_gpu_archs: dict[f.Line, f.GpuArchs] = Field(default_factory=dict)
    """For a pattern of paths in its wheel, the architectures that those libraries may lack."""
    external_libraries: f.Texts = ()
    """More patterns like the toolchain's. `!PATTERN` takes back one that this wheel provides."""


class Component(Compiled):
    """A base wheel. By default it is built as a standard Python project."""

    variants: f.Names = ()
    """The variants that have it. The default is all. In the others, a need of it is dropped."""


class Kernels(Compiled):
    """The engine's native code. By default it is configured, built and installed by CMake."""


class Engine(Compiled):
    """The project that is built last, and that the runtime image is for."""

    kernels: Kernels | None = None
    """Native code that is compiled in a step of its own. Its output is added to the wheel."""


class Runtime(Additions):
    """What the system image holds, beneath the wheels."""

    env: dict[f.Variable, f.Line] = Field(default_factory=dict)
    """Variables of the base and runtime images."""


class ToolchainRuntime(Runtime):
    """What programs that were built with a toolchain need to run."""

    image: f.ImageName | None = None
    """The image that the system image starts from. The default is the toolchain's `image`."""


class StackRuntime(Runtime):
    """The runtime image. Its packages are installed after those of the toolchain's `runtime`."""

    entrypoint: f.Texts = ()
    """The image's entry point, as a list of arguments."""
    check: f.Texts = ()
    """Arguments of a command that must succeed in the image, after the engine was imported."""
    labels: dict[f.Line, f.Line] = Field(default_factory=dict)
    """OCI labels of the base and runtime images."""


class Toolchain(Additions):
    """An image with compilers, Python and sccache, and the runtime that goes with it."""

    extends: f.Name | None = None
    """A shipped toolchain to start from. Packages and `setup` are added to its own."""
    description: f.Line | None = None
    """A few words for messages, such as `ROCm 5.7`."""
    backend: Backend | None = None
    """`cpu`, `cuda` or `rocm`. Required, unless it is inherited."""
    image: f.ImageName | None = None
    """The image to start from. Required, unless it is inherited."""
    python: f.PythonVersion | None = None
    """The Python that the image has or its packages bring. Required, unless it is inherited."""
    gpu_archs: f.GpuArchs = ()
    """The architectures that it can compile. Left out, any of its back end's is let through."""
    platforms: f.Platforms = ()
    """The platforms that it exists for. The default is all."""
    env: dict[f.Variable, f.Text] = Field(default_factory=dict)
    """Variables for every step that it builds."""
    local_version: f.LocalVersion | None = None
    """What follows `+` in its wheels' versions. The default is the variant's name."""
    external_libraries: f.Texts = ()
    """Patterns of libraries that users get elsewhere. A wheel may link to one, but not hold it."""
    runtime: ToolchainRuntime = ToolchainRuntime()
    """What the system image needs."""


class Checks(Model):
    """Limits that every build is held to. A variant's keys replace the stack's."""

    manylinux: f.Glibc | None = None
    """The newest manylinux tag that a wheel may need, as its glibc version: `2.35`."""
    wheel_size: f.Budget | None = None
    """The most that a wheel may weigh, such as `500MB`."""
    image_size: f.Budget | None = None
    """The same for the compressed layers of the base or runtime image, together."""
    layer_size: f.Budget | None = None
    """The same for any one of those layers."""
    conflicts: dict[f.Distribution, f.Distributions] = Field(default_factory=dict)
    """For a package in the image, the requirements of its own that may go unmet."""
    foreign_binaries: f.Texts = ()
    """Patterns of paths, in a wheel or the system image, that may be for another CPU."""


class Variant(Model):
    """One flavour of the stack, such as `rocm`."""

    toolchain: Toolchain
    """A shipped toolchain's name, or a definition."""
    gpu_archs: f.GpuArchs = ()
    """What to compile for: `[gfx90a, gfx942]`, `"gfx90a;gfx942"` or `"8.0 9.0a 10.0+PTX"`."""
    platforms: f.Platforms = ("linux/amd64",)
    """The platforms that it is built for. A build takes the first, unless told another."""
    checks: Checks = Checks()
    """Limits for this variant alone."""

    @model_validator(mode="before")
    @classmethod
    def _named_toolchain(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("toolchain"), str):
            return data | {"toolchain": {"extends": data["toolchain"]}}
        return data


class Stack(Model):
    """The top of a stack file."""

    format: Literal["1"] = "1"
    """The version of this file format."""
    extends: f.Line | None = None
    """A shipped stack's name or another stack file, which this one is laid over."""
    name: f.Name
    """The stack's name, which its local images carry."""
    variants: dict[f.Name, Variant] = Field(min_length=1)
    """The variants, by name."""
    default_variant: f.Name | None = None
    """The variant whose engine has no local version, and pins the public base wheels."""
    components: dict[f.Name, Component] = Field(default_factory=dict)
    """The base wheels, by name."""
    engine: Engine | None = None
    """The engine, if there is one."""
    runtime: StackRuntime = StackRuntime()
    """The runtime image."""
    checks: Checks = Checks()
    """Limits for all variants."""

    def checks_of(self, variant: str) -> Checks:
        own = self.variants[variant].checks
        return self.checks.model_copy(update={k: getattr(own, k) for k in own.model_fields_set})

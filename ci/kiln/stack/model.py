"""The schema of a stack file. The descriptions are the source of docs/stack-reference.md."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kiln.binaries.archs import Backend
from kiln.stack import fields as f
from kiln.stack.automation import Ci, Tests
from kiln.stack.base import Additions as Additions
from kiln.stack.base import Model as Model
from kiln.stack.base import UnknownKeyError as UnknownKeyError


class Source(Model):
    """Where code comes from. Give one of `path`, `git`, `url`, `sdist` and `wheel`."""

    path: f.Line | None = None
    """A folder, relative to the stack file."""
    git: f.GitUrl | None = None
    """A git repository."""
    ref: f.GitRef | None = None
    """With `git`: a branch, tag or commit, by default HEAD. Alone, it changes an inherited one."""
    url: f.ArchiveUrl | None = None
    """A tar or zip archive: its address, or its path from the stack file. Its hash is locked."""
    sdist: f.Release | None = None
    """A source release on the package index, as `NAME==VERSION`."""
    wheel: f.Release | None = None
    """A prebuilt wheel on the package index, as `NAME==VERSION`."""
    index: f.Name | None = None
    """With `sdist` or `wheel`: one of the stack's `indexes`, instead of this machine's own."""
    exclude: f.Texts = ()
    """With `path`: patterns in .gitignore's syntax to leave out. `!PATTERN` lets files back in."""
    verbatim: f.Texts = ()
    """With `path`: patterns of files that the build only copies. Editing one runs no container."""

    @property
    def release(self) -> str:
        """What the lock knows it by. A folder is not locked."""
        if self.git:
            return f"{self.git}@{self.ref or 'HEAD'}"
        named = self.url or self.sdist or self.wheel or ""
        return named + (f" from {self.index}" if self.index else "")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.ref and not self.git:
            raise ValueError("only a git source has a ref\nRemove ref, or use git.")
        if sum(bool(kind) for kind in (self.path, self.git, self.url, self.sdist, self.wheel)) != 1:
            raise ValueError(
                "a source needs exactly one of path, git, sdist and wheel, or a url\n"
                "Write, for example, source: {path: src}"
            )
        if self.index and not (self.sdist or self.wheel):
            raise ValueError("only an sdist or a wheel has an index\nRemove index.")
        for key in ("exclude", "verbatim"):
            if getattr(self, key) and not self.path:
                raise ValueError(f"only a path source has {key}\nRemove {key}, or use path.")
        return self


NO_SOURCE = Source.model_construct()


class Runtime(Additions):
    """What the system image holds, beneath the wheels."""

    env: dict[f.Variable, f.Line] = Field(default_factory=dict)
    """Variables of the base and runtime images."""


class PartRuntime(Runtime):
    """What a component or the engine needs in the image. Steps that need it get the packages."""

    requirements: f.InnerPaths = ()
    """Requirements files in its source, which are added to `python_packages`."""


class Checkout(Model):
    """Keys that a source gets whenever it is a `path`, as with `--use NAME=path:DIR`."""

    exclude: f.Texts = ()
    """As in a source."""
    verbatim: f.Texts = ()
    """As in a source."""


class Sourced(Model):
    source: Source = NO_SOURCE
    """Where its code comes from. Only a component with `build`, or kernels, may leave it out."""
    subdirectory: f.InnerPath = "."
    """The folder of the source that counts."""
    submodules: f.InnerPaths | None = None
    """The submodules to fetch of a git source. The default is all, and `[]` is none."""


class Input(Sourced):
    """A further source that a build would otherwise download. The variable names its folder."""

    named_in: f.InnerPath | None = None
    """A file of the main source that must hold this one's ref, so that the two cannot drift."""


class Compiled(Sourced, Additions):
    recipe: f.Line | None = None
    """A shipped recipe's name, or a file with any of these keys, which these are laid over."""
    patches: f.Lines = ()
    """Files for `git apply`, relative to the file that names them."""
    inputs: dict[f.Variable, Input] = Field(default_factory=dict)
    """Further sources, each by the variable that its build finds it in."""
    checkout: Checkout = Checkout()
    """What applies if its source is a folder."""
    network: bool = False
    """Whether its build may use the network."""
    strip: bool = True
    """Whether `$LDFLAGS` tells the linker to leave out symbols and debugging information."""
    supported_gpu_archs: f.Words = ()
    """Patterns such as `gfx9*`. It gets those of the list that match. With none, it is skipped."""
    requirements: f.InnerPaths = ()
    """Requirements files in its source, which are added to `python_packages`."""
    without: f.Distributions = ()
    """Packages to leave out of the requirements that kiln reads from its source."""
    needs: f.Names = ()
    """Components whose wheels, with all that they need, are installed before it builds."""
    env: dict[f.Variable, f.Text] = Field(default_factory=dict)
    """Variables for its build, taken literally."""
    build: f.Text | None = None
    """**A shell command** that replaces the default build, and writes to `$KILN_OUT`."""
    memory_per_job: f.Memory | None = None
    """What one compiler takes, such as `2GiB`. A CUDA job counts it `NVCC_THREADS` times."""
    timeout: f.Seconds | None = None
    """How long its container may run, such as `8h`. By default there is no limit."""
    secrets: f.Variables = ()
    """Secrets that its build may read, as variables of these names."""
    gpu_libraries: f.Texts = ()
    """Patterns of paths in its wheel. In a GPU variant, each must match a library with GPU code."""
    missing_gpu_archs: dict[f.Line, f.GpuArchsOrAny] = Field(default_factory=dict)
    """For a pattern of paths in its wheel, the architectures that those may lack. `"*"` is any."""
    external_libraries: f.Texts = ()
    """More patterns like the toolchain's. `!PATTERN` takes back one that this wheel provides."""


class Installed(Compiled):
    runtime: PartRuntime = PartRuntime()
    """What it needs to run."""
    provides: f.Distributions = ()
    """Its distribution's name. No requirement then brings a public package of that name."""
    imports: f.Modules | None = None
    """Modules that must import in the image, without a GPU. By default kiln tries its packages."""


class Component(Installed):
    """A base wheel or an install prefix. By default it is built as a standard Python project."""

    variants: f.Names = ()
    """The variants that have it. The default is all. In the others, a need of it is dropped."""
    backends: f.Backends = ()
    """The same, by the variant's back end: `cpu`, `cuda` or `rocm`."""
    platforms: f.Platforms = ()
    """The same, by the platform."""
    optional: bool = False
    """Whether it is left out unless `--use NAME` asks for it."""
    image_only: bool = False
    """Whether its wheel only goes into the image. It is then neither delivered nor pinned."""
    prefix: f.Prefix | None = None
    """Instead of a wheel, `build` fills this folder below `$KILN_OUT`, for the image."""


class Kernels(Compiled):
    """The engine's native code. By default it has the engine's source, and is built by CMake."""


class Engine(Installed):
    """The project that is built last, and that the runtime image is for."""

    kernels: Kernels | None = None
    """Native code that is compiled in a step of its own. Its output is added to the wheel."""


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


class Names(Model):
    """What `{name}` stands for in a tag."""

    commit: f.CommitName = "nightly-{commit}"
    """One nightly. The default is `nightly-{commit}`."""
    nightly: f.Alias = "nightly"
    """The newest nightly. The default is `nightly`."""
    version: f.VersionName = "v{version}"
    """One release. The default is `v{version}`."""
    latest: f.Alias = "latest"
    """The newest release that is no pre-release. The default is `latest`."""

    @model_validator(mode="after")
    def _two_aliases(self) -> Self:
        if self.nightly == self.latest:
            raise ValueError("nightly and latest have one name\nRename one of them.")
        return self


class Release(Model):
    """Where builds are published. With `when`, a variant has keys of its own."""

    index: f.Line | None = None
    """The wheel index: a folder, relative to the stack file, or an S3 address."""
    index_url: f.IndexUrl | None = None
    """Where users reach that index. The default is the folder or the bucket itself."""
    staging: f.Repository | None = None
    """The repository that holds each commit's images until they are promoted."""
    repositories: f.Repositories = ()
    """The public repositories."""
    base_repositories: f.Repositories = ()
    """Those of the base images. The default is the same."""
    tags: f.TagTemplates = Field(("{name}{-variant}", "{name}{-variant}-{arch}"), min_length=1)
    """The runtime image's. The default is `{name}{-variant}` and `{name}{-variant}-{arch}`."""
    base_tags: f.TagTemplates = ("{name}{-variant}-base",)
    """The base image's. The default is `{name}{-variant}-base`, and `[]` is none."""
    names: Names = Names()
    """The names of nightlies and releases."""
    keep: int = Field(14, ge=1)
    """How many nightlies of each variant `kiln prune` keeps. The default is 14."""
    pinned: f.Commits = ()
    """Commits whose nightlies it keeps as well."""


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
    notice: f.Text | None = None
    """What kiln says before it builds, such as how long that takes."""
    indexes: dict[f.Name, f.IndexUrl] = Field(default_factory=dict)
    """Package indices that a source may name. `$KILN_INDEX_NAME` adds or replaces one."""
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
    release: Release = Release()
    """Where its wheels and images are published."""
    tests: Tests | None = None
    """The test image, and what `kiln test` runs in it."""
    ci: Ci = Ci()
    """What `kiln pipeline` needs to know of your CI."""

    def checks_of(self, variant: str) -> Checks:
        own = self.variants[variant].checks
        return self.checks.model_copy(update={k: getattr(own, k) for k in own.model_fields_set})

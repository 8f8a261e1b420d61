"""The schema of a stack file. The descriptions are the source of docs/stack-reference.md."""

import shlex
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from kiln.binaries.archs import Backend
from kiln.stack import fields as f
from kiln.stack.fields import Additions, Model


class Source(Model):
    """Where code comes from. Give one of `path`, `git`, `url`, `sdist` and `wheel`."""

    path: f.Line | None = None
    """A folder, relative to the stack file."""
    git: f.GitUrl | None = None
    """A git repository."""
    ref: f.GitRef | None = None
    """With `git`: a branch, tag or commit, by default HEAD. Alone, it replaces an inherited ref."""
    former_ref: f.GitRef | None = None
    """With `git`: a ref that `ref` has replaced. A lock that pins it holds until it is updated."""
    version: f.PythonRelease | None = None
    """The version that it builds, if its ref does not say. The engine's requirements judge it."""
    url: f.ArchiveUrl | None = None
    """A tar or zip archive, by address or by a path relative to the stack file. Locked by hash."""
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
        """The source's key in the lock. A folder has none."""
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


class Runtime(Additions):
    """What the system image holds, beneath the wheels."""

    env: dict[f.Variable, f.EnvValue] = Field(default_factory=dict)
    """Variables of the images. `$NAME` is expanded [as in Docker's ENV](deploying.md#variables)."""
    inherited_env: tuple[dict[f.Variable, f.EnvValue], ...] = ()
    """Filled by kiln: each `env` that lies beneath this one, from `extends`, a recipe or `when`."""

    @property
    def assignments(self) -> list[tuple[str, str]]:
        return [pair for env in (*self.inherited_env, self.env) for pair in env.items()]


class PartRuntime(Runtime):
    """What a component or the engine needs in the image. Steps that need it get the packages."""

    requirements: f.InnerPaths = ()
    """Requirements files in its source, which are added to `python_packages`."""


class Checkout(Model):
    """Keys that a source gets whenever it is a `path`, as with `--use NAME=path:DIR`."""

    exclude: f.Texts = ()
    """Patterns of files to leave out, like a source's `exclude`."""
    verbatim: f.Texts = ()
    """Patterns of files that the build only copies, like a source's `verbatim`."""


NO_SOURCE = Source.model_construct()


class Sourced(Model):
    source: Source = NO_SOURCE
    """Where its code comes from. Only a component with `build`, or kernels, may leave it out."""
    subdirectory: f.InnerPath = "."
    """The folder inside the source to use. The default is the source's top folder."""
    submodules: f.InnerPaths | None = None
    """The submodules to fetch, or that a folder must have. The default is all, and `[]` is none."""
    unchecked: f.Texts = ()
    """Patterns of paths in the source to take as they are, such as an empty submodule."""


class Input(Sourced):
    """An extra source that the build would otherwise download. The variable holds its path."""

    named_in: f.InnerPath | None = None
    """A file in the main source that must contain this input's ref, or the step fails."""
    ref_pattern: f.RefPattern | None = None
    """A regular expression whose one group finds the ref in `named_in`, in a `path` source."""


class Compiled(Sourced, Additions):
    recipe: f.Line | None = None
    """A shipped recipe's name, or a file that holds any of these keys. Keys here override it."""
    patches: f.Lines = ()
    """Files for `git apply`, relative to the file that names them."""
    inputs: dict[f.Variable, Input] = Field(default_factory=dict)
    """Extra sources. Each key is the variable that gives the build that source's path."""
    checkout: Checkout = Checkout()
    """The `exclude` and `verbatim` patterns to use if the source is a `path`."""
    network: bool = False
    """Whether the build may use the network."""
    strip: bool = True
    """Whether `$LDFLAGS` tells the linker to leave out symbols and debugging information."""
    supported_gpu_archs: f.Words = ()
    """Patterns such as `gfx9*`. The step builds for matching GPUs, and is skipped if none match."""
    requirements: f.InnerPaths = ()
    """Requirements files in its source, which are added to `python_packages`."""
    crates: f.Lines = ()
    """Cargo.toml files in its source. Their crates are fetched first, and cargo runs offline."""
    without: f.Distributions = ()
    """Packages to leave out of the requirements that kiln reads from its source."""
    ignored_options: f.PipOptions = ()
    """Options of pip to ignore in its requirements files, such as `--extra-index-url`."""
    needs: f.Names = ()
    """Components to install before this step builds, along with everything that they need."""
    env: dict[f.Variable, f.Text] = Field(default_factory=dict)
    """Environment variables for the build. Their values are not expanded."""
    build: f.Text | None = None
    """**A shell command** that replaces the default build, and writes to `$KILN_OUT`."""
    memory_per_job: f.Memory | None = None
    """The memory of one compiler job, such as `2GiB`. For CUDA, multiplied by `NVCC_THREADS`."""
    disk: f.Memory | None = None
    """How much of the builder's disk the build fills, such as `10GB`. It must be free."""
    timeout: f.Seconds | None = None
    """How long the step's container may run, such as `8h`. By default there is no limit."""
    shards: int = Field(1, ge=1, le=256)
    """Over how many jobs a pipeline spreads its compile. That needs `ci.sccache`."""
    secrets: f.Variables = ()
    """The names of secrets that the build gets as environment variables."""
    gpu_libraries: f.Texts = ()
    """Patterns of paths in its wheel. In a GPU variant, each must match a library with GPU code."""
    missing_gpu_archs: dict[f.Line, f.GpuArchsOrAny] = Field(default_factory=dict)
    """Maps a pattern of paths in the wheel to architectures that they may lack. `"*"` is any."""
    external_libraries: f.Texts = ()
    """Adds to the toolchain's `external_libraries`. `!PATTERN` lets this wheel contain one."""
    optional_libraries: f.Texts = ()
    """Patterns of paths in its wheel that need not load, or of libraries that may be absent."""
    native_cpu: bool = False
    """Whether code for the builder's own CPU, as from `-march=native`, may be shared."""
    force_gpu_archs: bool = False
    """Whether the variant's GPUs replace those that its build gives to nvcc or to HIP's clang."""


class Installable(Compiled):
    runtime: PartRuntime = PartRuntime()
    """The packages and variables that it needs in the image."""
    provides: f.Distributions = ()
    """The package name of its wheel. Kiln then never installs a public package of that name."""
    imports: f.Modules | None = None
    """Modules that must import in the image, without a GPU. By default kiln tries its packages."""


class Component(Installable):
    """A base wheel or an install prefix. By default it is built as a standard Python project."""

    variants: f.Names = ()
    """The variants that include it, by default all. Other variants drop it from every `needs`."""
    backends: f.Backends = ()
    """The back ends that include it, by default all: `cpu`, `cuda` or `rocm`."""
    platforms: f.Platforms = ()
    """The platforms that include it, by default all."""
    optional: bool = False
    """Whether it is left out unless `--use NAME` asks for it."""
    image_only: bool = False
    """Whether its wheel goes only into the image, and not into `wheels/` or the engine's pins."""
    prefix: f.Prefix | None = None
    """An install folder that `build` fills under `$KILN_OUT`, instead of making a wheel."""
    build_only: bool = False
    """With `prefix`: whether only the steps that need it get it, and the image does not."""


class Kernels(Compiled):
    """The engine's native code. By default it has the engine's source, and is built by CMake."""


class Engine(Installable):
    """The project that is built last, and that the runtime image is for."""

    kernels: Kernels | None = None
    """Native code that is compiled in a step of its own. Its output is added to the wheel."""
    sdist: bool | None = None
    """Whether a release of the default variant has an sdist. By default, if it is for PyPI."""
    dynamic_dependencies: bool = False
    """Whether a build locks what the built wheel requires, and adds that to the image."""
    other_platforms: dict[f.VersionMark, dict[f.VersionMark, f.VersionMark]] | None = None
    """Only for `kiln reproduce`: the versions of base wheels on the original's other platforms."""


class ToolchainRuntime(Runtime):
    """What programs that were built with a toolchain need to run."""

    image: f.ImageName | None = None
    """The image that the system image starts from. The default is the toolchain's `image`."""


class Healthcheck(Model):
    """How a container engine tells whether the running image is healthy."""

    command: f.Texts = Field(min_length=1)
    """A command that succeeds when it is: a list of arguments, or **a shell command**."""
    interval: f.Seconds | None = None
    """The time between two checks, such as `30s`."""
    timeout: f.Seconds | None = None
    """How long one check may take."""
    start_period: f.Seconds | None = None
    """How long after the start a failure does not count, such as `10m` to load a model."""
    retries: int | None = Field(None, ge=1)
    """How many failures in a row make the container unhealthy."""

    @model_validator(mode="before")
    @classmethod
    def _command_alone(cls, data: Any) -> Any:
        return {"command": data} if isinstance(data, list | str) else data

    @field_validator("command", mode="before")
    @classmethod
    def _as_docker_takes_it(cls, command: Any) -> Any:
        """Adds Docker's first word, which says how to run the rest, unless the stack has it."""
        if isinstance(command, str):
            command = command.removeprefix("CMD ")
            return ["NONE"] if command == "NONE" else ["CMD-SHELL", command]
        if isinstance(command, list) and command and command[0] not in ("CMD", "CMD-SHELL", "NONE"):
            return ["CMD", *command]
        return command


class StackRuntime(Runtime):
    """The runtime image. Its packages are installed after those of the toolchain's `runtime`."""

    entrypoint: f.Texts = ()
    """The image's entry point, as a list of arguments."""
    cmd: f.Texts = ()
    """The entry point's default arguments. Without one, a list of words or **a shell command**."""
    user: f.User | None = None
    """Who the image runs as: `USER` or `USER:GROUP`, by name or number. By default root."""
    workdir: f.ImagePath | None = None
    """The folder that the image starts in. It is created if it is missing."""
    ports: f.Ports = ()
    """The ports that it listens on, such as `8000` or `9000/udp`."""
    healthcheck: Healthcheck | None = None
    """The health check: its `command` alone, or a mapping with that and its times."""
    files: dict[f.ImagePath, f.Line] = Field(default_factory=dict)
    """Maps a path in the image to a file or folder to copy there, relative to the stack file."""
    after_wheels: f.Texts = ()
    """**Shell commands** that run last, as root in `workdir`, with all files and `env` in."""
    volumes: f.Volumes = ()
    """The folders that a container gets as volumes."""
    stop_signal: f.Signal | None = None
    """The signal that stops a container, such as `SIGINT`. The default is `SIGTERM`."""
    verbatim_bytecode: bool = False
    """Whether verbatim files get bytecode too. An edit to one then runs a container."""
    check: f.Texts = ()
    """Arguments of a command that must succeed in the image, after the engine was imported."""
    labels: dict[f.Line, f.Line] = Field(default_factory=dict)
    """OCI labels of the base and runtime images."""

    @field_validator("cmd", mode="before")
    @classmethod
    def _one_line(cls, cmd: Any, info: ValidationInfo) -> Any:
        if not isinstance(cmd, str):
            return cmd
        try:
            return shlex.split(cmd) if info.data.get("entrypoint") else ["/bin/sh", "-c", cmd]
        except ValueError:
            raise ValueError("cmd has a quote that is not closed\nWrite it as a list.") from None


class Toolchain(Additions):
    """An image with compilers, Python and sccache, and the runtime that goes with it."""

    extends: f.Name | None = None
    """A shipped toolchain to start from. The packages and `setup` here are added to it."""
    parent: "Toolchain | None" = None
    """A toolchain to start from, written out here in place of a name in `extends`."""
    description: f.Line | None = None
    """A few words for messages, such as `ROCm 5.7`."""
    backend: Backend | None = None
    """`cpu`, `cuda` or `rocm`. Required, unless it is inherited."""
    image: f.ImageName | None = None
    """The image to start from. Required, unless it is inherited."""
    python: f.PythonVersion | None = None
    """The version of Python in the image or its packages. Required, unless it is inherited."""
    glibc: f.Glibc | None = None
    """Its images' glibc, such as `2.35`, for [the lock](lock.md). A new `image` resets it."""
    pythons: f.PythonVersions = ()
    """The Pythons that a variant may choose. `{python}` in a conda package is the chosen one."""
    gpu_archs: f.GpuArchs = ()
    """The GPU architectures that it can compile for. The default is any of its back end's."""
    platforms: f.Platforms = ()
    """The platforms that the toolchain supports. The default is all."""
    env: dict[f.Variable, f.Text] = Field(default_factory=dict)
    """Variables for every step that it builds. Their values are not expanded."""
    provides: f.Distributions = ()
    """Python packages that both its images already have, such as torch. Kiln installs no other."""
    disk: f.Memory | None = None
    """The disk that its two images fill, such as `20GB`. Kiln warns if the builder has less."""
    local_version: f.LocalVersion | None = None
    """What follows `+` in its wheels' versions. The default is the variant's name."""
    external_libraries: f.Texts = ()
    """Patterns of libraries that users install. A wheel may link to them, and gets no copy."""
    runtime: ToolchainRuntime = ToolchainRuntime()
    """What the system image needs."""


class Checks(Model):
    """Limits that every build must meet. A variant's keys replace the stack's."""

    manylinux: f.Glibc | None = None
    """The newest manylinux tag that a wheel may need, as its glibc version: `2.35`."""
    wheel_size: f.Budget | None = None
    """The largest allowed size of a wheel, such as `500MB`."""
    image_size: f.Budget | None = None
    """The largest allowed compressed size of the base or runtime image."""
    layer_size: f.Budget | None = None
    """The largest allowed compressed size of one layer of the base or runtime image."""
    conflicts: dict[f.Distribution, f.Distributions] = Field(default_factory=dict)
    """Maps a package in the image to those of its requirements that may go unmet."""
    foreign_binaries: f.Texts = ()
    """Patterns of paths, in a wheel or the system image, that may be for another CPU."""
    shared_files: f.Texts = ()
    """Patterns of paths that two wheels may both hold, with other contents in each."""


class Names(Model):
    """What `{name}` stands for in a tag."""

    commit: f.CommitName = "nightly-{commit}"
    """The fixed name of one nightly. The default is `nightly-{commit}`."""
    nightly: f.Alias = "nightly"
    """The alias of the newest nightly. The default is `nightly`."""
    version: f.VersionName = "v{version}"
    """The fixed name of one release. The default is `v{version}`."""
    latest: f.Alias = "latest"
    """The alias of the newest release, not counting pre-releases. The default is `latest`."""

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
    """The public repositories of the base images. The default is `repositories`."""
    tags: f.TagTemplates = Field(("{name}{-variant}", "{name}{-variant}-{arch}"), min_length=1)
    """The runtime image's tags, by default `{name}{-variant}` and `{name}{-variant}-{arch}`."""
    base_tags: f.TagTemplates = ("{name}{-variant}-base",)
    """Tags of the base image. The default is `{name}{-variant}-base`, and `[]` is none."""
    names: Names = Names()
    """The names of nightlies and releases."""
    keep: int = Field(14, ge=1)
    """How many nightlies of each variant `kiln prune` keeps. The default is 14."""
    pinned: f.Commits = ()
    """Commits whose nightlies `kiln prune` always keeps."""
    dropped_kernels: dict[f.Line, f.GpuArchsOrAny] = Field(default_factory=dict)
    """Maps a pattern of paths in a wheel to GPUs that may have fewer kernels than last released."""
    older_nightlies: bool = False
    """Whether a nightly wheel may have a lower version than the release in the same index."""


class Variant(Model):
    """One flavour of the stack, such as `rocm`."""

    toolchain: Toolchain
    """A shipped toolchain's name, or a definition."""
    gpu_archs: f.GpuArchs = ()
    """What to compile for: `[gfx90a, gfx942]`, `"gfx90a;gfx942"` or `"8.0 9.0a 10.0+PTX"`."""
    platforms: f.Platforms = ("linux/amd64",)
    """The variant's platforms. A build uses the first, unless `--platform` names another."""
    pythons: f.PythonVersions = ()
    """The Pythons to build wheels for, by default the toolchain's. The images have the first."""
    checks: Checks = Checks()
    """Limits for this variant alone."""

    @model_validator(mode="before")
    @classmethod
    def _named_toolchain(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("toolchain"), str):
            return data | {"toolchain": {"extends": data["toolchain"]}}
        return data


class Runnable(Model):
    command: f.Text
    """**A shell command**, run in `/workspace` of the test image."""
    env: dict[f.Variable, f.Text] = Field(default_factory=dict)
    """Environment variables for the command. Their values are not expanded."""
    timeout: f.Seconds = 3600
    """How long one run may take, such as `30m`. The default is `1h`."""
    gpus: int = Field(0, ge=0)
    """How many GPUs the command needs. If it needs any, it runs only with `--gpus`."""
    network: bool = False
    """Whether the command may use the network."""
    secrets: f.Variables = ()
    """The names of secrets that the command gets as environment variables."""


class Area(Runnable):
    """Tests that run together. Kiln collects the JUnit files that they write to `$KILN_OUT`."""

    paths: f.Patterns = ()
    """Patterns of the files it tests, from the repository's top. Without any, it always runs."""
    shards: int = Field(1, ge=1, le=256)
    """How many shards to run. `$KILN_SHARD` is each one's index from 0, out of `$KILN_SHARDS`."""
    soft_fail: bool = False
    """Whether a failure is only reported, and does not fail the run."""


class Benchmark(Runnable):
    """A command that prints a JSON document of numbers, for `kiln test --against`."""

    lower: f.Texts = ()
    """Patterns such as `*.latency_ms`, of the numbers for which lower is better."""
    higher: f.Texts = ()
    """Patterns such as `*.tokens_per_s`, of the numbers for which higher is better."""
    runs: int = Field(5, ge=1, le=1000)
    """How many times it runs in each image, by default 5. With 1, no change counts as noise."""
    threshold: f.Fraction = 0.05
    """How much worse a number may get. The default is `5%`."""

    @model_validator(mode="after")
    def _has_numbers(self) -> Self:
        if not (self.lower or self.higher):
            raise ValueError("it names no number to compare\nAdd `lower` or `higher`.")
        return self


class Tests(Additions):
    """The test image is the runtime image with these packages and files, and no entry point."""

    files: f.InnerPaths = ("tests",)
    """The project's files and folders to copy to `/workspace`. The default is `tests`."""
    requirements: f.InnerPaths = ()
    """The project's requirements files, which are added to `python_packages`."""
    ignored_options: f.PipOptions = ()
    """Options of pip to ignore in those files, such as `--editable`."""
    run_all: f.Patterns = ()
    """Patterns of files whose change runs every area, as a change to the stack or lock does."""
    areas: dict[f.Name, Area] = Field(default_factory=dict)
    """The test areas, by name."""
    benchmarks: dict[f.Name, Benchmark] = Field(default_factory=dict)
    """The benchmarks, by name."""


class Untrusted(Model):
    """Where pull requests and side branches write. They can only read the main branch's caches."""

    store: f.Line | None = None
    """Their store. The default is the folder `pull-requests` under the main store."""
    image_store: f.Repository | None = None
    """Their image store. The default is the main one's name with the suffix `-pull-requests`."""
    sccache: f.Line | None = None
    """Their sccache address. The default is the folder `pull-requests` under the main one."""
    index: f.Line | None = None
    """The S3 address of an index for their wheels. Without it, the wheels are job artifacts."""
    index_url: f.IndexUrl | None = None
    """Where users reach that index."""
    aws_role: f.AwsRole | None = None
    """The role that their jobs assume. They never get `ci.aws_role`."""


class Ci(Model):
    """The pipeline. With `when`, a variant or a platform has runners and caches of its own."""

    store: f.Line | None = None
    """An S3 address, or a folder that all runners share. The default is `$KILN_STORE`."""
    image_store: f.Repository | None = None
    """The repository in which jobs share images. The default is `$KILN_IMAGE_STORE`."""
    sccache: f.Line | None = None
    """The S3 address of sccache's cache. The default is `$KILN_SCCACHE`, if that is set."""
    layer_cache: f.Repository | None = None
    """A repository for Bake's layer caches. The default is `$KILN_LAYER_CACHE`, if that is set."""
    pull_requests: Untrusted = Untrusted()
    """Separate caches for pull requests and side branches, which no release reads."""
    variants: f.Names = ()
    """The variants to build. The default is all."""
    runner: f.Labels = ()
    """Buildkite's queue, with any `TAG=VALUE`, or GitHub's labels. See [CI](ci.md)."""
    gpu_runner: f.Labels = ()
    """The queue or labels for test areas that need a GPU. Without it, those areas do not run."""
    builder: f.Line | None = None
    """The jobs' `--builder`."""
    setup: f.Texts = ()
    """**Shell commands** that start every job, for example to install kiln or to log in."""
    timeout: f.Seconds = 12 * 3600
    """How long a job may run. The default is `12h`, and `6h` on GitHub's standard runners."""
    aws_role: f.AwsRole | None = None
    """The ARN of a role that jobs assume with the CI provider's identity, and keep renewed."""
    main_branch: f.Branch = "main"
    """The branch that nightlies come from. The default is `main`."""
    attach_toolchain: bool = False
    """Whether staged images get `--attach-toolchain`."""
    sbom: bool = False
    """Whether staged images get `--sbom`."""
    sign: f.Line | None = None
    """The key for `--sign`, such as `env://COSIGN_KEY`."""
    rehearse: bool = True
    """Whether `kiln publish wheels` tests the install command. A private index needs `false`."""
    pypi: bool = False
    """Whether a release ends with `kiln publish pypi`."""
    schedule: f.Cron = "17 3 * * *"
    """On GitHub: when the nightly starts, in UTC. The default is `17 3 * * *`."""
    secrets: f.Variables = ()
    """On GitHub: repository secrets, each for [the jobs that need it](ci.md#secrets)."""
    environment: f.Name | None = None
    """On GitHub: the environment whose secrets the main branch and tags get instead."""
    permissions: dict[f.Name, Literal["read", "write", "none"]] = Field(default_factory=dict)
    """On GitHub: the permissions of the job's token, in addition to `contents: read`."""
    large: bool | None = None
    """On GitHub: whether jobs outgrow a standard runner. By default they do if torch is built."""
    waves: int = Field(4, ge=1, le=32)
    """On GitHub: over how many stages a variant's build steps are spread. The default is 4."""


class Stack(Model):
    """The top of a stack file."""

    format: Literal["1"] = "1"
    """The version of this file format."""
    extends: f.Line | None = None
    """A shipped stack's name or another stack file, to start from. Keys here override it."""
    name: f.Name
    """The stack's name, which is also the name of its local images."""
    notice: f.Text | None = None
    """A message that kiln prints before it builds, such as how long the build takes."""
    args: dict[f.Variable, f.EnvValue | None] = Field(default_factory=dict)
    """Build arguments and their defaults. `--build-arg` sets one, and `$NAME` uses it."""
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
    """The settings of the pipelines that `kiln pipeline` generates."""

    def checks_of(self, variant: str) -> Checks:
        own = self.variants[variant].checks
        return self.checks.model_copy(update={k: getattr(own, k) for k in own.model_fields_set})

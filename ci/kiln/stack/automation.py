"""The schema of a stack's `tests` and `ci`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from kiln.stack import fields as f
from kiln.stack.base import Additions, Model


class Run(Model):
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


class Area(Run):
    """Tests that run together. Kiln collects the JUnit files that they write to `$KILN_OUT`."""

    paths: f.Patterns = ()
    """Patterns of the files it tests, from the repository's top. Without any, it always runs."""
    shards: int = Field(1, ge=1, le=256)
    """How many shards to run. `$KILN_SHARD` is each one's index from 0, out of `$KILN_SHARDS`."""
    soft_fail: bool = False
    """Whether a failure is only reported, and does not fail the run."""


class Benchmark(Run):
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
    """The ARN of a role that jobs assume with the CI host's identity, and renew while they run."""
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

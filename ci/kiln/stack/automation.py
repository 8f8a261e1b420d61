"""The schema of a stack's `tests` and `ci`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from kiln.stack import fields as f
from kiln.stack.base import Additions, Model


class Run(Model):
    command: f.Text
    """**A shell command**, run in `/workspace` of the test image."""
    env: dict[f.Variable, f.Text] = Field(default_factory=dict)
    """Variables for it, taken literally."""
    timeout: f.Seconds = 3600
    """When one run of it is killed, such as `30m`. The default is `1h`."""
    gpus: int = Field(0, ge=0)
    """How many GPUs it needs. With any, it is skipped unless `--gpus` is given."""
    network: bool = False
    """Whether it may use the network."""
    secrets: f.Variables = ()
    """Secrets that it may read, as variables of these names."""


class Area(Run):
    """Tests that run together. JUnit files that it leaves in `$KILN_OUT` are collected."""

    paths: f.Patterns = ()
    """Patterns, from the repository's top, of what it tests. Without any, it always runs."""
    shards: int = Field(1, ge=1, le=256)
    """How often it runs, each time with another `$KILN_SHARD`, from 0 to below `$KILN_SHARDS`."""
    soft_fail: bool = False
    """Whether its failure is only reported."""


class Benchmark(Run):
    """A command that prints a JSON document of numbers, for `kiln test --against`."""

    lower: f.Texts = ()
    """Patterns such as `*.latency_ms`, of the numbers for which lower is better."""
    higher: f.Texts = ()
    """The same, for those where higher is."""
    runs: int = Field(5, ge=1, le=1000)
    """How often it runs in each image. The default is 5. With 1, every change is beyond noise."""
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
    """Patterns like an area's `paths`, whose change runs every area. The stack's own files do."""
    areas: dict[f.Name, Area] = Field(default_factory=dict)
    """The test areas, by name."""
    benchmarks: dict[f.Name, Benchmark] = Field(default_factory=dict)
    """The benchmarks, by name."""


class Untrusted(Model):
    """Where pull requests and side branches write. They only read what the others wrote."""

    store: f.Line | None = None
    """The default is `pull-requests` below the store."""
    image_store: f.Repository | None = None
    """The default is the image store's name with `-pull-requests`."""
    sccache: f.Line | None = None
    """The default is `pull-requests` below sccache's."""
    index: f.Line | None = None
    """An S3 address for their wheels. Without it, those are artifacts of the job."""
    index_url: f.IndexUrl | None = None
    """Where users reach that index."""


class Ci(Model):
    """The pipeline. With `when`, a variant or a platform has runners and caches of its own."""

    store: f.Line | None = None
    """An S3 address, or a folder that all runners share. The default is `$KILN_STORE`."""
    image_store: f.Repository | None = None
    """The repository through which jobs hand on images. The default is `$KILN_IMAGE_STORE`."""
    sccache: f.Line | None = None
    """An S3 address. The default is `$KILN_SCCACHE`, if that is set."""
    layer_cache: f.Repository | None = None
    """A repository for Bake's layer caches. The default is `$KILN_LAYER_CACHE`, if that is set."""
    pull_requests: Untrusted = Untrusted()
    """The same places, for builds that no release may depend on."""
    variants: f.Names = ()
    """The variants to build. The default is all."""
    runner: f.Labels = ()
    """Buildkite's queue, with any `TAG=VALUE`, or GitHub's labels. See [CI](ci.md)."""
    gpu_runner: f.Labels = ()
    """The same, for test areas that need a GPU. Without it they are left out."""
    builder: f.Line | None = None
    """The jobs' `--builder`."""
    setup: f.Texts = ()
    """**Shell commands** that start every job, as to install kiln and log in to a registry."""
    timeout: f.Seconds = 12 * 3600
    """When the host ends a job. The default is `12h`."""
    main_branch: f.Branch = "main"
    """The branch that nightlies come from. The default is `main`."""
    attach_toolchain: bool = False
    """Whether staged images get `--attach-toolchain`."""
    sbom: bool = False
    """Whether they get `--sbom`."""
    sign: f.Line | None = None
    """The key for `--sign`, such as `env://COSIGN_KEY`."""
    rehearse: bool = True
    """Whether `kiln publish wheels` rehearses the install. A private index needs `false`."""
    pypi: bool = False
    """Whether a release ends with `kiln publish pypi`."""
    schedule: f.Cron = "17 3 * * *"
    """On GitHub: when the nightly starts, in UTC. The default is `17 3 * * *`."""
    secrets: f.Variables = ()
    """On GitHub: the repository's secrets that jobs get, beside those that steps and tests name."""
    environment: f.Name | None = None
    """On GitHub: the environment whose secrets the main branch and tags get instead."""
    permissions: dict[f.Name, Literal["read", "write", "none"]] = Field(default_factory=dict)
    """On GitHub: those of the job's token, beside `contents: read`."""

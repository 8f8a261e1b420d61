"""A pipeline's run, every job that it can have, and the dependencies between those jobs."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import yaml
from packaging.version import Version

from kiln.binaries import archs
from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.host.ci import Event
from kiln.plan.revision import Revision, version_of_ref
from kiln.plan.steps import AssemblyStep, BuildStep, Plan
from kiln.release.channel import Channel
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import Ci

# Both CI providers allow 100 characters, and Buildkite's keys get a prefix in a release.
_LONGEST_ID = 80
# A job's time beside its step or test: the checkout, the setup, downloads and uploads.
OVERHEAD_SECONDS = 30 * 60

JobKind = Literal[
    "shard",
    "step",
    "wheels",
    "test-image",
    "test",
    "images",
    "manifest",
    "pypi-check",
    "index",
    "promote",
    "pypi",
    "prune",
]

# The kinds of job that must pass before anything is published.
_PROOFS: Sequence[JobKind] = ("wheels", "test", "images", "manifest", "pypi-check")

# The only variable of twine's that a check of an upload needs.
PYPI_ADDRESS = "TWINE_REPOSITORY_URL"

# A shorter string is easier to read than an alias of it.
_SHORTEST_SHARED_TEXT = 80


@dataclass(frozen=True)
class Inputs:
    """What the user chose for a run. Every string has been parsed, and is safe in a pipeline."""

    # The version is computed once for all jobs, because runners may have fetched different tags.
    version: str | None = None
    release: bool = False
    gpu_archs: tuple[str, ...] = ()
    force: bool = False

    @classmethod
    def parse(
        cls, version: str | None, release: bool, gpu_archs: str | None, force: bool
    ) -> "Inputs":
        if (gpu_archs or force) and not release:
            raise InputError(
                "a GPU list and a forced rebuild are for a release", "Give its version."
            )
        if release and not version:
            raise InputError("a release needs its version", "Give the one that its git tag names.")
        try:
            gpus = archs.normalise(gpu_archs or "")
        except ValueError as error:
            raise InputError.of_value("--gpu-archs", error) from None
        return cls(Revision.parse(version).version if version else None, release, gpus, force)

    def gpu_archs_of(self, backend: str) -> str | None:
        """One backend's part of the GPU list. With None, the variant keeps its own list."""
        return ";".join(archs.by_backend(self.gpu_archs).get(backend, ())) or None

    @property
    def awaits_release(self) -> bool:
        """Whether a tagged commit's wheels are held back: an index takes a version only once."""
        return bool(self.version and not (self.release or Version(self.version).is_devrelease))

    @property
    def arguments(self) -> list[str]:
        words = [f"--version={self.version}"] if self.version else []
        words += ["--release"] if self.release else []
        words += [f"--gpu-archs={';'.join(self.gpu_archs)}"] if self.gpu_archs else []
        return words + (["--force"] if self.force else [])


@dataclass(frozen=True)
class CiRun:
    """One run of a pipeline: what started it, and the values that all its jobs share."""

    loaded: LoadedStack
    event: Event
    commit: str
    inputs: Inputs = field(default_factory=Inputs)
    # The options that find the stack from the top of a checkout.
    where: Sequence[str] = ()
    # From the command line. These override the stack's.
    store: str | None = None
    image_store: str | None = None

    @property
    def is_trusted(self) -> bool:
        """Whether a release may use what this run builds. A run outside CI is trusted."""
        event, main = self.event, self.loaded.stack.ci.main_branch
        is_version = version_of_ref(event.tag) is not None
        is_local = not (event.provider or event.branch)
        return not event.pull_request and (is_local or is_version or event.branch == main)

    @property
    def channel(self) -> Channel | None:
        if self.inputs.release:
            return Channel.release
        return Channel.nightly if self.event.scheduled and self.is_trusted else None

    @property
    def arguments(self) -> list[str]:
        """The options that each `kiln pipeline` command of this run gets."""
        stores = {"store": self.store, "image-store": self.image_store}
        return [*self.where, *(f"--{name}={value}" for name, value in stores.items() if value)]

    @property
    def mark(self) -> str:
        """An ID for this release among those of its commit. Each forced release has a new one."""
        build = self.event.build if self.inputs.force else ""
        return sha256_json([self.commit, self.inputs.arguments, build])[:12]

    def require_releasable(self, tags: Sequence[str]) -> None:
        if not self.is_trusted:
            raise InputError(
                "a release cannot come from a pull request or a side branch",
                "Start it from its tag, or from the main branch.",
            )
        if (version := self.inputs.version) not in map(version_of_ref, tags):
            raise InputError(
                f"no tag of commit {self.commit[:12]} names the version {version}",
                f"Push the tag v{version} and try again, or correct the version.",
            )
        backends = {toolchain.backend for toolchain in self.loaded.toolchains.values()}
        for backend in {"cuda", "rocm"} - backends:
            if listed := self.inputs.gpu_archs_of(backend):
                raise InputError(
                    f"the stack has no variant for {listed}", "Remove that from the list."
                )


@dataclass(frozen=True)
class CiTarget:
    """A variant on a platform, with its plan."""

    loaded: LoadedStack
    plan: Plan

    @property
    def words(self) -> tuple[str, str]:
        return self.plan.variant, self.plan.platform.partition("/")[2]

    @property
    def secrets(self) -> list[str]:
        return sorted({name for step in self.plan.build_steps for name in step.secrets})

    @property
    def has_more_pythons(self) -> bool:
        return len(self.plan.pythons) > 1

    @property
    def shards(self) -> dict[str, int]:
        """The number of shards of each step that has any, even if this GPU list skips it."""
        specs = {part.name: part.spec for part in self.loaded.parts() if not part.spec.source.wheel}
        return {name: spec.shards for name, spec in specs.items() if spec.shards > 1}


@dataclass(frozen=True)
class CiJob:
    kind: JobKind
    words: tuple[str, ...]
    # The first target decides which runner takes the job.
    targets: Sequence[CiTarget]
    needs: tuple[str, ...] = ()
    # The channels whose runs have this job. If it is empty, every run has the job.
    channels: Collection[Channel] = ()
    # The job's step or test area, and its shard. A step's count from 1, and an area's from 0.
    name: str = ""
    shard: int = 0
    on_gpu: bool = False

    @property
    def id(self) -> str:
        return identifier((self.kind, *self.words))

    @property
    def label(self) -> str:
        return " ".join((self.kind, *self.words))

    @property
    def loaded(self) -> LoadedStack:
        return self.targets[0].loaded

    @property
    def ci(self) -> Ci:
        return self.loaded.stack.ci

    @property
    def runner(self) -> tuple[str, ...]:
        return self.ci.gpu_runner if self.on_gpu else self.ci.runner

    @property
    def has_step(self) -> bool:
        return self.kind in ("shard", "step")

    @property
    def own_timeout(self) -> int | None:
        """The `timeout` that the stack gives its step or test area."""
        tests, plan = self.loaded.stack.tests, self.targets[0].plan
        if self.kind == "test" and tests and "timeout" in tests.areas[self.name].model_fields_set:
            return tests.areas[self.name].timeout
        step = plan.steps[self.name] if self.has_step else None
        return step.timeout if isinstance(step, BuildStep) else None

    @property
    def timeout(self) -> int:
        """The job's limit. Kiln's own timeout comes first, as the CI provider's loses the log."""
        return max(self.ci.timeout, self.own_timeout + OVERHEAD_SECONDS if self.own_timeout else 0)

    def build_secrets(self, target: CiTarget) -> list[str]:
        """The secrets of the steps that this job may have to build for one target."""
        wanted = {self.name} if self.has_step else set(target.plan.steps)
        for name, step in reversed(target.plan.steps.items()):
            wanted.update(step.needs if name in wanted else ())
        steps = (step for step in target.plan.build_steps if step.name in wanted)
        return sorted({name for step in steps for name in step.secrets})

    @property
    def pulls_image(self) -> bool:
        """Whether this is a test job that builds nothing, as an earlier job pushed its image."""
        return self.kind == "test" and bool(self.ci.image_store)

    @property
    def area_secrets(self) -> Sequence[str]:
        tests = self.loaded.stack.tests
        return tests.areas[self.name].secrets if tests and self.kind == "test" else ()

    @property
    def secrets(self) -> list[str]:
        """The secrets that a workflow gives this job. A variant's step jobs all get the same."""
        builds = not (self.pulls_image or self.kind in ("manifest", "promote", "prune"))
        steps = (name for target in self.targets if builds for name in target.secrets)
        return sorted({*ci_secrets(self.ci, self.kind), *self.area_secrets, *steps})


def is_for_pypi(name: str) -> bool:
    return name.startswith("TWINE_")


def is_for_signing(ci: Ci, name: str) -> bool:
    return name.startswith("COSIGN_") or ci.sign == f"env://{name}"


def ci_secrets(ci: Ci, kind: JobKind | Literal["plan"]) -> list[str]:
    """The `ci.secrets` that a kind of job needs. Every job gets those of no known purpose."""
    lines = "\n".join(ci.setup).splitlines()

    def serves(name: str, is_for: Callable[[str], bool]) -> bool:
        """Also true if ci.setup only passes it on: `export TWINE_PASSWORD=$PYPI_TOKEN`."""
        uses = [words for line in lines if name in (words := re.findall(r"\w+", line))]
        return is_for(name) or (bool(uses) and all(any(map(is_for, words)) for words in uses))

    def is_needed(name: str) -> bool:
        if serves(name, lambda word: word == PYPI_ADDRESS):
            return kind in ("pypi", "pypi-check")
        if serves(name, is_for_pypi):
            return kind == "pypi"
        if serves(name, partial(is_for_signing, ci)):
            return bool(ci.sign) and kind in ("images", "promote")
        return True

    return list(filter(is_needed, ci.secrets))


def identifier(words: Sequence[str]) -> str:
    """A job ID that both CI providers accept."""
    # No name in a stack has two punctuation marks in a row, so these IDs are unique.
    text = "--".join(words).replace(".", "__")
    return text if len(text) <= _LONGEST_ID else f"{text[:70]}-{sha256_json(text)[:9]}"


def all_jobs(targets: Sequence[CiTarget]) -> list[CiJob]:
    """Every job that the pipeline can have, each after its dependencies."""
    jobs = [job for target in targets for job in _builds(target)]
    variants: dict[str, list[CiTarget]] = {}
    for target in targets:
        variants.setdefault(target.plan.variant, []).append(target)
    for name, own in variants.items():
        if own[0].loaded.stack.release.staging:
            images = _ids(jobs, ["images"], name)
            jobs.append(CiJob("manifest", (name,), own, images, tuple(Channel)))
    default = variants.get(targets[0].loaded.stack.default_variant or "", [])
    if uploads := bool(default and default[0].loaded.stack.ci.pypi):
        wheels = _ids(jobs, ["wheels"], default[0].plan.variant)
        jobs.append(CiJob("pypi-check", (), default, wheels, [Channel.release]))
    for channel in Channel:
        earlier = [job for job in jobs if not job.channels or channel in job.channels]
        public = [job for own in variants.values() for job in _publishing(channel, own, earlier)]
        after = tuple(job.id for job in public)
        if channel is Channel.nightly and public:
            public.append(CiJob("prune", (), targets, after, [channel]))
        if channel is Channel.release and uploads:
            public.append(CiJob("pypi", (), default, (*_ids(jobs, _PROOFS), *after), [channel]))
        jobs += public
    return jobs


def only(jobs: Sequence[CiJob], kept: Collection[str]) -> list[CiJob]:
    """The jobs in `kept`. A dependency on a dropped job becomes one on that job's dependencies."""
    stands_for: dict[str, tuple[str, ...]] = {}
    result = []
    for job in jobs:
        needs = tuple(dict.fromkeys(each for need in job.needs for each in stands_for[need]))
        stands_for[job.id] = (job.id,) if job.id in kept else needs
        if job.id in kept:
            result.append(replace(job, needs=needs))
    return result


def _builds(target: CiTarget) -> Iterator[CiJob]:
    words, plan, tests = target.words, target.plan, target.loaded.stack.tests
    steps, counts = dict[str, CiJob](), target.shards
    for name, step in plan.steps.items():
        if not isinstance(step, AssemblyStep):
            needs = tuple(steps[need].id for need in step.needs)
            # The shards wait for the step's dependencies, so that none of them builds one.
            shards = [
                CiJob("shard", (*words, name, str(n)), [target], needs, name=name, shard=n)
                for n in range(1, counts.get(name, 0) + 1)
            ]
            needs += tuple(job.id for job in shards)
            steps[name] = CiJob("step", (*words, name), [target], needs, name=name)
            yield from (*shards, steps[name])
    everything = tuple(job.id for job in steps.values())
    public = tuple(steps[step.name].id for step in plan.build_steps if step.is_public)
    # With several Pythons, this job also checks their images.
    yield CiJob("wheels", words, [target], everything if target.has_more_pythons else public)
    yield CiJob("images", words, [target], everything, tuple(Channel))
    if tests is None:
        return
    yield (image := CiJob("test-image", words, [target], everything))
    for name, area in tests.areas.items():
        if area.gpus and not (target.plan.gpu_archs and target.loaded.stack.ci.gpu_runner):
            continue
        job = CiJob(
            "test", (*words, name), [target], (image.id,), name=name, on_gpu=bool(area.gpus)
        )
        for shard in range(area.shards):
            yield (
                replace(job, words=(*job.words, str(shard)), shard=shard)
                if area.shards > 1
                else job
            )


def _publishing(
    channel: Channel, targets: Sequence[CiTarget], jobs: Sequence[CiJob]
) -> Iterator[CiJob]:
    """A variant's publishing jobs. A nightly waits for that variant, a release for all variants."""
    variant, release = targets[0].plan.variant, targets[0].loaded.stack.release
    needs = _ids(jobs, _PROOFS, variant if channel is Channel.nightly else None)
    indexed = [target for target in targets if target.loaded.index]
    indices = [CiJob("index", (channel.value, *t.words), [t], needs, [channel]) for t in indexed]
    yield from indices
    if release.staging and release.repositories:
        needs += tuple(job.id for job in indices)
        yield CiJob("promote", (channel.value, variant), targets, needs, [channel])


def _ids(
    jobs: Iterable[CiJob], kinds: Collection[JobKind], variant: str | None = None
) -> tuple[str, ...]:
    return tuple(j.id for j in jobs if j.kind in kinds and variant in (None, j.loaded.variant))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _text)


class _CompactDumper(_Dumper):
    def generate_anchor(self, node: yaml.Node) -> str:
        """Names a step after its action, and anything else after its type."""
        is_mapping = isinstance(node, yaml.MappingNode)
        fields = {key.value: value.value for key, value in node.value} if is_mapping else {}
        if action := re.search(r"/([\w-]+)@", fields.get("uses", "")):
            return action[1]
        self.last_anchor_id += 1
        kind = "step" if fields else "steps" if isinstance(node.value, list) else "text"
        return f"{kind}{self.last_anchor_id}"

    def ignore_aliases(self, data: Any) -> bool:
        is_long = isinstance(data, str) and len(data) >= _SHORTEST_SHARED_TEXT
        return not (is_long or isinstance(data, list | dict))


def _list(dumper: _CompactDumper, items: list[Any]) -> yaml.Node:
    is_flat = all(isinstance(item, str) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_CompactDumper.add_representer(list, _list)


def as_yaml(document: dict[str, Any], compact: bool = False) -> str:
    """With `compact`, a list of strings takes one line, and a repeated object gets an alias."""
    dumper = _CompactDumper if compact else _Dumper
    return yaml.dump(document, Dumper=dumper, sort_keys=False, width=10_000)

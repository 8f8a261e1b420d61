"""The kiln commands that a CI job runs, and the stores that they use."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.host.environment import default_store
from kiln.masking import hide_login
from kiln.oci.reference import Reference
from kiln.pipelines.jobs import CiJob, CiRun, CiTarget
from kiln.s3.location import S3Location
from kiln.stack.loaded import LoadedStack
from kiln.stack.validation import TEST

_UNTRUSTED = "pull-requests"

Command = list[str]


@dataclass(frozen=True)
class Places:
    """The stores that a job reads and writes. No release reads what a pull request writes."""

    store: str | None = None
    read_store: str | None = None
    image_store: str | None = None
    read_image_store: str | None = None
    sccache: str | None = None
    layer_cache: str | None = None

    @classmethod
    def of(cls, run: CiRun, loaded: LoadedStack) -> "Places":
        ci, env = loaded.stack.ci, os.environ
        store = run.store or ci.store or env.get("KILN_STORE")
        images = run.image_store or ci.image_store or env.get("KILN_IMAGE_STORE")
        sccache = ci.sccache or env.get("KILN_SCCACHE")
        layers = ci.layer_cache or env.get("KILN_LAYER_CACHE")
        if store and "://" not in store and not Path(store).is_absolute():
            raise InputError(
                f"the store {store} would lie in each job's own workspace",
                "Name an S3 address, or the absolute path of a folder that all runners share.",
            )
        own = ci.pull_requests
        mains = {"store": store, "image_store": images, "sccache": sccache}
        for key, main in mains.items():
            if main and _plain(getattr(own, key) or "") == _plain(main):
                raise loaded.root.find("ci", "pull_requests", key).error(
                    f"pull requests would write to {main}, which releases read",
                    "Name another place, or leave this key out.",
                )
        if not run.is_trusted:
            store = store or default_store()
            return cls(
                own.store or _below(store, _UNTRUSTED),
                store,
                own.image_store or (images and f"{images}-{_UNTRUSTED}"),
                images,
                own.sccache or (sccache and _below(sccache, _UNTRUSTED)),
                layers,
            )
        if run.inputs.force:
            if not store:
                raise InputError("a forced rebuild needs a shared store", "Set ci.store.")
            # Shards hand their objects on through sccache, so they get an empty cache.
            has_shards = any(part.spec.shards > 1 for part in loaded.parts())
            empty = _below(sccache, f"forced/{run.mark}") if sccache and has_shards else None
            return cls(_below(store, f"forced/{run.mark}"), image_store=images, sccache=empty)
        return cls(store, None, images, None, sccache, layers)

    @property
    def arguments(self) -> list[str]:
        return [
            f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items() if value
        ]

    def shard_problem(self, run: CiRun) -> str | None:
        """Why shards could not hand their objects to a step's job, and what to set."""
        key = "ci.sccache" if run.is_trusted else "ci.sccache or ci.pull_requests.sccache"
        if not self.sccache:
            return f"shards need a shared sccache. Set {key} to an S3 address that jobs can write"
        if S3Location.parse(self.sccache).anonymous:
            return f"shards cannot write to an anonymous sccache. Give {key} without `anonymous`"
        return None

    def test_image(self, run: CiRun, target: CiTarget) -> Reference | None:
        """The `--push` address of the test image. `kiln build` adds `-test` to its tag."""
        if not (self.image_store and TEST in target.plan.steps):
            return None
        # A commit has one test image for each stack, version, GPU list and forced rebuild.
        content = sha256_json([target.plan.steps[TEST].key, run.inputs.force and run.mark])
        tag = "--".join([run.commit, *target.words, content[:12]])
        return Reference.of_repository(self.image_store, "--image-store").tagged(tag)


def artifacts(job: CiJob) -> str:
    """The folder in the workspace that the CI provider keeps as the job's artifacts."""
    return f".kiln/jobs/{job.id}"


def commands(run: CiRun, job: CiJob, scratch: Path) -> list[Command]:
    target, ci, kept = job.targets[0], job.ci, artifacts(job)
    variant, places = target.plan.variant, Places.of(run, job.loaded)
    test_image = places.test_image(run, target)
    channel = ["--channel=release" if run.inputs.release else "--channel=nightly"]
    sign = [f"--sign={ci.sign}"] if ci.sign else []

    def build(*options: str, of: CiTarget = target, out: Path | str = scratch) -> Command:
        words = ["build", *_building(run, of, job.build_secrets(of)), *options]
        words += ["--release"] * run.inputs.release
        # The other jobs leave their outputs in the store, or in a registry.
        words += [] if {"--target=wheels", "--target=runtime"} & {*options} else ["--wheels=none"]
        return [*words, f"--out={out}", f"--report={kept}", "--no-load", "--no-annotate"]

    def publish(*options: str, out: Path | str = scratch) -> Command:
        words = ["publish", "wheels", str(out), *run.where, *options]
        return [*words, *([] if ci.rehearse else ["--no-rehearse"]), "--json"]

    match job.kind:
        case "shard":
            if problem := places.shard_problem(run):
                cause, _, advice = problem.partition(". ")
                raise InputError(cause, f"{advice}.")
            return [build(f"--target={job.name}", f"--shard={job.shard}/{target.shards[job.name]}")]
        case "step":
            forced = [f"--force={job.name}"] if is_forced(run, job) else []
            return [build(f"--target={job.name}", "--no-check", *forced)]
        case "wheels":
            # The `images` job loads only the first Python's wheels, as it builds no others.
            is_due = run.is_trusted and target.has_more_pythons
            loads = [build("--target=runtime")] if is_due else []
            if (index := _index_options(run, target)) is None:
                # The dry run stops the release before any variant is published, if one would be
                # refused.
                trial = publish(*channel, "--dry-run", out=kept)
                is_tried = run.inputs.release and run.is_trusted and bool(target.loaded.index)
                return [*loads, build("--target=wheels", out=kept), *([trial] if is_tried else [])]
            return [*loads, build("--target=wheels"), publish(*index)]
        case "test-image":
            return [build("--target=test", *([f"--push={test_image}"] if test_image else []))]
        case "test":
            secrets = dict.fromkeys([*(() if test_image else target.secrets), *job.area_secrets])
            words = ["test", *_building(run, target, secrets)]
            words += [f"--area={job.name}", f"--shard={job.shard}"]
            words += [f"--image={test_image}-test"] if test_image else []
            return [[*words, *(["--gpus=all"] * job.on_gpu), f"--out={kept}"]]
        case "images":
            extras = {"--sbom": ci.sbom, "--attach-toolchain": ci.attach_toolchain}
            staging = ["--stage", *sign, *(name for name, wanted in extras.items() if wanted)]
            return [build(*(staging if job.loaded.stack.release.staging else []))]
        case "manifest":
            trial = ["promote", variant, *run.where, *channel, "--dry-run", "--json"]
            is_tried = run.inputs.release and bool(job.loaded.stack.release.repositories)
            return [["manifest", variant, *run.where, "--json"], *([trial] if is_tried else [])]
        case "index":
            return [build("--target=wheels"), publish(*channel)]
        case "promote":
            return [["promote", variant, *run.where, *channel, *sign, "--json"]]
        case "pypi" | "pypi-check":
            outs = {str(scratch / each.words[1]): each for each in job.targets}
            builds = [build("--target=wheels", of=each, out=out) for out, each in outs.items()]
            source = [word for word in run.where if word.startswith("--source=")]
            trial = ["--dry-run"] if job.kind == "pypi-check" else []
            return [*builds, ["publish", "pypi", *outs, *source, *trial]]
        case "prune":
            return [["prune", *dict.fromkeys(t.plan.variant for t in job.targets), *run.where]]


def command_line(command: Command) -> str:
    """A command as text for a log or a build's page, without any login in its addresses."""
    return shlex.join(["kiln", *map(hide_login, command)])


def is_forced(run: CiRun, job: CiJob) -> bool:
    return run.inputs.force and any(s.name == job.name for s in job.targets[0].plan.build_steps)


def _plain(address: str) -> str:
    place, _, options = address.partition("?")
    return f"{os.path.normpath(place)}?{options}"


def _below(address: str, folder: str) -> str:
    if "://" not in address:
        return str(Path(address, folder))
    place, mark, options = address.partition("?")
    return f"{place.rstrip('/')}/{folder}{mark}{options}"


def _building(run: CiRun, target: CiTarget, secrets: Iterable[str]) -> Command:
    """The arguments that `kiln build` and `kiln test` share."""
    loaded, inputs = target.loaded, run.inputs
    given = {
        "platform": loaded.platform,
        "builder": loaded.stack.ci.builder,
        "version": inputs.version,
        "gpu-archs": inputs.gpu_archs_of(loaded.toolchain.backend),
    }
    return [
        loaded.variant,
        *run.where,
        *(f"--{name}={value}" for name, value in given.items() if value),
        *Places.of(run, loaded).arguments,
        *(f"--secret={name}" for name in secrets),
        "--locked",
    ]


def _index_options(run: CiRun, target: CiTarget) -> list[str] | None:
    """The options that publish each run's wheels. With None, they are kept as artifacts."""
    if not run.is_trusted:
        own = target.loaded.stack.ci.pull_requests
        url = [f"--url={own.index_url}"] if own.index_url else []
        return [f"--to={own.index}", *url] if own.index else None
    is_held = run.inputs.release or run.inputs.awaits_release
    return [] if target.loaded.index and not is_held else None

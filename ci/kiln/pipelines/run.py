"""One run of a pipeline: what started it, and what its jobs must agree on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from kiln.binaries import archs
from kiln.errors import InputError
from kiln.files import sha256_json
from kiln.host.ci_event import Event
from kiln.plan.revision import Revision, version_of_ref
from kiln.release.channel import Channel
from kiln.stack.loaded import LoadedStack


@dataclass(frozen=True)
class Inputs:
    """Every text here has been parsed, and is safe in a pipeline."""

    # Fixed once, because runners may have fetched different tags.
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
        """A list may hold both makers' GPUs. A variant that it has none for keeps its own."""
        return ";".join(archs.by_backend(self.gpu_archs).get(backend, ())) or None

    @property
    def awaits_release(self) -> bool:
        """An index takes a version's wheels once, so a tagged commit's wait for their release."""
        return bool(self.version and not (self.release or Version(self.version).is_devrelease))

    @property
    def arguments(self) -> list[str]:
        words = [f"--version={self.version}"] if self.version else []
        words += ["--release"] if self.release else []
        words += [f"--gpu-archs={';'.join(self.gpu_archs)}"] if self.gpu_archs else []
        return words + (["--force"] if self.force else [])


@dataclass(frozen=True)
class Run:
    loaded: LoadedStack
    event: Event
    commit: str
    inputs: Inputs = field(default_factory=Inputs)
    # The options that find the stack from the top of a checkout.
    where: Sequence[str] = ()
    # Given on the command line, over the stack's.
    store: str | None = None
    image_store: str | None = None

    @property
    def is_trusted(self) -> bool:
        """Whether a release may use what it builds. Outside CI there is no branch."""
        event, main = self.event, self.loaded.stack.ci.main_branch
        is_version = version_of_ref(event.tag) is not None
        is_local = not (event.host or event.branch)
        return not event.pull_request and (is_local or is_version or event.branch == main)

    @property
    def channel(self) -> Channel | None:
        if self.inputs.release:
            return Channel.release
        return Channel.nightly if self.event.scheduled and self.is_trusted else None

    @property
    def arguments(self) -> list[str]:
        """What each `kiln pipeline` command of this run is told."""
        stores = {"store": self.store, "image-store": self.image_store}
        return [*self.where, *(f"--{name}={value}" for name, value in stores.items() if value)]

    @property
    def mark(self) -> str:
        """Tells this release apart from others of its commit. A forced one is like no other."""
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

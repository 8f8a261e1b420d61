"""The staged and public names of a variant's images, from the stack's templates."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from packaging.version import InvalidVersion, Version

from kiln.errors import InputError
from kiln.oci.image import Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.release.kernel_loss import AllowedKernelLoss
from kiln.stack.fields import PLATFORMS
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import Names

_FORMAT = "kiln.format"
_KEYS = (
    "org.opencontainers.image.version",
    "org.opencontainers.image.created",
    "org.opencontainers.image.revision",
    "kiln.variant",
)
_KINDS = ("base", "runtime")


@dataclass(frozen=True)
class TagTemplate:
    """The tags of one public image: one for its commit, its version and each alias."""

    repository: Reference
    # The tag, with only {name} left to fill in.
    template: str
    kind: str
    # None for the index of all platforms.
    platform: str | None
    # For the default variant: this template as it was before the variant became the default.
    former: "TagTemplate | None" = field(default=None, compare=False)

    def at(self, name: str) -> Reference:
        return self.repository.tagged(self.template.replace("{name}", name))

    def find(self, name: str, tag: str) -> str | None:
        """The part of `tag` that fills the placeholder of `name`, such as the commit."""
        before, after = re.split(r"\{\w+\}", self.template.replace("{name}", name))
        found = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", tag)
        return found[1] if found else None

    def commit_in(self, names: Names, tag: str) -> str | None:
        """The commit of the nightly with this tag, or None for another template's similar tag."""
        text = self.find(names.commit, tag)
        return text if text and re.fullmatch("[0-9a-f]{4,64}", text) else None


@dataclass(frozen=True)
class Layout:
    """The staged and public names of one variant's images."""

    variant: str
    platforms: tuple[str, ...]
    given_staging: Reference | None
    # `slots[0]` is pushed last, and marks the promotion as complete.
    slots: tuple[TagTemplate, ...]
    names: Names
    dropped_kernels: AllowedKernelLoss = field(default_factory=AllowedKernelLoss, compare=False)
    # The slots of every variant of the stack, with their former names.
    every_slot: tuple[TagTemplate, ...] = field(default=(), compare=False)

    @property
    def staging(self) -> Reference:
        if self.given_staging is None:
            raise InputError(
                "there is no staging repository", "Set release.staging in the stack, or --staging."
            )
        return self.given_staging

    def staged(self, commit: str, kind: str, platform: str | None = None) -> Reference:
        # No variant's name holds two dashes in a row.
        arch = [PLATFORMS[platform]] if platform else []
        return self.staging.tagged("--".join([commit, self.variant, kind, *arch]))

    def all_staged(self, commit: str) -> list[Reference]:
        platforms = (None, *PLATFORMS) if self.given_staging else ()
        return [self.staged(commit, kind, each) for each in platforms for kind in _KINDS]


@dataclass(frozen=True, order=True)
class BuildOrigin:
    """The build that a staged or public index came from, as its annotations record it.

    Origins sort by version, and then by the time at which they were staged.
    """

    version: Version
    staged: str
    commit: str
    variant: str

    @classmethod
    def of(cls, manifest: Manifest | None) -> "BuildOrigin | None":
        """Reads an index's annotations. Returns None for an image that kiln did not stage."""
        if manifest is None or _FORMAT not in manifest.annotations:
            return None
        if manifest.annotations[_FORMAT] != "1":
            raise InputError(f"a newer kiln wrote {manifest.digest}", "Upgrade kiln.")
        try:
            version, *rest = (manifest.annotations[key] for key in _KEYS)
            return cls(Version(version), *rest)
        except (KeyError, InvalidVersion):
            return None

    @property
    def annotations(self) -> dict[str, str]:
        values = (str(self.version), self.staged, self.commit, self.variant)
        return {_FORMAT: "1", **dict(zip(_KEYS, values, strict=True))}


@dataclass
class Report:
    """Writes tags, unless this is a dry run, and records them."""

    dry_run: bool
    # Name -> digest.
    written: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    async def write(self, registries: Registries, target: Reference, manifest: Manifest) -> None:
        if not self.dry_run:
            await registries.put(target, manifest)
        self.written[str(target)] = manifest.digest

    def __str__(self) -> str:
        verb = "would write" if self.dry_run else "wrote"
        lines = [f"{verb} {name}@{digest}" for name, digest in self.written.items()]
        return "".join(f"{line}\n" for line in (*(lines or ["Nothing to write."]), *self.notes))


def layouts(
    loaded: LoadedStack,
    variants: Sequence[str] = (),
    staging: str | None = None,
    to: Sequence[str] = (),
) -> list[Layout]:
    """The layouts of these variants, or of all. `staging` and `to` override the stack's."""
    every = {
        name: _layout(loaded.select(name, None), staging, to)
        for name in dict.fromkeys((*loaded.stack.variants, *variants))
    }
    owners: dict[Reference, str] = {}
    for name, layout in every.items():
        for slot in layout.slots:
            if (shown := slot.at("NAME")) in owners:
                raise InputError(
                    f'two images would be named {shown}, of "{owners[shown]}" and of "{name}"',
                    "Tell them apart in release.tags or release.base_tags, as with {-variant}.",
                )
            owners[shown] = name
    slots = [slot for layout in every.values() for slot in layout.slots]
    slots += [slot.former for slot in slots if slot.former]
    return [replace(every[n], every_slot=tuple(slots)) for n in dict.fromkeys(variants or every)]


def _layout(loaded: LoadedStack, staging: str | None, to: Sequence[str]) -> Layout:
    spec = loaded.stack.release
    public = [Reference.of_repository(text, "--to") for text in to or spec.repositories]
    bases = [] if to else [Reference.parse(text) for text in spec.base_repositories]
    slots = (
        *_slots(loaded, public, spec.tags, "runtime"),
        *_slots(loaded, bases or public, spec.base_tags, "base"),
    )
    staging = staging or spec.staging
    return Layout(
        variant=loaded.variant,
        platforms=loaded.stack.variants[loaded.variant].platforms,
        given_staging=Reference.of_repository(staging, "--staging") if staging else None,
        slots=slots if public else (),
        names=spec.names,
        dropped_kernels=AllowedKernelLoss(spec.dropped_kernels),
    )


def _slots(
    loaded: LoadedStack, repositories: Sequence[Reference], templates: Sequence[str], kind: str
) -> Iterator[TagTemplate]:
    variant = loaded.variant

    def slot(
        repository: Reference, template: str, platform: str | None, is_default: bool
    ) -> TagTemplate:
        text = template.replace("{variant}", variant)
        text = text.replace("{-variant}", "" if is_default else f"-{variant}")
        text = text.replace("{variant-}", "" if is_default else f"{variant}-")
        text = text.replace("{arch}", PLATFORMS[platform]) if platform else text
        former = slot(repository, template, platform, False) if is_default else None
        return TagTemplate(repository, text, kind, platform, former)

    for repository, template in product(repositories, templates):
        for platform in (
            loaded.stack.variants[variant].platforms if "{arch}" in template else [None]
        ):
            yield slot(repository, template, platform, variant == loaded.stack.default_variant)

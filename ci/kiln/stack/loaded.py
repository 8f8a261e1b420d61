"""A stack as one variant sees it on one platform, with its toolchains resolved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from kiln import resources
from kiln.binaries import archs
from kiln.binaries.archs import Backend
from kiln.errors import choices
from kiln.stack import document
from kiln.stack.document import Node, validate
from kiln.stack.fields import PLATFORMS
from kiln.stack.model import Compiled, Component, Sourced, Stack, Toolchain
from kiln.wheels.tags import Target


@dataclass(frozen=True)
class ResolvedToolchain:
    """A variant's toolchain, merged with the toolchains that it extends."""

    name: str
    description: str | None
    backend: Backend
    image: str
    runtime_image: str
    python: str
    gpu_archs: tuple[str, ...]
    platforms: tuple[str, ...]
    local_version: str | None
    # The definitions, the most basic first. Each adds a layer to both images.
    chain: tuple[Toolchain, ...]
    glibc: str | None = None

    @property
    def pythons(self) -> tuple[str, ...]:
        """The Python versions that a variant may choose."""
        links = self.chain[::-1]
        own = next(link.python for link in links if link.python)
        return next((link.pythons for link in links if link.pythons), (own,))

    @property
    def links_without_python(self) -> int:
        """How many definitions lie beneath the first with `pythons`. All Pythons share their
        layers.
        """
        first = next((n for n, link in enumerate(self.chain) if link.pythons), 0)
        beneath = self.chain[:first]
        has_python = any(
            e.python or e.python_packages or e.runtime.python_packages for e in beneath
        )
        return 0 if has_python else first

    @property
    def names(self) -> set[str]:
        """The shipped toolchains that it is or extends."""
        return {link.extends for link in self.chain if link.extends}

    @property
    def provides(self) -> tuple[str, ...]:
        return tuple(sorted({name for link in self.chain for name in link.provides}))

    def can_compile(self, arch: str) -> bool:
        if self.gpu_archs:
            return archs.processor(arch) in self.gpu_archs
        return self.backend == ("rocm" if arch.startswith("gfx") else "cuda")

    def __str__(self) -> str:
        return f'toolchain "{self.name}"' + (f" ({self.description})" if self.description else "")


@dataclass(frozen=True)
class Part:
    """A component, the kernels or the engine, with its place in the file."""

    name: str
    spec: Compiled
    node: Node

    @property
    def is_shipped(self) -> bool:
        """Whether the image gets its output, and its `runtime`."""
        return not (isinstance(self.spec, Component) and self.spec.build_only)

    def sources(self) -> Iterator[tuple[Sourced, Node]]:
        """Yields the part's own source and its inputs' sources. A prebuilt wheel has no inputs."""
        yield self.spec, self.node
        for variable, each in {} if self.spec.source.wheel else self.spec.inputs.items():
            yield each, self.node.find("inputs", variable)


@dataclass(frozen=True)
class LoadedStack:
    stack: Stack
    root: Node
    # The stack file, each that it extends, and then the recipes.
    files: tuple[Path, ...]
    # The folder that the paths of a shipped stack start from.
    project: Path
    lock_file: Path
    toolchains: dict[str, ResolvedToolchain]
    variant: str
    platform: str
    # The parts that `--use` names.
    used: frozenset[str]
    # Loads the stack for another variant, on the given platform or on that variant's first.
    select: Callable[[str, str | None], "LoadedStack"]
    # Loads the stack for one Python. `is_one_python` says that this stack was loaded so.
    with_python: Callable[[str], "LoadedStack"] | None = None
    is_one_python: bool = False
    # The value of each of its `args` that has one.
    args: dict[str, str] = field(default_factory=dict)
    # The names that `--build-arg` gave a value. Those that `args` lacks are not declared.
    given_args: tuple[str, ...] = ()

    @property
    def pythons(self) -> tuple[str, ...]:
        """The Python versions that the variant lists."""
        return self.stack.variants[self.variant].pythons

    def other_pythons(self) -> Iterator["LoadedStack"]:
        """The stack for each further Python of the variant, unless one was asked for."""
        if self.with_python and not self.is_one_python:
            yield from map(self.with_python, self.pythons[1:])

    @property
    def toolchain(self) -> ResolvedToolchain:
        return self.toolchains[self.variant]

    @property
    def target(self) -> Target:
        """The Python and the system that this variant's packages are installed on."""
        return Target.of(self.toolchain.python, PLATFORMS[self.platform], self.toolchain.glibc)

    @property
    def index(self) -> str | None:
        """The address of the stack's wheel index."""
        address = self.stack.release.index
        is_folder = address and "://" not in address
        return str(self.path_of(self.root.find("release", "index"))) if is_folder else address

    @property
    def own_files(self) -> set[Path]:
        """The stack's files and their locks. They never count as source."""
        return {self.lock_file, *self.files, *(file.with_suffix(".lock") for file in self.files)}

    def seen_by(self, variant: str, platform: str | None) -> "LoadedStack":
        """Like `select`, but returns this stack if it already is that variant and platform."""
        is_same = (variant, platform or self.platform) == (self.variant, self.platform)
        return self if is_same else self.select(variant, platform)

    def selections(self) -> Iterator["LoadedStack"]:
        """The stack for each variant, on each of its platforms and for each of its Pythons."""
        for name, variant in self.stack.variants.items():
            for first in (self.select(name, platform) for platform in variant.platforms):
                yield from (first, *first.other_pythons())

    def parts(self) -> Iterator[Part]:
        for name, component in self.stack.components.items():
            if self._has(component):
                yield Part(name, component, self.root.find("components", name))
        if engine := self.stack.engine:
            if engine.kernels:
                yield Part("kernels", engine.kernels, self.root.find("engine", "kernels"))
            yield Part("engine", engine, self.root.find("engine"))

    def _has(self, component: Component) -> bool:
        backend = self.toolchain.backend
        return (
            not component.optional
            and self.variant in (component.variants or [self.variant])
            and backend in (component.backends or [backend])
            and self.platform in (component.platforms or [self.platform])
        )

    def folder_of(self, node: Node) -> Path:
        """The folder that a relative path in this node starts from."""
        return self.project if is_shipped(node.file) else node.file.parent

    def source_folder(self, part: Part) -> Path:
        return self.path_of(part.node.find("source", "path"))

    def path_of(self, node: Node) -> Path:
        return (self.folder_of(node) / str(node.value)).resolve()


def definition(toolchain: Toolchain) -> dict[str, Any]:
    """Returns a toolchain as a stack would write it, without its parent."""
    return toolchain.model_dump(mode="json", exclude_defaults=True, exclude={"parent"})


def shipped_definition(name: str) -> dict[str, Any] | None:
    file = resources.shipped(resources.TOOLCHAINS).get(name)
    return definition(_shipped(file)) if file else None


def resolve_toolchain(toolchain: Toolchain, node: Node) -> ResolvedToolchain:
    shipped = resources.shipped(resources.TOOLCHAINS)
    chain = [toolchain]
    while chain[0].parent:
        if chain[0].extends:
            raise node.error("a toolchain has both `extends` and `parent`", "Remove one.")
        chain.insert(0, chain[0].parent)
    while parent := chain[0].extends:
        if parent not in shipped:
            raise node.find("extends").error(
                f'no shipped toolchain is named "{parent}"', choices(parent, shipped)
            )
        chain.insert(0, _shipped(shipped[parent]))

    def last(key: str) -> Any:
        return next((value for link in reversed(chain) if (value := getattr(link, key))), None)

    for key in ("backend", "image", "python"):
        if not last(key):
            raise node.error(
                f'the toolchain has no "{key}"',
                f"Add it, or extend a shipped toolchain: {', '.join(shipped)}.",
            )
    runtime_images = [link.runtime.image for link in chain if link.runtime.image]
    return ResolvedToolchain(
        name=toolchain.extends or "inline",
        description=last("description"),
        backend=last("backend"),
        image=last("image"),
        runtime_image=runtime_images[-1] if runtime_images else last("image"),
        python=last("python"),
        gpu_archs=last("gpu_archs") or (),
        platforms=last("platforms") or tuple(PLATFORMS),
        local_version=last("local_version"),
        chain=tuple(chain),
        # A definition that names another image does not inherit the glibc of the one it replaces.
        glibc=next(e.glibc for e in reversed(chain) if e.glibc or e.image or e.runtime.image),
    )


def is_shipped(file: Path) -> bool:
    return file.is_relative_to(resources.STACKS)


@cache
def _shipped(file: Path) -> Toolchain:
    return validate(Toolchain, document.read(file))

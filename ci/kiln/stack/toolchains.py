"""Resolves a variant's toolchain, with the shipped ones that it extends."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kiln import resources
from kiln.binaries import archs
from kiln.binaries.archs import Backend
from kiln.errors import choices
from kiln.stack import document
from kiln.stack.document import Node
from kiln.stack.fields import PLATFORMS
from kiln.stack.model import Toolchain
from kiln.stack.validate import validate


@dataclass(frozen=True)
class ResolvedToolchain:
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

    @property
    def pythons(self) -> tuple[str, ...]:
        """Those that a variant may choose."""
        links = self.chain[::-1]
        own = next(link.python for link in links if link.python)
        return next((link.pythons for link in links if link.pythons), (own,))

    @property
    def links_without_python(self) -> int:
        """How many definitions lie beneath the first that has several Pythons. They share those."""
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


@cache
def _shipped(file: Path) -> Toolchain:
    return validate(Toolchain, document.read(file))


def definition(toolchain: Toolchain) -> dict[str, Any]:
    """As a stack would write it, without the toolchain beneath it."""
    return toolchain.model_dump(mode="json", exclude_defaults=True, exclude={"parent"})


def shipped_definition(name: str) -> dict[str, Any] | None:
    file = resources.shipped(resources.TOOLCHAINS).get(name)
    return definition(_shipped(file)) if file else None


def resolve(toolchain: Toolchain, node: Node) -> ResolvedToolchain:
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
    )

"""Finds a stack, and lays it over the ones it extends and the recipes it names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import get_args

from kiln import resources
from kiln.binaries.archs import Backend
from kiln.errors import InputError, choices, hints
from kiln.stack import arguments, document, layering, prebuilt, validation
from kiln.stack.document import Node, shown, validate
from kiln.stack.fields import PLATFORMS
from kiln.stack.layering import with_recipes
from kiln.stack.loaded import LoadedStack, ResolvedToolchain, is_shipped, resolve_toolchain
from kiln.stack.model import Stack

DEFAULT_STACK = resources.DEFAULT_STACK


def load(
    name: str | None,
    workdir: Path,
    uses: Sequence[str] = (),
    variant: str | None = None,
    platform: str | None = None,
    python: str | None = None,
    args: Mapping[str, str] | None = None,
) -> LoadedStack:
    """Load a stack by its path from `workdir`, or by its shipped name.

    It comes as `variant` sees it, by default the first. `uses` are the arguments of `--use`,
    and `args` the values of `--build-arg`.
    """
    workdir = workdir.resolve()
    name = name or DEFAULT_STACK
    file = _locate(name, workdir)
    if file is None:
        write = f"Write one with `{hints().init()}`. " if name == DEFAULT_STACK else ""
        raise InputError(f"there is no stack {name} in {workdir}", write + _how_to_name(name))
    by_name = is_shipped(file) and not (workdir / name).is_file()
    lock_file = workdir / f"{file.stem}.lock" if by_name else file.with_suffix(".lock")
    chain = _Chain(_read_chain(file), workdir, lock_file, uses, python, args or {})
    return chain.select(variant, platform)


@dataclass(frozen=True)
class _Chain:
    # The stack's own document, then each that it extends.
    documents: list[Node]
    workdir: Path
    lock_file: Path
    uses: Sequence[str]
    python: str | None = None
    args: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def skeleton(self) -> tuple[Node, Stack]:
        """The stack with only its variants, which each `when` is then matched against."""
        root = self._laid((), None)
        # Keep a mistyped key: an error about it helps more than one about the missing key.
        later = Stack.model_fields.keys() - {"format", "name", "args", "variants"}
        kept = {key: node for key, node in root.entries.items() if key not in later}
        root = layering.settled(replace(root, value=kept))
        root = arguments.applied(root, arguments.values_of(root, self.args, next(iter(PLATFORMS))))
        return root, validate(Stack, root)

    def select(self, variant: str | None, platform: str | None) -> LoadedStack:
        skeleton, variants = self.skeleton[0], self.skeleton[1].variants
        variant = next(iter(variants)) if variant is None else variant
        if variant not in variants:
            raise skeleton.find("variants").error(
                f'the stack has no variant "{variant}"', choices(variant, variants)
            )
        platforms = variants[variant].platforms
        if platform and platform not in platforms:
            raise InputError(
                f'variant "{variant}" is not declared for the platform {platform}',
                f"Choose from {', '.join(platforms)}, or add it to the variant's platforms in "
                f"{shown(self.documents[0].file)}.",
            )
        platform = platform or next(iter(platforms), "")
        toolchain = _toolchains(*self.skeleton)[variant]
        listed = variants[variant].pythons
        if self.python not in (None, *(listed or [toolchain.python])):
            raise InputError(
                f'variant "{variant}" is not declared for Python {self.python}',
                f"Choose from {', '.join(listed or [toolchain.python])}, or add it to the "
                f"variant's pythons in {shown(self.documents[0].file)}.",
            )
        python = self.python or next(iter(listed), toolchain.python)
        words = {variant, platform, toolchain.backend, *toolchain.names, f"python{python}"}
        known = {
            *variants,
            *PLATFORMS,
            *(f"python3.{minor}" for minor in range(10, 30)),
            *get_args(Backend),
            *resources.shipped(resources.TOOLCHAINS),
        }
        root = self._laid(words, known)
        parts = [*root.entries.get("components", replace(root, value=None)).entries]
        parts += ["engine"] if "engine" in root.entries else []
        flags = [each for each in self.uses if each.partition("@")[0] == prebuilt.WORD]
        uses = [each for each in self.uses if each not in flags or each in parts]
        used = {argument.partition("=")[0] for argument in uses}
        if len(uses) < len(self.uses):
            compiled = replace(self, uses=uses).select(variant, platform)
            changes = prebuilt.changes(compiled, flags[-1].partition("@")[2])
            root = _at(root, layering.over(layering.as_document(changes, self.workdir), root))
            used |= {name for name, c in changes.get("components", {}).items() if "source" in c}
        if uses:
            root = _at(root, layering.over(layering.use_document(uses, parts, self.workdir), root))
        root, recipes = with_recipes(root, partial(layering.chosen, words=words, known=known))
        own = [each.file for each in self.documents if not is_shipped(each.file)]
        project = own[-1].parent if own else self.workdir
        values = arguments.values_of(root, self.args, platform)
        root = layering.with_project_paths(arguments.applied(root, values), project)
        stack = validate(Stack, root)
        if variant not in stack.variants:
            raise skeleton.find("variants", variant).error(
                f'a `when` removes the variant "{variant}"',
                "Limit the variant's `platforms` instead.",
            )
        resolved = _toolchains(root, stack)
        if listed:
            resolved[variant] = replace(resolved[variant], python=python)
        loaded = LoadedStack(
            stack=stack,
            root=root,
            files=(*(each.file for each in self.documents), *recipes),
            project=project,
            lock_file=self.lock_file,
            toolchains=resolved,
            variant=variant,
            platform=platform,
            used=frozenset(used),
            select=self.select,
            with_python=lambda each: replace(self, python=each).select(variant, platform),
            is_one_python=bool(self.python),
            args={name: value for name, value in values.items() if value is not None},
            given_args=tuple(self.args),
        )
        validation.validate(loaded)
        return loaded

    def _laid(self, words: Collection[str], known: Collection[str] | None) -> Node:
        layers = [layering.chosen(each, words, known) for each in self.documents]
        return reduce(lambda base, top: layering.over(top, base), reversed(layers))


def _at(place: Node, node: Node) -> Node:
    """Gives `node` the file and line of `place`, wherever both have a mapping but `source`."""
    entries = {
        key: _at(place.entries[key], each) if key in place.entries and key != "source" else each
        for key, each in node.entries.items()
    }
    return replace(place, value=entries) if entries and place.entries else node


def _toolchains(root: Node, stack: Stack) -> dict[str, ResolvedToolchain]:
    return {
        name: resolve_toolchain(variant.toolchain, root.find("variants", name, "toolchain"))
        for name, variant in stack.variants.items()
    }


def _locate(name: str, folder: Path) -> Path | None:
    path = folder / name
    if path.is_file():
        return path.parent.resolve() / path.name
    return resources.shipped(resources.STACKS).get(name)


def _how_to_name(name: str) -> str:
    shipped = resources.shipped(resources.STACKS)
    return f"Name a stack file, or a shipped stack. {choices(name, shipped)}"


def _read_chain(file: Path) -> list[Node]:
    documents = [document.read(file)]
    while (parent := documents[-1].entries.get("extends")) and parent.value is not None:
        name = str(parent.plain())
        found = _locate(name, documents[-1].file.parent) if "\0" not in name else None
        if found is None:
            raise parent.error(f"there is no stack {name} to extend", _how_to_name(name))
        if found in [each.file for each in documents]:
            raise parent.error(f"{shown(found)} extends itself", "Remove one `extends`.")
        documents.append(document.read(found))
    matrices: layering.Matrices = {}
    return [layering.with_matrices(each, matrices) for each in reversed(documents)][::-1]

"""Finds a stack, lays it over the ones it extends, and refuses what cannot be built."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from kiln import resources
from kiln.errors import InputError, choices
from kiln.stack import document, toolchains
from kiln.stack.document import Node, shown
from kiln.stack.model import Compiled, Stack
from kiln.stack.toolchains import ResolvedToolchain
from kiln.stack.validate import validate

DEFAULT_STACK = "kiln.yaml"
# The steps and targets that are not components.
RESERVED = ("toolchain", "system", "kernels", "engine", "base", "runtime", "wheels", "check")


@dataclass(frozen=True)
class Part:
    """A component, the kernels or the engine, with its place in the file."""

    name: str
    spec: Compiled
    node: Node


@dataclass(frozen=True)
class LoadedStack:
    stack: Stack
    root: Node
    # The stack file, then each that it extends.
    files: tuple[Path, ...]
    # The folder that the paths of a shipped stack start from.
    project: Path
    lock_file: Path
    toolchains: dict[str, ResolvedToolchain]

    def parts(self) -> Iterator[Part]:
        for name, component in self.stack.components.items():
            yield Part(name, component, self.root.find("components", name))
        if engine := self.stack.engine:
            if engine.kernels:
                yield Part("kernels", engine.kernels, self.root.find("engine", "kernels"))
            yield Part("engine", engine, self.root.find("engine"))

    def folder_of(self, node: Node) -> Path:
        """The folder that a relative path in this node starts from."""
        return self.project if _is_shipped(node.file) else node.file.parent

    def source_folder(self, part: Part) -> Path:
        base = self.folder_of(part.node.find("source", "path"))
        return (base / str(part.spec.source.path)).resolve()


def load(name: str | None, workdir: Path) -> LoadedStack:
    """Load a stack by its path from `workdir`, or by its shipped name."""
    workdir = workdir.resolve()
    name = name or DEFAULT_STACK
    file = _locate(name, workdir)
    if file is None:
        raise InputError(f"there is no stack {name} in {workdir}", _how_to_name(name))
    files, root = _read_chain(file)
    stack = validate(Stack, root)
    by_name = _is_shipped(file) and not (workdir / name).is_file()
    own = [path for path in files if not _is_shipped(path)]
    loaded = LoadedStack(
        stack=stack,
        root=root,
        files=tuple(files),
        project=own[-1].parent if own else workdir,
        lock_file=workdir / f"{file.stem}.lock" if by_name else file.with_suffix(".lock"),
        toolchains={
            key: toolchains.resolve(variant.toolchain, root.find("variants", key, "toolchain"))
            for key, variant in stack.variants.items()
        },
    )
    for key, variant in stack.variants.items():
        _check_variant(loaded, key, variant.gpu_archs)
    if stack.default_variant not in (None, *stack.variants):
        raise root.find("default_variant").error(
            f'the stack has no variant "{stack.default_variant}"',
            choices(str(stack.default_variant), stack.variants),
        )
    for part in loaded.parts():
        _check_part(loaded, part)
    _check_graph(loaded)
    return loaded


def arch_problem(toolchain: ResolvedToolchain, gpu_archs: Sequence[str]) -> tuple[str, str] | None:
    """Why the toolchain cannot compile this list, and what to do about it."""
    if not gpu_archs and toolchain.backend != "cpu":
        example = " ".join(toolchain.gpu_archs[-2:]) or "the GPUs that you build for"
        return "names no GPU architecture", f"Set gpu_archs, for example to {example}."
    for arch in gpu_archs:
        if not toolchain.can_compile(arch):
            known = f" It compiles: {' '.join(toolchain.gpu_archs)}" if toolchain.gpu_archs else ""
            return (
                f"asks for {arch}, which {toolchain} cannot compile",
                f"Remove it from the list, or choose another toolchain.{known}",
            )
    return None


def _is_shipped(file: Path) -> bool:
    return file.is_relative_to(resources.STACKS)


def _locate(name: str, folder: Path) -> Path | None:
    path = folder / name
    if path.is_file():
        return path.parent.resolve() / path.name
    return resources.shipped(resources.STACKS).get(name)


def _how_to_name(name: str) -> str:
    shipped = resources.shipped(resources.STACKS)
    return f"Name a stack file, or a shipped stack. {choices(name, shipped)}"


def _read_chain(file: Path) -> tuple[list[Path], Node]:
    files, documents = [file], [document.read(file)]
    while (parent := documents[-1].entries.get("extends")) and parent.value is not None:
        name = str(parent.plain())
        found = _locate(name, files[-1].parent) if "\0" not in name else None
        if found is None:
            raise parent.error(f"there is no stack {name} to extend", _how_to_name(name))
        if found in files:
            raise parent.error(f"{shown(found)} extends itself", "Remove one `extends`.")
        files.append(found)
        documents.append(document.read(found))
    root = documents.pop()
    while documents:
        root = documents.pop().over(root)
    return files, root


def _check_variant(loaded: LoadedStack, name: str, gpu_archs: Sequence[str]) -> None:
    node, toolchain = loaded.root.find("variants", name), loaded.toolchains[name]
    if problem := arch_problem(toolchain, gpu_archs):
        raise node.find("gpu_archs").error(f'variant "{name}" {problem[0]}', problem[1])
    platforms = loaded.stack.variants[name].platforms
    if not platforms or not set(platforms) <= set(toolchain.platforms):
        raise node.find("platforms").error(
            f'variant "{name}" must list platforms that {toolchain} exists for',
            f"Choose from: {', '.join(toolchain.platforms)}.",
        )


def _check_part(loaded: LoadedStack, part: Part) -> None:
    for index, need in enumerate(part.spec.needs):
        if need not in loaded.stack.components:
            raise part.node.find("needs", index).error(
                f'"{part.name}" needs "{need}", which is not a component',
                choices(need, loaded.stack.components),
            )
    source = part.node.find("source")
    if part.spec.source.path and not (folder := loaded.source_folder(part)).is_dir():
        raise source.find("path").error(
            f'the source of "{part.name}" is missing: {shown(folder)} is not a folder',
            "A shipped stack's paths start from the project's folder: run kiln there, or name it "
            "with --source."
            if _is_shipped(source.file)
            else "Correct the path. It is relative to the stack file.",
        )
    if part.name == "kernels" and part.spec.source.verbatim:
        raise source.find("verbatim").error(
            "the kernels make no wheel, so their source has no verbatim files",
            "Move `verbatim` to the engine's source.",
        )
    if part.spec.source.wheel and (
        part.name == "kernels" or part.spec.build or getattr(part.spec, "kernels", None)
    ):
        raise source.error(
            f'"{part.name}" has something to build, but its source is a prebuilt wheel',
            "Use a path, git or sdist source, or remove `build` and `kernels`.",
        )


def _check_graph(loaded: LoadedStack) -> None:
    components = loaded.stack.components
    for name, component in components.items():
        node = loaded.root.find("components", name)
        if name in RESERVED:
            raise node.error(
                f'a component cannot be named "{name}"',
                f"Rename it. These names belong to kiln's own steps: {', '.join(RESERVED)}.",
            )
        for index, variant in enumerate(component.variants):
            if variant not in loaded.stack.variants:
                raise node.find("variants", index).error(
                    f'"{name}" names the unknown variant "{variant}"',
                    choices(variant, loaded.stack.variants),
                )
    try:
        TopologicalSorter({name: spec.needs for name, spec in components.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise loaded.root.find("components", cycle[0], "needs").error(
            f"the components need each other in a cycle: {' -> '.join(cycle)}",
            "Remove one of these needs.",
        ) from None

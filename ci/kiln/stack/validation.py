"""Refuses a stack that fits the schema, but cannot be built."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from kiln.errors import choices
from kiln.stack.document import Node, shown
from kiln.stack.loaded import LoadedStack, Part, ResolvedToolchain, is_shipped
from kiln.stack.model import NO_SOURCE, Component, Source

# The steps and targets that are not components.
RESERVED = ("toolchain", "system", "kernels", "engine", "base", "runtime", "wheels", "check")
# These two are reserved as well in a stack that has tests.
TEST, TEST_TOOLS = "test", "test-tools"


def validate(loaded: LoadedStack) -> None:
    stack = loaded.stack
    _check_variant(loaded, loaded.variant, stack.variants[loaded.variant].gpu_archs)
    if stack.default_variant not in (None, *stack.variants):
        raise loaded.root.find("default_variant").error(
            f'the stack has no variant "{stack.default_variant}"',
            choices(str(stack.default_variant), stack.variants),
        )
    for part in loaded.parts():
        _check_part(loaded, part)
    _check_graph(loaded)


def arch_problem(toolchain: ResolvedToolchain, gpu_archs: Sequence[str]) -> tuple[str, str] | None:
    """Returns why the toolchain cannot compile these GPUs and the next step, or None."""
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
    if absent := set(loaded.stack.variants[name].pythons) - set(toolchain.pythons):
        raise node.find("pythons").error(
            f"{toolchain} has no Python {min(absent)}",
            f"Choose from: {', '.join(toolchain.pythons)}. Or use manylinux-cpu or manylinux-cuda.",
        )


def _check_part(loaded: LoadedStack, part: Part) -> None:
    for index, need in enumerate(part.spec.needs):
        if need not in loaded.stack.components:
            raise part.node.find("needs", index).error(
                f'"{part.name}" needs "{need}", which is not a component',
                choices(need, loaded.stack.components),
            )
    for spec, node in part.sources():
        if spec.source is NO_SOURCE and not (isinstance(spec, Component) and spec.build):
            raise node.error(
                f'{"an input of " if node is not part.node else ""}"{part.name}" has no "source"',
                "Add it. docs/stack-reference.md lists every key.",
            )
        _check_folder(loaded, part, spec.source, node.find("source"))
    if isinstance(part.spec, Component) and part.spec.prefix and not part.spec.build:
        raise part.node.find("prefix").error(
            f'"{part.name}" is an install prefix, so it needs a `build` command',
            f'Give one that installs to "$KILN_OUT{part.spec.prefix}".',
        )
    if isinstance(part.spec, Component) and part.spec.build_only and not part.spec.prefix:
        raise part.node.find("build_only").error(
            f'"{part.name}" makes a wheel, and only an install prefix can be build_only',
            "Give it a `prefix`, or list the package in a step's python_packages.",
        )
    for variable, each in part.spec.inputs.items():
        if each.source.wheel or each.source.verbatim:
            raise part.node.find("inputs", variable, "source").error(
                "an input is neither a wheel nor verbatim",
                "Use a plain path, git, url or sdist source.",
            )
    source = part.node.find("source")
    if part.name == "kernels" and (part.spec.source.verbatim or part.spec.checkout.verbatim):
        raise source.find("verbatim").error(
            "the kernels make no wheel, so their source has no verbatim files",
            "Move `verbatim` to the engine's source.",
        )
    if part.spec.source.wheel and (
        part.name == "kernels" or part.spec.build or getattr(part.spec, "kernels", None)
    ):
        raise source.error(
            f'"{part.name}" has something to build, but its source is a prebuilt wheel',
            "Use a path, git, url or sdist source, or remove `build` and `kernels`.",
        )


def _check_folder(loaded: LoadedStack, part: Part, source: Source, node: Node) -> None:
    if source.path and not (folder := loaded.path_of(node.find("path"))).is_dir():
        raise node.find("path").error(
            f'the source of "{part.name}" is missing: {shown(folder)} is not a folder',
            "A shipped stack's paths start from the project's folder: run kiln there, or name it "
            "with --source."
            if is_shipped(node.file)
            else "Correct the path. It is relative to the stack file, or for --use to the project.",
        )


def _check_graph(loaded: LoadedStack) -> None:
    components = loaded.stack.components
    reserved = (*RESERVED, TEST, TEST_TOOLS) if loaded.stack.tests else RESERVED
    for name, component in components.items():
        node = loaded.root.find("components", name)
        if name in reserved:
            raise node.error(
                f'a component cannot be named "{name}"',
                f"Rename it. These names belong to kiln's own steps: {', '.join(reserved)}.",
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

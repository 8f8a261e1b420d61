"""Turns a stack, its lock and the hashes of its sources into steps."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from graphlib import TopologicalSorter
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from kiln.binaries import archs
from kiln.errors import InputError, choices, hints
from kiln.plan import installs, patterns, upstream
from kiln.plan.installs import Installs
from kiln.plan.parts import build_step
from kiln.plan.patterns import patched_files, read_patches
from kiln.plan.pins import Pins
from kiln.plan.revision import NO_REVISION, Revision, check_history, resolve_stack
from kiln.plan.runtime import (
    RuntimeNeed,
    after_wheels,
    environment,
    install_commands,
    last_layer,
    needs_of,
    spare_layers,
    stages,
)
from kiln.plan.steps import (
    SDIST,
    AssemblyStep,
    BuildStep,
    Copy,
    ImageRecipe,
    ImageStep,
    InstallLayer,
    Launch,
    Plan,
    Step,
)
from kiln.sources import tree
from kiln.sources.kinds import LockQuery, ReleaseSource
from kiln.sources.tree import scan_path
from kiln.stack.fields import PLATFORMS, Additions
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.lock import Lock
from kiln.stack.model import Installable, StackRuntime
from kiln.stack.validation import TEST, TEST_TOOLS, arch_problem

# Marks an image that has the tests' packages and files.
TEST_LABEL = "kiln.tests"

# The library through which docker/project.py calls a project's build back end.
_FRONT_END = "build"


@dataclass(frozen=True)
class Request:
    """What to build. Whatever is left out comes from the stack."""

    variant: str
    gpu_archs: str | None = None
    platform: str | None = None
    target: str | None = None
    # Without images, only the wheels on the way to the target are built.
    images: bool = True
    revision: Revision = NO_REVISION
    release: bool = False
    # Steps of the plan for another Python, whose outputs serve this one too.
    reused: Mapping[str, BuildStep] = field(default_factory=dict)


def make_plan(
    loaded: LoadedStack, lock: Lock, request: Request, image_overrides: Mapping[str, str]
) -> Plan:
    if request.release:
        request.revision.require_clean()
    loaded = loaded.seen_by(request.variant, request.platform)
    pins = Pins(loaded, lock, dict(image_overrides))
    planner = _Planner(pins, request)
    steps = planner.steps()
    pins.warnings += check_history(loaded, request.revision, release=request.release)
    pins.warnings += patterns.in_stack(loaded)
    pins.warnings += (
        f'the build argument "{name}" is not used, as the stack\'s `args` does not declare it'
        for name in loaded.given_args
        if name not in loaded.args
    )
    for name, part in planner.parts.items():
        pins.warnings += patterns.in_part(part, planner.installs.sources[name])
    if absent := loaded.used - steps.keys() - planner.skipped.keys():
        raise InputError(
            f'--use: variant "{request.variant}" does not have "{min(absent)}"',
            "Leave it out, or widen that component's `variants`, `backends` or `platforms`.",
        )
    target = request.target or "runtime"
    if target in planner.skipped:
        raise InputError(f'"{target}" is skipped: {planner.skipped[target]}', "Ask for other GPUs.")
    if target == TEST and target not in steps:
        raise InputError("the stack has no tests", "Add `tests` to it: see docs/testing.md.")
    # The pins of the engine are those of its sdist.
    askers = {"engine"} if target == SDIST and SDIST not in steps else set()
    if askers:
        steps[SDIST] = _sdist_step(steps.get("engine"))
    if target not in (*steps, "wheels"):
        raise InputError(
            f'variant "{request.variant}" has no step "{target}"',
            choices(target, [*steps, "wheels"]),
        )
    wanted = {"runtime", "base"} if target in ("runtime", "wheels") else {target}
    if target == "wheels" or not request.images:
        held = {need for name in wanted & {"base", "runtime"} for need in steps[name].needs}
        wanted |= {
            n for n, s in steps.items() if n in held and isinstance(s, BuildStep) and s.is_public
        }
        wanted -= {"system", "base", "runtime"}
    for name in reversed(steps):
        if name in wanted:
            wanted.update(steps[name].needs)
    pins.warnings += upstream.findings(loaded, lock, wanted)
    # What the system image holds depends on the sources of steps that may not be wanted.
    asked = [
        w for w, owners in pins.asked.items() if owners & (wanted | askers) or "system" in wanted
    ]
    return Plan(
        stack=loaded.stack.name,
        variant=request.variant,
        platform=loaded.platform,
        gpu_archs=planner.gpu_archs,
        target=target,
        steps={name: step for name, step in steps.items() if name in wanted},
        lock=lock.only(asked),
        unlocked=[query for query in asked if lock.get(query) is None],
        checks=loaded.stack.checks_of(request.variant),
        revision=request.revision,
        release=request.release,
        skipped=planner.skipped,
        platforms=loaded.stack.variants[request.variant].platforms,
        is_default=request.variant == loaded.stack.default_variant,
        resolved_stack=resolve_stack(
            loaded, planner.gpu_archs, request.revision, planner.other_platforms
        ),
        toolchain=loaded.toolchain,
        dynamic_dependencies=bool(loaded.stack.engine and loaded.stack.engine.dynamic_dependencies),
        warnings=tuple(dict.fromkeys(pins.warnings)),
        pythons=loaded.pythons,
        args=loaded.args,
    )


def all_queries(
    loaded: LoadedStack, lock: Lock, image_overrides: Mapping[str, str]
) -> dict[LockQuery, set[str]]:
    """Returns every query that any variant makes on any platform, with the steps that make it."""
    asked: dict[LockQuery, set[str]] = {}
    for each in loaded.selections():
        pins = Pins(each, lock, dict(image_overrides), asked, hashing=False)
        _Planner(pins, Request(each.variant)).steps()
    return asked


def test_files(loaded: LoadedStack) -> tree.Tree:
    found: dict[str, str] = {}
    for name in loaded.stack.tests.files if loaded.stack.tests else ():
        path = loaded.project / name
        if not path.exists():
            raise loaded.root.find("tests", "files").error(
                f"the project has no {name}", "Name what the tests need in tests.files."
            )
        scanned = scan_path(path, loaded.project, loaded.own_files)
        below = scanned.folder.relative_to(loaded.project)
        for file, entry in scanned.files.items():
            found[Path(below, file).as_posix()] = entry
    return tree.Tree(loaded.project, dict(sorted(found.items())))


class _Planner:
    def __init__(self, pins: Pins, request: Request) -> None:
        self.loaded = pins.loaded
        self.pins = pins
        self.request = request
        self.revision = request.revision
        # No other build reads the tests' files, or asks for their pins.
        self.with_tests = request.target in (TEST, TEST_TOOLS) or not pins.hashing
        self.toolchain = self.loaded.toolchain
        self.gpu_archs = self._gpu_archs(request.gpu_archs)
        self.skipped: dict[str, str] = {}
        self.other_platforms: dict[str, dict[str, str]] = {}
        parts = sorted(self.loaded.parts(), key=lambda part: part.name)
        self.parts = {part.name: part for part in parts if self._supports_a_gpu(part)}
        self.shipped = {name: part for name, part in self.parts.items() if part.is_shipped}
        # Skipped parts count here, so that every list of GPUs has one lock and one system image.
        sources = {
            p.name: pins.source(p.name, p.spec, p.node, patched_files(read_patches(p)))
            for p in parts
        }
        self.installs = Installs(pins, {part.name: part for part in parts}, sources)

    def _gpu_archs(self, listing: str | None) -> tuple[str, ...]:
        if listing is None:
            return self.loaded.stack.variants[self.loaded.variant].gpu_archs
        try:
            gpu_archs = archs.normalise(listing)
        except ValueError as error:
            raise InputError.of_value("--gpu-archs", error) from None
        if problem := arch_problem(self.toolchain, gpu_archs):
            raise InputError(f"--gpu-archs {problem[0]}", problem[1])
        return gpu_archs

    def _gpu_archs_of(self, part: Part) -> tuple[str, ...]:
        return archs.supported(self.gpu_archs, part.spec.supported_gpu_archs or ["*"])

    def _supports_a_gpu(self, part: Part) -> bool:
        if self._gpu_archs_of(part) or not self.gpu_archs:
            return True
        patterns, asked = " ".join(part.spec.supported_gpu_archs), " ".join(self.gpu_archs)
        reason = f"it supports {patterns}, and so none of {asked}"
        if part.name in ("kernels", "engine"):
            raise part.node.find("supported_gpu_archs").error(
                f'"{part.name}" cannot be built: {reason}', "Ask for one that it supports."
            )
        self.skipped[part.name] = reason
        return False

    def _build_steps(self, toolchain: ImageStep, parts: Mapping[str, Part]) -> dict[str, BuildStep]:
        graph = {name: sorted(set(part.spec.needs) & parts.keys()) for name, part in parts.items()}
        if "kernels" in graph:
            graph["engine"].append("kernels")
        built: dict[str, BuildStep] = {}
        for name in TopologicalSorter(graph).static_order():
            part, wanted = parts[name], graph[name]
            gpu_archs = self._gpu_archs_of(part)
            built[name] = self.request.reused.get(name) or build_step(
                self.installs, part, toolchain.image, wanted, built, gpu_archs, self.revision
            )
        return built

    def _other_platforms(self, components: Mapping[str, BuildStep]) -> dict[str, dict[str, str]]:
        """Returns the base wheels of the variant's other platforms, for the engine's metadata.

        A platform that cannot be planned here is left out, and its own build says why.
        """
        loaded, found = self.loaded, {}
        if loaded.stack.engine and loaded.stack.engine.other_platforms is not None:
            return loaded.stack.engine.other_platforms
        declared = loaded.stack.variants[loaded.variant].platforms if self.pins.hashing else ()
        for platform in (each for each in declared if each != loaded.platform):
            other = loaded.select(loaded.variant, platform)
            pins = replace(self.pins, loaded=other, asked={}, warnings=[])
            with suppress(InputError):
                planner = _Planner(pins, replace(self.request, platform=platform))
                parts = {n: p for n, p in planner.parts.items() if n not in ("kernels", "engine")}
                there = planner._build_steps(planner._toolchain(), parts)
                asked = (query for query, by in pins.asked.items() if by & {"toolchain", *parts})
                # An entry that this platform needs too is resolved for both, before the build.
                shared = {(query.section, query.key) for query in self.pins.asked}
                missing = [query for query in asked if pins.lock.get(query) is None]
                if all((query.section, query.key) in shared for query in missing):
                    for query in missing if there else ():
                        self.pins.asked.setdefault(query, set()).add("engine")
                    found[PLATFORMS[platform]] = _platform_differences(components, there)
                elif there:
                    self.pins.warnings.append(
                        f"the lock lacks pins for {platform}, so the engine's wheel cannot name "
                        f"that platform's versions for uv. Run `{hints().lock()}`"
                    )
        return found

    def steps(self) -> dict[str, Step]:
        toolchain, system = self._toolchain(), self._system()
        built = self._build_steps(toolchain, self.parts)
        engine = {name: built.pop(name) for name in ("kernels", "engine") if name in built}
        base = self._base(system, {n: s for n, s in built.items() if n in self.shipped})
        if engine and "engine" not in self.request.reused:
            public = {name: step.content_key for name, step in built.items() if step.is_public}
            stamp, self.other_platforms = engine["engine"].stamp, self._other_platforms(built)
            stamp = stamp and replace(stamp, elsewhere=self.other_platforms)
            engine["engine"] = replace(engine["engine"], pinned=public, stamp=stamp)
        wheels = base.wheels | ({"engine": engine["engine"].key} if engine else {})
        spec = self.loaded.stack.runtime
        runtime = replace(
            base, name="runtime", wheels=wheels, entrypoint=spec.entrypoint, check=spec.check
        )
        runtime = replace(
            runtime,
            imports=self._imports(wheels),
            optional_libraries=_optional_libraries(built | engine),
            launch=_launch_of(spec),
            copies=_runtime_copies(self.pins),
            after_wheels=after_wheels(spec),
        )
        ordered: list[Step] = [toolchain, system, *built.values(), base, *engine.values(), runtime]
        if self.with_tests:
            ordered += _test_image_steps(self, system, runtime)
        return {step.name: step for step in ordered}

    def _image(
        self, step: str, name: str, additions: list[Additions], more: tuple[InstallLayer, ...] = ()
    ) -> ImageStep:
        own, shared = self.toolchain.provides, self.toolchain.links_without_python
        layers = (
            *(
                replace(layer, python="") if number < shared else layer
                for number, each in enumerate(additions)
                for layer in self.pins.layer(step, each, provided=own)
            ),
            *more,
        )
        layers = (*installs.provided_layers(self.toolchain), *layers)
        # Even an image that adds nothing gets its virtual environment.
        layers = layers or (InstallLayer(self.toolchain.python, (), "", ()),)
        base = self.pins.image(step, name)
        # The toolchain's `disk` is for both images.
        both = next((link.disk for link in self.toolchain.chain[::-1] if link.disk), None)
        recipe = ImageRecipe(name, base, self.loaded.platform, layers)
        return ImageStep(step, recipe, disk=both and both // 2)

    def _toolchain(self) -> ImageStep:
        chain: list[Additions] = list(self.toolchain.chain)
        listed = {Requirement(text).name for link in chain for text in link.python_packages}
        if _FRONT_END not in listed:
            chain.append(Additions(python_packages=(_FRONT_END,)))
        return self._image("toolchain", self.toolchain.image, chain)

    def _system(self) -> ImageStep:
        runtimes: list[Additions] = [link.runtime for link in self.toolchain.chain]
        own = self.installs.for_system(self.loaded.stack.runtime)
        system = self._image("system", self.toolchain.runtime_image, runtimes, own)
        needs = self.needs(system.image.layers)
        image = replace(system.image, layers=(*system.image.layers, last_layer(self.loaded, needs)))
        spare = spare_layers(len(self.installs.parts))
        return replace(system, image=image, stages=stages(image.layers, needs), spare_layers=spare)

    def needs(self, layers: Sequence[InstallLayer]) -> list[RuntimeNeed]:
        """What an image with these layers and the stack's wheels needs at run time."""
        return needs_of(self.loaded, self.installs.package_names(layers))

    def _base(self, system: ImageStep, components: dict[str, BuildStep]) -> AssemblyStep:
        stack, variant = self.loaded.stack, self.loaded.variant
        needs = self.needs(system.image.layers)
        labels = {
            "org.opencontainers.image.title": stack.name,
            "kiln.variant": variant,
            "kiln.gpu-archs": ";".join(self.gpu_archs),
        }
        return AssemblyStep(
            name="base",
            python=self.toolchain.python,
            system=system.key,
            wheels={name: step.key for name, step in components.items()},
            env=environment(self.loaded, self.shipped, needs),
            labels=labels | stack.runtime.labels,
            conflicts=stack.checks_of(variant).conflicts,
            prefixes={name: step.prefix for name, step in components.items() if step.prefix},
            imports=self._imports(components),
            optional_libraries=_optional_libraries(components),
            shared_files=stack.checks_of(variant).shared_files,
            verbatim_bytecode=stack.runtime.verbatim_bytecode,
        )

    def _imports(self, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
        specs = {name: self.parts[name].spec for name in names}
        return {
            name: spec.imports
            for name, spec in specs.items()
            if isinstance(spec, Installable) and spec.imports is not None
        }


def _sdist_step(engine: Step | None) -> BuildStep:
    if not isinstance(engine, BuildStep) or engine.prebuilt:
        raise InputError(
            "an sdist is made from the engine's source, and the stack has none",
            "Give it an `engine` whose source is not a wheel.",
        )
    return engine.sdist


def _platform_differences(
    here: Mapping[str, BuildStep], there: Mapping[str, BuildStep]
) -> dict[str, str]:
    """Returns one machine's entry of `OtherPlatformPins`: how its base wheels differ from ours."""
    found = {}
    for name, theirs in there.items():
        ours = here.get(name)
        if not theirs.is_public:
            continue
        if theirs.prebuilt:
            found[_version_mark(ours or theirs)] = _version_mark(theirs)
        elif ours and ours.is_public:
            is_alike = (str(ours.source), ours.source.pin) == (
                str(theirs.source),
                theirs.source.pin,
            )
            found[_version_mark(ours)] = _version_mark(theirs) if is_alike else ""
    return found


def _version_mark(step: BuildStep) -> str:
    if not step.prebuilt:
        return f"k{step.content_key[:8]}"
    assert isinstance(step.source, ReleaseSource)
    if not step.source.filename:
        return step.source.release
    name, version, *_ = parse_wheel_filename(step.source.filename)
    return f"{name}=={version}"


def _launch_of(runtime: StackRuntime) -> Launch:
    return Launch(**{each.name: getattr(runtime, each.name) for each in fields(Launch)})


def _runtime_copies(pins: Pins) -> tuple[Copy, ...]:
    loaded = pins.loaded
    nodes = {n: loaded.root.find("runtime", "files", n) for n in loaded.stack.runtime.files}
    return pins.copies("runtime.files", nodes, {n: loaded.path_of(e) for n, e in nodes.items()})


def _test_image_steps(planner: _Planner, system: ImageStep, runtime: AssemblyStep) -> list[Step]:
    """Returns the test image's steps.

    The tests' packages lie beneath the wheels, so that a new commit does not install them again.
    """
    loaded, installs, below = planner.loaded, planner.installs, system.image.layers
    if (tests := loaded.stack.tests) is None:
        return []
    own = installs.for_tests(tests, below)
    needs, met = planner.needs((*below, *own)), planner.needs(below)
    setup = install_commands((need for need in needs if need not in met), loaded.toolchain.python)
    layers = (replace(layer, setup=layer.setup + setup) for layer in own)
    tools = [
        ImageStep(TEST_TOOLS, replace(system.image, layers=(*below, layer)), "system")
        for layer in layers
    ]
    image = replace(
        runtime,
        name=TEST,
        env=environment(loaded, planner.shipped, needs),
        entrypoint=(),
        launch=Launch(),
        labels=runtime.labels | {TEST_LABEL: "1"},
        tools={step.name: step.key for step in tools},
        files=test_files(loaded) if installs.pins.hashing else None,
    )
    return [*tools, image]


def _optional_libraries(steps: Mapping[str, BuildStep]) -> dict[str, tuple[str, ...]]:
    return {name: s.optional_libraries for name, s in steps.items() if s.optional_libraries}

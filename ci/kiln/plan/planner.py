"""Stack + lock + source hashes -> steps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from packaging.requirements import Requirement

from kiln.errors import InputError, choices
from kiln.plan.pins import Pins
from kiln.plan.revision import NO_REVISION, Revision, reads_version, version_of_ref
from kiln.plan.steps import AssemblyStep, BuildStep, ImageRecipe, ImageStep, Layer, Plan, Step
from kiln.stack import archs
from kiln.stack.document import shown
from kiln.stack.fields import PLATFORMS
from kiln.stack.load import LoadedStack, Part, arch_problem
from kiln.stack.lock import Lock, Want
from kiln.stack.model import Additions, Compiled, Component, Engine, Toolchain
from kiln.wheels.stamp import Stamp

# The library through which docker/project.py calls a project's build back end.
_FRONT_END = "build"
_VERSION_VARIABLES = ("KILN_VERSION", "SETUPTOOLS_SCM_PRETEND_VERSION")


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


def make_plan(
    loaded: LoadedStack, lock: Lock, request: Request, stand_ins: Mapping[str, str]
) -> Plan:
    if request.release:
        request.revision.require_clean()
    planner = _Planner(loaded, Pins(loaded, lock, dict(stand_ins)), request)
    steps = planner.steps()
    target = request.target or "runtime"
    if target not in (*steps, "wheels"):
        raise InputError(
            f'variant "{request.variant}" has no step "{target}"',
            choices(target, [*steps, "wheels"]),
        )
    wanted = {"runtime", "base"} if target in ("runtime", "wheels") else {target}
    for name in reversed(steps):
        if name in wanted:
            wanted.update(steps[name].needs)
    if target == "wheels" or not request.images:
        wanted -= {"system", "base", "runtime"}
    return Plan(
        stack=loaded.stack.name,
        variant=request.variant,
        platform=planner.platform,
        gpu_archs=planner.gpu_archs,
        target=target,
        steps={name: step for name, step in steps.items() if name in wanted},
        lock=lock.only(planner.pins.asked),
        unlocked=[want for want in planner.pins.asked if lock.get(want) is None],
        checks=loaded.stack.checks_of(request.variant),
        revision=request.revision,
        release=request.release,
    )


def all_wants(loaded: LoadedStack, stand_ins: Mapping[str, str]) -> list[Want]:
    """Every question that any variant of the stack asks of the lock."""
    pins = Pins(loaded, Lock(), dict(stand_ins))
    for variant in loaded.stack.variants:
        _Planner(loaded, pins, Request(variant)).steps()
    return pins.asked


class _Planner:
    def __init__(self, loaded: LoadedStack, pins: Pins, request: Request) -> None:
        variants = loaded.stack.variants
        if request.variant not in variants:
            raise loaded.root.find("variants").error(
                f'the stack has no variant "{request.variant}"', choices(request.variant, variants)
            )
        self.loaded = loaded
        self.pins = pins
        self.variant = request.variant
        self.revision = request.revision
        self.toolchain = loaded.toolchains[self.variant]
        self.gpu_archs = self._gpu_archs(request.gpu_archs)
        platforms = variants[self.variant].platforms
        self.platform = request.platform or platforms[0]
        if self.platform not in platforms:
            raise InputError(
                f'variant "{self.variant}" is not declared for the platform {self.platform}',
                f"Choose from {', '.join(platforms)}, or add it to the variant's platforms in "
                f"{shown(loaded.files[0])}.",
            )

    def _gpu_archs(self, listing: str | None) -> tuple[str, ...]:
        if listing is None:
            return self.loaded.stack.variants[self.variant].gpu_archs
        try:
            gpu_archs = archs.normalise(listing)
        except ValueError as error:
            raise InputError.of_value("--gpu-archs", error) from None
        if problem := arch_problem(self.toolchain, gpu_archs):
            raise InputError(f"--gpu-archs {problem[0]}", problem[1])
        return gpu_archs

    def steps(self) -> dict[str, Step]:
        toolchain, system = self._toolchain(), self._system()
        parts = {
            part.name: part
            for part in self.loaded.parts()
            if not isinstance(part.spec, Component)
            or self.variant in (part.spec.variants or [self.variant])
        }
        graph = {name: sorted(set(parts[name].spec.needs) & parts.keys()) for name in sorted(parts)}
        if "kernels" in graph:
            graph["engine"].append("kernels")
        built: dict[str, BuildStep] = {}
        for name in TopologicalSorter(graph).static_order():
            needs = [built[need] for need in graph[name]]
            built[name] = self._build(parts[name], toolchain.image, needs)
        engine = {name: built.pop(name) for name in ("kernels", "engine") if name in built}
        base = self._base(system, built)
        if engine:
            engine["engine"] = replace(engine["engine"], pins=base.wheels)
        wheels = base.wheels | ({"engine": engine["engine"].key} if engine else {})
        spec = self.loaded.stack.runtime
        runtime = replace(
            base, name="runtime", wheels=wheels, entrypoint=spec.entrypoint, check=spec.check
        )
        ordered: list[Step] = [toolchain, system, *built.values(), base, *engine.values(), runtime]
        return {step.name: step for step in ordered}

    def _image(self, step: str, name: str, *additions: Additions) -> ImageStep:
        python = self.toolchain.python
        # Even an image that adds nothing gets its virtual environment.
        layers = self.pins.layers(python, *additions) or (Layer(python, (), "", ()),)
        return ImageStep(step, ImageRecipe(name, self.pins.image(name), self.platform, layers))

    def _toolchain(self) -> ImageStep:
        chain: list[Additions] = list(self.toolchain.chain)
        listed = {Requirement(text).name for link in chain for text in link.python_packages}
        if _FRONT_END not in listed:
            chain.append(Additions(python_packages=(_FRONT_END,)))
        return self._image("toolchain", self.toolchain.image, *chain)

    def _system(self) -> ImageStep:
        runtimes = [link.runtime for link in self.toolchain.chain]
        return self._image(
            "system", self.toolchain.runtime_image, *runtimes, self.loaded.stack.runtime
        )

    def _build(self, part: Part, toolchain: ImageRecipe, needs: list[BuildStep]) -> BuildStep:
        spec, python = part.spec, self.toolchain.python
        env = archs.environment(self.toolchain.backend, self.gpu_archs)
        for link in self.toolchain.chain:
            env |= link.env
        sees = {need.name: need.key for need in needs}
        for need in needs:
            sees |= need.sees
        env |= spec.env
        threads = env.get("NVCC_THREADS", "") if self.toolchain.backend == "cuda" else ""
        memory = (spec.memory_per_job or 0) * max(1, int(threads) if threads.isdecimal() else 1)
        machine = self.platform.partition("/")[2]
        specs: list[Toolchain | Compiled] = [*self.toolchain.chain, spec]
        excused = dict(spec.missing_gpu_archs)
        # The engine's wheel holds its kernels.
        if kernels := spec.kernels if isinstance(spec, Engine) else None:
            specs.append(kernels)
            for pattern, listed in kernels.missing_gpu_archs.items():
                excused[pattern] = excused.get(pattern, ()) + listed
        external = tuple(pattern for each in specs for pattern in each.external_libraries)
        stamp = self._stamp(part, external)
        if stamp and stamp.version and reads_version(self.loaded, part):
            env = dict.fromkeys(_VERSION_VARIABLES, stamp.version) | env
        return BuildStep(
            name=part.name,
            output="files" if part.name == "kernels" else "wheels",
            source=self.pins.source(part, python, self.platform),
            image=replace(toolchain, layers=toolchain.layers + self.pins.layers(python, spec)),
            env=env,
            command=spec.build,
            secrets=spec.secrets,
            wanted=tuple(need.name for need in needs),
            sees=dict(sorted(sees.items())),
            memory_per_job=memory or None,
            cache=f"kiln-{self.loaded.stack.name}-{self.variant}-{machine}-{part.name}",
            shared_layers=len(toolchain.layers),
            stamp=stamp,
            pins=dict(sorted(sees.items())),
            missing_gpu_archs=excused,
            gpu_libraries=spec.gpu_libraries + (kernels.gpu_libraries if kernels else ()),
            external_libraries=external,
        )

    def _stamp(self, part: Part, external: tuple[str, ...]) -> Stamp | None:
        source, is_engine = part.spec.source, part.name == "engine"
        if source.wheel or part.name == "kernels":
            return None
        is_default = is_engine and self.variant == self.loaded.stack.default_variant
        local = self.toolchain.local_version or re.sub("[-_]", ".", self.variant)
        return Stamp(
            is_engine=is_engine,
            version=(self.revision.version or version_of_ref(source.ref)) if is_engine else None,
            local="" if is_default else local,
            machine=PLATFORMS[self.platform],
            external_libraries=external,
        )

    def _base(self, system: ImageStep, components: dict[str, BuildStep]) -> AssemblyStep:
        stack = self.loaded.stack
        env: dict[str, str] = {}
        for runtime in (*(link.runtime for link in self.toolchain.chain), stack.runtime):
            env |= runtime.env
        labels = {
            "org.opencontainers.image.title": stack.name,
            "kiln.variant": self.variant,
            "kiln.gpu-archs": ";".join(self.gpu_archs),
        }
        return AssemblyStep(
            name="base",
            python=self.toolchain.python,
            system=system.key,
            wheels={name: step.key for name, step in components.items()},
            env=env,
            labels=labels | stack.runtime.labels,
            conflicts=stack.checks_of(self.variant).conflicts,
        )

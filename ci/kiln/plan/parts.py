"""Makes the step of one component, of the kernels or of the engine."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kiln.binaries import archs
from kiln.plan import patterns, upstream
from kiln.plan.installs import Installs
from kiln.plan.revision import Revision, reads_version, version_of_ref
from kiln.plan.steps import BuildStep, Extra, ImageRecipe
from kiln.sources import crates
from kiln.sources.kinds import FolderSource, PinnedSource
from kiln.sources.tree import Gap
from kiln.stack.fields import PLATFORMS
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.model import Compiled, Component, Engine, Toolchain
from kiln.wheels.stamp import Stamp

_SCM_VERSION = "SETUPTOOLS_SCM_PRETEND_VERSION"


def build_step(
    installs: Installs,
    part: Part,
    toolchain: ImageRecipe,
    direct: Sequence[str],
    built: Mapping[str, BuildStep],
    gpu_archs: tuple[str, ...],
    revision: Revision,
) -> BuildStep:
    """Returns a part's step. `built` holds its `direct` dependencies, and all of theirs."""
    loaded, spec, source = installs.pins.loaded, part.spec, installs.sources[part.name]
    if installs.pins.hashing:
        _require_project(part, source)
    transitive = sorted({name for need in direct for name in (need, *built[need].dependencies)})
    specs: list[Toolchain | Compiled] = [*loaded.toolchain.chain, spec]
    env = archs.environment(loaded.toolchain.backend, gpu_archs)
    if spec.force_gpu_archs and gpu_archs:
        env["KILN_GPU_FLAGS"] = " ".join(archs.compiler_flags(loaded.toolchain.backend, gpu_archs))
    env |= {name: value for each in specs for name, value in each.env.items()}
    threads = env.get("NVCC_THREADS", "") if loaded.toolchain.backend == "cuda" else ""
    memory = (spec.memory_per_job or 0) * max(1, int(threads) if threads.isdecimal() else 1)
    excused = dict(spec.missing_gpu_archs)
    # The engine's wheel holds its kernels.
    if kernels := spec.kernels if isinstance(spec, Engine) else None:
        specs.append(kernels)
        gpu_archs = built["kernels"].gpu_archs
        for pattern, listed in kernels.missing_gpu_archs.items():
            excused[pattern] = excused.get(pattern, ()) + listed
    external = tuple(pattern for each in specs for pattern in each.external_libraries)
    prefix = spec.prefix if isinstance(spec, Component) else None
    stamp = None if prefix else _stamp(loaded, part, revision, external)
    prebuilt = bool(spec.source.wheel)
    own = () if prebuilt else installs.for_step(part, transitive, toolchain.layers)
    machine = loaded.platform.partition("/")[2]
    return BuildStep(
        name=part.name,
        output="files" if part.name == "kernels" else "prefix" if prefix else "wheels",
        source=source,
        image=replace(toolchain, layers=toolchain.layers + own),
        env=_version_variables(loaded, part, stamp) | env,
        command=spec.build,
        secrets=() if prebuilt else spec.secrets,
        direct_dependencies=tuple(direct),
        dependencies={name: built[name].content_key for name in transitive},
        memory_per_job=memory or None,
        cache=f"kiln-{loaded.stack.name}-{loaded.variant}-{machine}-{part.name}",
        shared_layers=len(toolchain.layers),
        stamp=stamp,
        pinned={name: built[name].content_key for name in transitive if built[name].is_public},
        subdirectory=spec.subdirectory,
        patches=tuple(patterns.read_patches(part)),
        unpatched=_unpatched(part, source),
        extras={} if prebuilt else dict(_extras(installs, part)),
        network=spec.network,
        prefix=prefix,
        prefixes={name: folder for name in transitive if (folder := built[name].prefix)},
        image_only=isinstance(spec, Component) and spec.image_only,
        gpu_archs=gpu_archs,
        missing_gpu_archs=excused,
        gpu_libraries=spec.gpu_libraries + (kernels.gpu_libraries if kernels else ()),
        external_libraries=external,
        strip=spec.strip,
        timeout=spec.timeout,
        disk=spec.disk,
        optional_libraries=spec.optional_libraries
        + (kernels.optional_libraries if kernels else ()),
        native_cpu=spec.native_cpu or bool(kernels and kernels.native_cpu),
        patterns=(*patterns.of_output(part), *patterns.of_toolchain(loaded)),
    )


def _require_project(part: Part, source: PinnedSource) -> None:
    if part.spec.build or not isinstance(source, FolderSource):
        return
    expected = ["CMakeLists.txt"] if part.name == "kernels" else ["pyproject.toml", "setup.py"]
    paths = [posixpath.normpath(f"{part.spec.subdirectory}/{name}") for name in expected]
    if not source.tree.files.keys() & paths:
        gaps = source.tree.gaps
        is_empty = any(gaps.get(str(p)) is Gap.EMPTY_SUBMODULE for p in Path(paths[0]).parents)
        raise part.node.find("source").error(
            f'the source of "{part.name}" has no {" or ".join(paths)}',
            "It is an empty submodule. Run `git submodule update --init --recursive`."
            if is_empty
            else "Correct the path, check its .gitignore, or give a `build` command.",
        )


def _stamp(
    loaded: LoadedStack, part: Part, revision: Revision, external: tuple[str, ...]
) -> Stamp | None:
    source, is_engine = part.spec.source, part.name == "engine"
    if source.wheel or part.name == "kernels":
        return None
    is_default = is_engine and loaded.variant == loaded.stack.default_variant
    local = loaded.toolchain.local_version or re.sub("[-_]", ".", loaded.variant)
    return Stamp(
        is_engine=is_engine,
        version=(revision.version or version_of_ref(source.ref)) if is_engine else None,
        local="" if is_default else local,
        machine=PLATFORMS[loaded.platform],
        external_libraries=external,
        python=loaded.toolchain.python,
        toolchain_libraries=tuple(p for e in loaded.toolchain.chain for p in e.external_libraries),
        repairs=not (isinstance(part.spec, Component) and part.spec.image_only),
    )


def _version_variables(loaded: LoadedStack, part: Part, stamp: Stamp | None) -> dict[str, str]:
    """Returns the variables that tell a build its version, as its source has no .git to ask."""
    if stamp and stamp.is_engine:
        version = stamp.version if reads_version(loaded, part) else None
    else:
        version = version_of_ref(part.spec.source.ref) if stamp else None
    return dict.fromkeys(("KILN_VERSION", _SCM_VERSION), version) if version else {}


def _unpatched(part: Part, source: PinnedSource) -> tuple[str, ...]:
    """Returns the files that the part's patches change, but that its source excludes."""
    if not isinstance(source, FolderSource):
        return ()
    changed, tree = patterns.patched_files(patterns.read_patches(part)), source.tree
    return tuple(n for n in changed if n not in tree.files and (tree.folder / n).is_file())


def _extras(installs: Installs, part: Part) -> Iterator[tuple[str, Extra]]:
    followed = {
        each.variable: each.followed for each in upstream.in_checkout(installs.pins.loaded, part)
    }
    for variable, each in (part.spec.inputs | followed).items():
        source = installs.pins.source(part.name, each, part.node.find("inputs", variable))
        named_in = (each.named_in, each.source.ref) if each.named_in and each.source.ref else None
        yield variable, Extra(source, each.subdirectory, named_in)
    for variable, commit in crates.from_git(installs.crates_of(part)).items():
        yield variable, Extra(commit, ".")

"""The default builds: a standard Python project, and a CMake project."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import invalidate_caches, metadata
from pathlib import Path
from typing import Literal

from build import BuildBackendException, BuildException, ProjectBuilder
from console import Console, StepError
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

Kind = Literal["sdist", "wheel"]

_PIP = (sys.executable, "-m", "pip", "install")


def install_needs(console: Console, wheels: Sequence[Path]) -> None:
    if wheels:
        console.run([*_PIP, "--no-index", "--no-deps", "--force-reinstall", *map(str, wheels)])


def build(
    console: Console, source: Path, needs: Sequence[Path], kind: Kind, out: Path, *, online: bool
) -> Path:
    """Build without isolation, so that an extension compiles against the stack's own wheels."""

    def runner(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        console.run(cmd, cwd, {**os.environ, **(extra_environ or {})})

    try:
        builder = ProjectBuilder(source, runner=runner)
        _install_missing(console, builder.build_system_requires, needs, online)
        _install_missing(console, builder.get_requires_for_build(kind), needs, online)
        return Path(builder.build(kind, out))
    except BuildBackendException as error:
        raise StepError(f"the project's build back end failed: {error.exception}") from error
    except BuildException as error:
        raise StepError(str(error)) from error


def build_cmake(console: Console, source: Path, out: Path) -> None:
    configure = ["cmake", "-S", str(source), "-B", "/build/cmake", "-G", "Ninja"]
    configure += ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_INSTALL_PREFIX={out}"]
    if os.environ["KILN_BACKEND"] == "rocm":
        # Unlike CUDA's, CMake reads this list from no variable.
        configure.append(f"-DCMAKE_HIP_ARCHITECTURES={os.environ['KILN_GPU_ARCHS']}")
    console.run(configure)
    console.run(["cmake", "--build", "/build/cmake"])
    console.run(["cmake", "--install", "/build/cmake", "--strip"])


def _install_missing(
    console: Console, requirements: Iterable[str], needs: Sequence[Path], online: bool
) -> None:
    ours = {canonicalize_name(w.name.split("-")[0]): w.name.split("-")[1] for w in needs}
    missing = []
    for requirement in map(Requirement, sorted(requirements)):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        if _satisfied(requirement, online):
            continue
        if canonicalize_name(requirement.name) in ours:
            console.warn(f"the project asks for {requirement}; it gets the stack's wheel")
        elif not online and (version := _version(requirement.name)):
            console.warn(f"the project asks for {requirement}; it gets {version}")
        else:
            missing.append(str(requirement))
    if missing and not online:
        raise StepError(
            f"the project asks for {', '.join(missing)}: add that to python_packages, "
            "or set network: true",
            "missing_requirements",
            requirements=list(map(console.masked, missing)),
        )
    if missing:
        # The constraints keep pip from replacing a wheel of the stack with a public one.
        constraints = Path("/build/constraints.txt")
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in ours.items()))
        console.run([*_PIP, "--constraint", str(constraints), *missing])
        invalidate_caches()


def _satisfied(requirement: Requirement, online: bool) -> bool:
    """Whether it is installed. Online, pip checks any extras. Offline, the lock included them."""
    version = _version(requirement.name)
    if version is None or (requirement.extras and online):
        return False
    return requirement.specifier.contains(version, prereleases=True)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None

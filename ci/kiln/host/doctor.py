"""What this machine has for a build, what it lacks, and how to get that."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import anyio

from kiln.errors import KilnError
from kiln.host import bootstrap, engines
from kiln.host.mirrors import host_settings
from kiln.host.state import HostState, cache_dir
from kiln.oci.reference import Reference
from kiln.sources.index import Index

# For the stack `debian`, and for torch from source with its dependents.
_ENOUGH_DISK, _ENOUGH_FOR_TORCH = 20 * 10**9, 50 * 10**9


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str
    next_step: str = ""


def examine() -> list[Finding]:
    return [*_builders(), _base_image(), _index(), *_basics()]


def can_build(findings: list[Finding]) -> bool:
    ok = {finding.name for finding in findings if finding.ok}
    return ({"docker", "buildx"} <= ok or "dagger" in ok) and {"base image", "package index"} <= ok


def _builders() -> Iterator[Finding]:
    try:
        version = engines.connect_docker().version()["Version"]
        yield Finding("docker", True, version + (", private" if engines.docker_env() else ""))
    except KilnError as error:
        yield Finding("docker", False, error.cause, error.next_step)
    if buildx := engines.find_buildx():
        yield Finding("buildx", True, buildx.version)
    else:
        yield Finding("buildx", False, "not found, or too old", engines.NO_BUILDX)
    if version := engines.find_dagger():
        tested = version.startswith(f"v{engines.DAGGER_VERSION}")
        note = "" if tested else f" (kiln is tested with v{engines.DAGGER_VERSION})"
        yield Finding("dagger", True, version + note)
    elif engines.dagger_cli():
        next_step = "See why with `dagger core version`."
        yield Finding("dagger", False, "installed, but its engine does not answer", next_step)
    else:
        yield Finding("dagger", False, "not installed; builds use Bake", engines.NO_DAGGER)


def _base_image() -> Finding:
    name = str(bootstrap.BASE_IMAGE)
    override = HostState.load().image_overrides().get(name)
    if anyio.run(bootstrap.exists, Reference.parse(override or name)):
        return Finding("base image", True, f"bootstrapped, at {override}" if override else name)
    return Finding(
        "base image",
        False,
        f"{override or name} cannot be pulled",
        "Run `kiln host up`, which serves one from the Debian mirror on a loopback registry.",
    )


def _index() -> Finding:
    try:
        Index(host_settings()).files("build==1.2.2", "wheel")
    except KilnError as error:
        return Finding("package index", False, error.cause, error.next_step)
    return Finding("package index", True, "answers")


def _basics() -> Iterator[Finding]:
    if git := shutil.which("git"):
        yield Finding("git", True, git)
    else:
        yield Finding("git", False, "not installed", "Install git if your stack has git sources.")
    cache_dir().mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache_dir()).free
    next_step = "" if free >= _ENOUGH_DISK else "Free 20 GB, or move XDG_CACHE_HOME."
    detail = f"{free / 1e9:.0f} GB free in {cache_dir()}"
    if _ENOUGH_DISK <= free < _ENOUGH_FOR_TORCH:
        detail += ", enough for a small stack. Torch from source needs 50 GB or more"
    yield Finding("disk", not next_step, detail, next_step)

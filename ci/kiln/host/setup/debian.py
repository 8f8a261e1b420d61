"""Unpacks Debian's packages into kiln's own folder, leaving the system as it is."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from kiln import process
from kiln.errors import KilnError, ServiceError
from kiln.host.folders import host_dir
from kiln.host.mirrors import debian_mirrors
from kiln.host.programs import PROGRAM_DIRS, program_dirs, unpacked

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

# Program -> its package, and the suite to take that from (None: this machine's own).
# Debian 12's engine is too old, and Debian 13's Bake cannot choose a target's network.
_PACKAGES: dict[str, tuple[str, str | None]] = {
    "dockerd": ("docker.io", "trixie"),
    "docker": ("docker-cli", "trixie"),
    "containerd": ("containerd", "trixie"),
    "docker-registry": ("docker-registry", "trixie"),
    "docker-buildx": ("docker-buildx", "forky"),
    "qemu-aarch64": ("qemu-user", "trixie"),
    "qemu-x86_64": ("qemu-user", "trixie"),
    "runc": ("runc", None),
    "mmdebstrap": ("mmdebstrap", None),
}


def release() -> str | None:
    """This machine's code name, if it is a Debian that kiln can set up."""
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        return None
    name = system.get("VERSION_CODENAME")
    return name if system.get("ID") == "debian" and name in ("bookworm", "trixie") else None


def mirror() -> str:
    if "KILN_DEBIAN_MIRROR" not in debian_mirrors():
        process.run(["apt-get", "update"])
    if found := debian_mirrors().get("KILN_DEBIAN_MIRROR"):
        return found
    raise KilnError(
        "apt on this machine has no Debian archive",
        "Set KILN_DEBIAN_MIRROR to the address of your Debian mirror.",
    )


def unpack(programs: Iterable[str], say: Callable[[str], None]) -> dict[str, Path]:
    """Make sure that these programs are in kiln's folder, and return their paths."""
    programs = list(programs)
    missing = [_PACKAGES[program] for program in programs if not unpacked(program)]
    if missing:
        wanted = {package: suite or str(release()) for package, suite in missing}
        listing = ", ".join(f"{package} ({suite})" for package, suite in wanted.items())
        say(f"Unpacking Debian's {listing} into {host_dir() / 'programs'}")
        with tempfile.TemporaryDirectory(dir=host_dir()) as work:
            _download(wanted, Path(work))
            _extract(Path(work))
    return {program: path for program in programs if (path := unpacked(program))}


def _download(wanted: dict[str, str], work: Path) -> None:
    (work / "lists" / "partial").mkdir(parents=True)
    archive = mirror()
    (work / "sources.list").write_text(
        "".join(
            f"deb [signed-by={KEYRING} target=Packages] {archive} {suite} main\n"
            for suite in sorted(set(wanted.values()))
        )
    )
    apt = [
        "apt-get",
        f"-oDir::Etc::SourceList={work / 'sources.list'}",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={work / 'lists'}",
        f"-oDir::State::status={os.devnull}",
        f"-oDir::Cache={work}",
        "-oAcquire::Retries=3",
        "-oAcquire::GzipIndexes=false",
    ]
    names = [f"{package}/{suite}" for package, suite in wanted.items()]
    for arguments in (["update", "--error-on=any"], ["download", *names]):
        result = process.run([*apt, *arguments], cwd=work)
        if not result.ok:
            raise ServiceError(
                f"apt-get {arguments[0]} failed: {result.complaint}",
                "Check the Debian mirror, and that debian-archive-keyring is up to date.",
            )


def _extract(work: Path) -> None:
    for package in work.glob("*.deb"):
        result = process.run(["dpkg", "-x", package, work / "root"])
        if not result.ok:
            raise KilnError(f"{package.name}: {result.complaint}", "Free disk space and retry.")
    # Moved file by file, so that an interrupted run leaves no half of a program behind.
    for folder, target in zip(PROGRAM_DIRS, program_dirs(), strict=True):
        target.mkdir(parents=True, exist_ok=True)
        for path in (work / "root" / folder).glob("*"):
            shutil.move(path, target / path.name)

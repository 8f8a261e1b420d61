"""Gets from Debian's mirror what this machine lacks, without installing any package.

It unpacks programs into kiln's own folder, bootstraps a base image where none can be pulled, and
registers QEMU with binfmt_misc to run another platform's programs.
"""

import os
import platform
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import anyio

from kiln import process
from kiln.errors import KilnError, ServiceError
from kiln.files import EPOCH, sha256_file
from kiln.host.mirrors import debian_mirrors, host_settings
from kiln.host.state import PROGRAM_DIRS, HostState, host_dir, program_dirs, search_path, unpacked
from kiln.oci.image import Image, Layer, Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries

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

BASE_IMAGE = Reference.parse("debian:13-slim")

_SUITE = "trixie"
_REPOSITORY = "kiln/debian"
# What mmdebstrap copies from this machine, its mirror included.
_HOST_FILES = ("etc/apt/sources.list", "etc/hostname", "etc/resolv.conf")

_TABLE = Path("/proc/sys/fs/binfmt_misc")
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def debian_release() -> str | None:
    """This machine's code name, if it is a Debian that kiln can set up."""
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        return None
    name = system.get("VERSION_CODENAME")
    return name if system.get("ID") == "debian" and name in ("bookworm", "trixie") else None


def debian_mirror() -> str:
    if "KILN_DEBIAN_MIRROR" not in debian_mirrors():
        process.run(["apt-get", "update"])
    if found := debian_mirrors().get("KILN_DEBIAN_MIRROR"):
        return found
    raise KilnError(
        "apt on this machine has no Debian archive",
        "Set KILN_DEBIAN_MIRROR to the address of your Debian mirror.",
    )


def unpack_packages(programs: Iterable[str], say: Callable[[str], None]) -> dict[str, Path]:
    """Make sure that these programs are in kiln's folder, and return their paths."""
    programs = list(programs)
    missing = [_PACKAGES[program] for program in programs if not unpacked(program)]
    if missing:
        wanted = {package: suite or str(debian_release()) for package, suite in missing}
        listing = ", ".join(f"{package} ({suite})" for package, suite in wanted.items())
        say(f"Unpacking Debian's {listing} into {host_dir() / 'programs'}")
        with tempfile.TemporaryDirectory(dir=host_dir()) as work:
            _download(wanted, Path(work))
            _extract(Path(work))
    return {program: path for program in programs if (path := unpacked(program))}


def ensure_base_image(state: HostState, say: Callable[[str], None]) -> None:
    if override := state.image_overrides().get(str(BASE_IMAGE)):
        if anyio.run(exists, Reference.parse(override)):
            return
    elif not os.environ.get("KILN_BOOTSTRAP") and anyio.run(exists, BASE_IMAGE):
        return
    if os.geteuid() != 0 or not debian_release():
        raise KilnError(
            f"{BASE_IMAGE} cannot be pulled, and kiln bootstraps one only as root on Debian",
            "Set `image` in your toolchain to a Debian 13 image in a registry that you can reach.",
        )
    say(f"Bootstrapping {BASE_IMAGE} from the Debian mirror")
    machine = platform.machine()
    image = _add(state, {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine), say)
    state.stand_ins[str(BASE_IMAGE)] = f"{_REPOSITORY}@{image.digest}"
    state.save()


def ensure_platform(name: str, state: HostState, say: Callable[[str], None]) -> None:
    """Make the bootstrapped image, if there is one, an index that has this platform too."""
    if (override := state.image_overrides().get(str(BASE_IMAGE))) is None:
        return
    held = anyio.run(_index_of, Reference.parse(override))
    if not held.children_for(name):
        say(f"Bootstrapping {BASE_IMAGE} on {name}")
        added = anyio.run(_index_of, _add(state, name.partition("/")[2], say))
        index = Manifest.index([*held.children, *added.children], {})
        anyio.run(_put, Reference(state.registry_address, _REPOSITORY, _SUITE), index)
        state.stand_ins[str(BASE_IMAGE)] = f"{_REPOSITORY}@{index.digest}"
        state.save()


async def exists(reference: Reference) -> bool:
    try:
        async with Registries(host_settings().tls) as registries:
            return await registries.resolve(reference) is not None
    except KilnError:
        return False


def add_emulator(machine: str, state: HostState, say: Callable[[str], None]) -> None:
    """Registers QEMU for a CPU architecture, unless the system or kiln already has."""
    if platform.machine().replace("arm64", "aarch64") == machine:
        return None
    if any((_TABLE / f"{owner}-{machine}").exists() for owner in ("qemu", "kiln")):
        return None
    how = "Install your system's qemu-user-static, or build that platform on a machine of its own."
    if os.geteuid() != 0 or not debian_release():
        raise KilnError(f"kiln sets up emulation of {machine} only as root on Debian", how)
    (qemu,) = unpack_packages([f"qemu-{machine}"], say).values()
    if not (_TABLE / "register").exists():
        mounted = process.run(["mount", "-t", "binfmt_misc", "binfmt_misc", _TABLE])
        if not mounted.ok:
            raise KilnError(f"binfmt_misc cannot be mounted: {mounted.complaint}", how)
        return add_emulator(machine, state, say)
    say(f"Registering QEMU for {machine} programs with the kernel")
    state.emulators = sorted({*state.emulators, machine})
    state.save()
    # A 64-bit little-endian ELF file for any ABI, which is a program or a shared object.
    magic = struct.pack("<4s3B9x2H", b"\x7fELF", 2, 1, 1, 2, _ELF_MACHINES[machine])
    mask = b"\xff" * 7 + b"\0" + b"\xff" * 8 + b"\xfe\xff\xff\xff"
    escaped = ["".join(f"\\x{byte:02x}" for byte in each) for each in (magic, mask)]
    # With F the kernel holds the emulator open, so that it works inside any container.
    (_TABLE / "register").write_text(f":kiln-{machine}:M::{':'.join(escaped)}:{qemu}:FP")
    return None


def remove_emulators(state: HostState, say: Callable[[str], None]) -> None:
    for machine in state.emulators:
        with suppress(FileNotFoundError):
            (_TABLE / f"kiln-{machine}").write_text("-1")
            say(f"Unregistered QEMU for {machine}")
    state.emulators = []
    state.save()


def _download(wanted: dict[str, str], work: Path) -> None:
    (work / "lists" / "partial").mkdir(parents=True)
    archive = debian_mirror()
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


def _add(state: HostState, architecture: str, say: Callable[[str], None]) -> Reference:
    async def push(image: Image, work: Path) -> Reference:
        target = Reference(state.registry_address, _REPOSITORY, f"{_SUITE}-{architecture}")
        async with Registries(host_settings().tls) as registries:
            return await registries.push(target, image, work)

    mmdebstrap = unpack_packages(["mmdebstrap"], say)["mmdebstrap"]
    with tempfile.TemporaryDirectory(dir=host_dir()) as work:
        image = _bootstrap(mmdebstrap, architecture, Path(work) / "rootfs.tar")
        return anyio.run(push, image, Path(work))


async def _index_of(reference: Reference) -> Manifest:
    async with Registries(host_settings().tls) as registries:
        return await registries.fetch_as_index(reference)


async def _put(reference: Reference, index: Manifest) -> None:
    async with Registries(host_settings().tls) as registries:
        await registries.put(reference, index)


def _bootstrap(mmdebstrap: Path, architecture: str, tar: Path) -> Image:
    removal = " ".join(f'"$1/{name}"' for name in _HOST_FILES)
    result = process.run(
        [
            mmdebstrap,
            "--variant=apt",
            f"--architectures={architecture}",
            # It would look for Debian's own registration of QEMU.
            "--skip=check/qemu",
            "--include=ca-certificates",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            "--dpkgopt=path-exclude=/usr/share/doc/*",
            "--dpkgopt=path-include=/usr/share/doc/*/copyright",
            f"--customize-hook=rm -f {removal}",
            _SUITE,
            tar,
            f"deb [signed-by={KEYRING}] {debian_mirror()} {_SUITE} main",
        ],
        # It looks for mmtarfilter, which was unpacked beside it, on PATH.
        env={"SOURCE_DATE_EPOCH": str(EPOCH), "PATH": search_path()},
    )
    if not result.ok:
        raise ServiceError(
            f"mmdebstrap failed: {result.complaint}", "Check the Debian mirror, and try again."
        )
    config = {
        "architecture": architecture,
        "os": "linux",
        "config": {
            "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
            "Cmd": ["bash"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256_file(tar)}"]},
        "history": [{"created_by": f"mmdebstrap --variant=apt {_SUITE}"}],
    }
    return Image(config, (Layer.compress(tar),))

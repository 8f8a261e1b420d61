"""Bootstraps Debian's base image from the package mirror, where none can be pulled."""

import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

import anyio

from kiln import process
from kiln.errors import KilnError, ServiceError
from kiln.files import EPOCH, sha256_file
from kiln.host.folders import host_dir
from kiln.host.mirrors import host_settings
from kiln.host.programs import search_path
from kiln.host.setup import debian
from kiln.host.state import HostState
from kiln.oci.image import Image, Layer
from kiln.oci.manifests import Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries

BASE_IMAGE = Reference.parse("debian:13-slim")

_SUITE = "trixie"
_REPOSITORY = "kiln/debian"
# What mmdebstrap copies from this machine, its mirror included.
_HOST_FILES = ("etc/apt/sources.list", "etc/hostname", "etc/resolv.conf")


def ensure_base_image(state: HostState, say: Callable[[str], None]) -> None:
    if override := state.image_overrides().get(str(BASE_IMAGE)):
        if anyio.run(exists, Reference.parse(override)):
            return
    elif not os.environ.get("KILN_BOOTSTRAP") and anyio.run(exists, BASE_IMAGE):
        return
    if os.geteuid() != 0 or not debian.release():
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


def _add(state: HostState, architecture: str, say: Callable[[str], None]) -> Reference:
    async def push(image: Image, work: Path) -> Reference:
        target = Reference(state.registry_address, _REPOSITORY, f"{_SUITE}-{architecture}")
        async with Registries(host_settings().tls) as registries:
            return await registries.push(target, image, work)

    mmdebstrap = debian.unpack(["mmdebstrap"], say)["mmdebstrap"]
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
            f"deb [signed-by={debian.KEYRING}] {debian.mirror()} {_SUITE} main",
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

"""Makes a stand-in for Debian's base image from the package mirror, where none can be pulled."""

import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

import anyio

from kiln import process
from kiln.errors import KilnError, ServiceError
from kiln.files import EPOCH, sha256_file
from kiln.images import oci
from kiln.images.reference import Reference
from kiln.images.registry import Registries
from kiln.machine import debian
from kiln.machine.mirrors import host_settings
from kiln.machine.state import HostState, host_dir

BASE_IMAGE = Reference.parse("debian:13-slim")

_SUITE = "trixie"
_REPOSITORY = "kiln/debian"
# What mmdebstrap copies from this machine, its mirror included.
_HOST_FILES = ("etc/apt/sources.list", "etc/hostname", "etc/resolv.conf")


def ensure_base_image(state: HostState, say: Callable[[str], None]) -> None:
    if stand_in := state.stand_in_references().get(str(BASE_IMAGE)):
        if anyio.run(exists, Reference.parse(stand_in)):
            return
    elif not os.environ.get("KILN_BOOTSTRAP") and anyio.run(exists, BASE_IMAGE):
        return
    if os.geteuid() != 0 or not debian.release():
        raise KilnError(
            f"{BASE_IMAGE} cannot be pulled, and kiln bootstraps one only as root on Debian",
            "Set `image` in your toolchain to a Debian 13 image in a registry that you can reach.",
        )
    say(f"Bootstrapping a stand-in for {BASE_IMAGE} from the Debian mirror")
    mmdebstrap = debian.unpack(["mmdebstrap"], say)["mmdebstrap"]
    with tempfile.TemporaryDirectory(dir=host_dir()) as work:
        image = _bootstrap(mmdebstrap, Path(work) / "rootfs.tar")
        anyio.run(_push, Reference(state.registry_address, _REPOSITORY, _SUITE), image, Path(work))
    state.stand_ins[str(BASE_IMAGE)] = f"{_REPOSITORY}@{image.digest}"
    state.save()


async def exists(reference: Reference) -> bool:
    try:
        async with Registries(host_settings().tls) as registries:
            return await registries.resolve(reference) is not None
    except KilnError:
        return False


async def _push(reference: Reference, image: oci.Image, work: Path) -> None:
    async with Registries(host_settings().tls) as registries:
        await registries.push(reference, image, work)


def _bootstrap(mmdebstrap: Path, tar: Path) -> oci.Image:
    removal = " ".join(f'"$1/{name}"' for name in _HOST_FILES)
    result = process.run(
        [
            mmdebstrap,
            "--variant=apt",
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
        env={"SOURCE_DATE_EPOCH": str(EPOCH), "PATH": debian.search_path()},
    )
    if not result.ok:
        raise ServiceError(
            f"mmdebstrap failed: {result.complaint}", "Check the Debian mirror, and try again."
        )
    machine = platform.machine()
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine),
        "os": "linux",
        "config": {
            "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
            "Cmd": ["bash"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256_file(tar)}"]},
        "history": [{"created_by": f"mmdebstrap --variant=apt {_SUITE}"}],
    }
    return oci.Image(config, (oci.Layer.compress(tar),))

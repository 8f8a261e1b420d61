"""Lets this machine run another platform's programs, through QEMU and binfmt_misc."""

import os
import platform
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kiln import process
from kiln.errors import KilnError
from kiln.host.setup import debian
from kiln.host.state import HostState

_TABLE = Path("/proc/sys/fs/binfmt_misc")
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def ensure(machine: str, state: HostState, say: Callable[[str], None]) -> None:
    """An emulator that is registered already, by anyone, is left as it is."""
    if platform.machine().replace("arm64", "aarch64") == machine:
        return None
    if any((_TABLE / f"{owner}-{machine}").exists() for owner in ("qemu", "kiln")):
        return None
    how = "Install your system's qemu-user-static, or build that platform on a machine of its own."
    if os.geteuid() != 0 or not debian.release():
        raise KilnError(f"kiln sets up emulation of {machine} only as root on Debian", how)
    (qemu,) = debian.unpack([f"qemu-{machine}"], say).values()
    if not (_TABLE / "register").exists():
        mounted = process.run(["mount", "-t", "binfmt_misc", "binfmt_misc", _TABLE])
        if not mounted.ok:
            raise KilnError(f"binfmt_misc cannot be mounted: {mounted.complaint}", how)
        return ensure(machine, state, say)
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


def remove(state: HostState, say: Callable[[str], None]) -> None:
    for machine in state.emulators:
        with suppress(FileNotFoundError):
            (_TABLE / f"kiln-{machine}").write_text("-1")
            say(f"Unregistered QEMU for {machine}")
    state.emulators = []
    state.save()

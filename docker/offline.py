"""Keeps a step without `network: true` offline, in a container that has a network.

Dagger cannot turn the network off, and on Bake sccache needs it to reach S3. A container may not
make a network namespace, but it may filter its own system calls. So the kernel hands each call that
names an address to a thread here, which answers as a container without a network would.

This keeps downloads out of a stored output. It is no sandbox for hostile code.
"""

import ctypes
import errno
import fcntl
import ipaddress
import os
import re
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from console import Console, StepError


class _Calls(NamedTuple):
    """Linux's numbers for a processor, and for its system calls."""

    arch: int
    seccomp: int
    connect: int
    sendto: int
    sendmsg: int
    sendmmsg: int


_CALLS = {
    "x86_64": _Calls(0xC000003E, 317, 42, 44, 46, 307),
    "aarch64": _Calls(0xC00000B7, 277, 203, 206, 211, 269),
}
_IO_URING_SETUP = 425
# From linux/prctl.h, linux/seccomp.h and linux/filter.h.
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER = 1, 4, 8
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
# The first kernel that lets a call continue.
_OLDEST_KERNEL = (5, 5)
# The id, thread, call and six arguments of a notification.
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")
# The sizes of sockaddr_in, sockaddr_in6 and sockaddr_storage.
_INTERNET_SIZES = (16, 28, 128)
_PROXY = re.compile(r"(?i)(https?|ftp|all)_proxy")

_is_kept_offline = threading.Event()


def is_online() -> bool:
    """Whether the step's commands can reach anything but their own loopback."""
    devices = set()
    for table, header, column in (("route", 1, 0), ("ipv6_route", 0, -1)):
        devices |= {row[column] for row in _table(table)[header:]}
    return bool(devices - {"lo"}) and not _is_kept_offline.is_set()


@contextmanager
def enforced(spec: dict[str, Any], grant: dict[str, Any], console: Console) -> Iterator[None]:
    """Run the block offline, unless the step has `network: true`. The filter then stays."""
    if warning := grant.get("warning"):
        console.warn(warning)
    remote = grant.get("sccache", {})
    # Docker and Dagger add their own proxies to every container.
    for name in [] if spec["network"] else [*filter(_PROXY.fullmatch, os.environ)]:
        proxy = os.environ.pop(name)
        if remote:
            remote.setdefault(name, proxy)
    # With a remote sccache, the loopback may be the host's even where there is no route.
    if spec["network"] or not (is_online() or remote):
        yield
    elif start_filter(remote.get("SCCACHE_BUCKET")):
        _is_kept_offline.set()
        yield
    elif remote:
        # Kiln runs the step again, with the builder's own sccache.
        raise StepError("this builder cannot give the network to sccache alone", "no_filter")
    else:
        # An emulator has no filters. The container's counters show whether the step stayed offline.
        before = _traffic()
        yield
        if all(now > then for now, then in zip(_traffic(), before, strict=True)):
            raise StepError(
                "the build used the network, which this builder cannot turn off: "
                "build on Bake or without emulation, or set network: true"
            )
        _is_kept_offline.set()


def start_filter(bucket: str | None) -> bool:
    """Filter this process and all that it starts. Returns whether the kernel can do that.

    This process stays online, and so does the sccache server that was given `bucket`.
    """
    system, libc = os.uname(), ctypes.CDLL(None)
    kernel = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if not (calls := _CALLS.get(system.machine)) or kernel < _OLDEST_KERNEL:
        return False
    # A process may only read the memory of its descendants, so daemons must stay among those.
    for option in (_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS):
        libc.prctl(*map(ctypes.c_ulong, (option, 1, 0, 0, 0)))
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in _program(calls))
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    words = (calls.seccomp, _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER)
    if (listener := libc.syscall(*map(ctypes.c_long, words), program)) < 0:
        return False
    asked = threading.Event()
    threading.Thread(target=_answer, args=(listener, calls, bucket, asked), daemon=True).start()
    # An emulator may accept a filter, and then make the calls of another processor.
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect_ex(os.devnull)
    return asked.is_set()


def _program(calls: _Calls) -> list[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how far to jump if true and if false, and a value."""
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, calls.arch), (_RETURN, 0, 0, _ALLOW)]
    program.append((_LOAD, 0, 0, 0))
    # io_uring would connect without a system call. Programs fall back where it is missing.
    actions = {_IO_URING_SETUP: _ERRNO | errno.ENOSYS}
    actions |= dict.fromkeys((calls.connect, calls.sendmsg, calls.sendmmsg), _NOTIFY)
    for call, action in actions.items():
        program += [(_IF_EQUAL, 0, 1, call), (_RETURN, 0, 0, action)]
    # send() is a sendto() whose last argument, the address's size, is 0.
    program += [(_IF_EQUAL, 0, 3, calls.sendto), (_LOAD, 0, 0, 56), (_IF_EQUAL, 1, 0, 0)]
    return [*program, (_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]


def _answer(listener: int, calls: _Calls, bucket: str | None, asked: threading.Event) -> None:
    while True:
        # Either request fails if the caller was interrupted or killed meanwhile.
        with suppress(FileNotFoundError, InterruptedError):
            received = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
            ticket, thread, call, *arguments = _NOTIFICATION.unpack(received)
            asked.set()
            error = 0 if _is_exempt(thread, bucket) else _judge(thread, call, arguments, calls)
            reply = struct.pack("QqiI", ticket, 0, -error, 0 if error else _CONTINUE)
            fcntl.ioctl(listener, _SEND, reply)


def _is_exempt(thread: int, bucket: str | None) -> bool:
    if Path(f"/proc/self/task/{thread}").exists():
        return True
    with suppress(OSError):
        if bucket and Path(f"/proc/{thread}/exe").readlink().name.startswith("sccache"):
            variables = Path(f"/proc/{thread}/environ").read_bytes().split(b"\0")
            return f"SCCACHE_BUCKET={bucket}".encode() in variables
    return False


def _judge(thread: int, call: int, arguments: list[int], calls: _Calls) -> int:
    """The error number that a call is to fail with, or 0."""
    direct = {calls.connect: arguments[1:3], calls.sendto: arguments[4:6]}.get(call)
    try:
        with Path(f"/proc/{thread}/mem").open("rb", buffering=0) as memory:
            # An mmsghdr has 64 bytes, and starts as a msghdr does: with an address and its size.
            count = min(arguments[2], 1024) if call == calls.sendmmsg else 1
            headers = (_read(memory, arguments[1] + 64 * index, 12) for index in range(count))
            places = [direct] if direct else [[*struct.unpack("QI", each)] for each in headers]
            addresses = [_read(memory, at, min(size, 28)) for at, size in places if at and size]
    except (OSError, OverflowError, struct.error):
        # The memory of another user's process is closed, so only the address's size can tell.
        return errno.ENETUNREACH if direct and direct[1] in _INTERNET_SIZES else 0
    return next(filter(None, map(refusal, addresses)), 0)


def _read(memory: IO[bytes], position: int, size: int) -> bytes:
    return os.pread(memory.fileno(), size, position)


def refusal(address: bytes) -> int:
    """The error that this sockaddr meets in a container without a network, or 0."""
    address = address.ljust(28, b"\0")
    family, port = struct.unpack_from("H", address)[0], struct.unpack_from("!H", address, 2)[0]
    if family not in (socket.AF_INET, socket.AF_INET6):
        return errno.ENETUNREACH if family == socket.AF_PACKET else 0
    host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
    host = getattr(host, "ipv4_mapped", None) or host
    if not (host.is_loopback or host.is_unspecified):
        return errno.ENETUNREACH
    return errno.ECONNREFUSED if port and not _is_own(port) else 0


def _is_own(port: int) -> bool:
    """Whether a process of this step has the port. On the host's network, a mirror could."""
    rows = [row for name in ("tcp", "tcp6", "udp", "udp6") for row in _table(name)[1:]]
    bound = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}")}
    for process in filter(str.isdecimal, os.listdir("/proc")) if bound else ():  # noqa: PTH208
        with suppress(OSError):
            for descriptor in Path("/proc", process, "fd").iterdir():
                with suppress(OSError):
                    if str(descriptor.readlink()) in bound:
                        return True
    return False


def _traffic() -> tuple[int, int]:
    """Packets that left the container, less IPv6's own, and TCP connections and UDP datagrams.

    A download raises both. A neighbour's ARP request, or a use of the loopback, raises one.
    """
    sent = sum(int(row[10]) for row in _table("dev")[2:] if row[0] != "lo:")
    counters, snmp = dict[str, str]((row[0], row[1]) for row in _table("snmp6")), _table("snmp")
    for names, values in zip(snmp[::2], snmp[1::2], strict=True):
        counters |= {names[0] + name: value for name, value in zip(names, values, strict=True)}
    used = ("Tcp:ActiveOpens", "Udp:OutDatagrams", "Udp6OutDatagrams")
    return sent - int(counters.get("Icmp6OutMsgs", 0)), sum(int(counters.get(n, 0)) for n in used)


def _table(name: str) -> list[list[str]]:
    try:
        return [row.split() for row in Path("/proc/net", name).read_text().splitlines()]
    except OSError:
        return []

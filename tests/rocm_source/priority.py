"""Gives this process and a Docker engine's containers the least of the CPU."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

# Containers get cgroups, and niceness counts only within one. In version 1 of cgroups, a process
# can be moved for the CPU alone.
_CPU = Path("/sys/fs/cgroup/cpu")
_GROUP = _CPU / "kiln-proof-rocm"
# The kernel's weight for nice 19.
_SHARES = "15"


def lower() -> None:
    os.nice(19)
    if (_CPU / "cpu.shares").exists() and os.access(_CPU, os.W_OK):
        _GROUP.mkdir(exist_ok=True)
        (_GROUP / "cpu.shares").write_text(_SHARES)
        _move(os.getpid())
    else:
        print("note: containers get nice 19, but as much of the CPU as any other cgroup")


def follow(engine: int) -> None:
    """Keep moving what the engine with this process id starts."""

    def move_all() -> None:
        while True:
            for pid in _family(engine):
                _move(pid)
            time.sleep(5)

    if _GROUP.exists():
        threading.Thread(target=move_all, daemon=True).start()


def _family(head: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    family = [head]
    for pid in family:
        family += children.get(pid, [])
    return family


def _move(pid: int) -> None:
    with suppress(OSError):
        if f":/{_GROUP.name}\n" not in Path(f"/proc/{pid}/cgroup").read_text():
            (_GROUP / "cgroup.procs").write_text(str(pid))

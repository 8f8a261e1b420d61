"""The CPUs, memory and disk that this container may use. As a script, it prints them."""

import json
import math
import os
import re
import shutil
from pathlib import Path


def _numbers(cgroups: Path, name: str, pattern: str = r"^(\d+)$") -> list[int]:
    """The numbers in a cgroup's file. There are none where it is absent, or sets no limit."""
    try:
        match = re.search(pattern, (cgroups / name).read_text(), re.MULTILINE)
    except OSError:
        return []
    return [int(number) for number in match.groups()] if match else []


def measure(cgroups: Path = Path("/sys/fs/cgroup")) -> dict[str, int]:
    memory = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        *_numbers(cgroups, "memory.max"),
        *_numbers(cgroups, "memory/memory.stat", r"^hierarchical_memory_limit (\d+)$"),
    ]
    cpus = len(os.sched_getaffinity(0))
    quota = _numbers(cgroups, "cpu.max", r"^(\d+) (\d+)$") or [
        *_numbers(cgroups, "cpu/cpu.cfs_quota_us"),
        *_numbers(cgroups, "cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2:
        cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return {"cpus": cpus, "memory": min(memory), "disk": shutil.disk_usage("/").free}


if __name__ == "__main__":
    print(json.dumps(measure()))

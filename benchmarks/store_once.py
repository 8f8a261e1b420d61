"""Stores a folder as a step's output, as a build does, and prints its own peak memory in bytes."""

import re
import sys
import uuid
from pathlib import Path

from kiln.host.environment import open_stores
from kiln.store.protocol import Entry, Record


def main(output: Path, store: str) -> None:
    record = Record(step="large", builder="bake", seconds=0, inputs={}).of(output)
    open_stores(store).put(uuid.uuid4().hex * 2, Entry(record, output), output.parent, print)
    # getrusage would count the parent's memory at the time of the fork.
    (peak,) = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    print(int(peak) * 1024)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

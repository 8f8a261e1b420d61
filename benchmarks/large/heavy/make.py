"""Writes a wheel of 2 GB in 12,000 files.

A sixth of the files are modules, twenty are libraries, and the rest are headers. A quarter of each
library is noise, so the wheel has about a quarter of the size.
"""

import hashlib
import sys
import zipfile
from pathlib import Path

files, info = 12_000, "heavy-1.0.dist-info"
with zipfile.ZipFile(Path(sys.argv[1], "heavy-1.0-py3-none-any.whl"), "w") as wheel:

    def add(name: str, content: str | bytes) -> None:
        wheel.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)

    add("heavy/__init__.py", f"FILES = {files}\n")
    for index in range(1, files):
        noise = hashlib.shake_128(str(index).encode())
        if index % 600 == 1:
            add(f"heavy/lib/part_{index}.bin", noise.digest(24_000_000) + bytes(72_000_000))
        else:
            suffix, words = "py" if index % 6 == 0 else "h", noise.hexdigest(1000)
            lines = (f"value_{words[at : at + 8]} = {at} + 1 * 2 * 3\n" for at in range(0, 2000, 8))
            add(f"heavy/part_{index // 100}/file_{index}.{suffix}", "".join(lines))
    add(f"{info}/METADATA", "Metadata-Version: 2.1\nName: heavy\nVersion: 1.0\n")
    add(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    add(f"{info}/RECORD", "".join(f"{name},,\n" for name in [*wheel.namelist(), f"{info}/RECORD"]))

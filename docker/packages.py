"""Installs each line of /in/source/requirements.txt into a root of its own, with the image's pip.

Line N becomes /out/N.zip, which has the same bytes on every run. /out/replaced.json lists the lines
whose package the virtual environment has in another version.
"""

import csv
import json
import multiprocessing
import os
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import bytecode
from masking import Mask, secrets_of

WORK, OUT = Path("/packages"), Path("/out")
# Most of an install waits for the network.
AT_ONCE = 6


def present(line: str) -> tuple[bool, bool]:
    """Whether pip would leave the line out, and whether it would first remove another version."""
    parse = import_module("pip._vendor.packaging.requirements").Requirement
    wanted = parse(line.partition(" --hash=")[0])
    if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
        return True, False
    for found in metadata.distributions(name=wanted.name):
        with suppress(ValueError):
            if wanted.specifier.contains(found.version, prereleases=True):
                return True, False
        return False, str(found.locate_file("")).startswith(f"{sys.prefix}/")
    return False, False


def install(job: tuple[int, str]) -> tuple[int, bytes]:
    """Runs pip in this process, which is forked for one line. Returns its exit code and output."""
    number, line = job
    listed, log = WORK / f"{number}.txt", WORK / f"{number}.log"
    listed.write_text(line, encoding="utf-8")
    with log.open("wb") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    options = ["--no-deps", "--require-hashes", "--ignore-installed", "--no-compile"]
    options += ["--no-warn-script-location", f"--root={WORK / str(number)}"]
    pip = import_module("pip._internal.cli.main").main
    try:
        code = pip(["install", *options, f"--requirement={listed}"])
    except SystemExit:
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    return code, log.read_bytes()


def files_in(root: Path, pattern: str = "*") -> list[str]:
    return sorted(str(path.relative_to(root)) for path in root.rglob(pattern) if path.is_file())


def record_bytecode(root: Path) -> None:
    """Lists the bytecode in RECORD, as pip lists its own."""
    for record in root.glob(f"{sys.prefix[1:]}/lib*/*/site-packages/*.dist-info/RECORD"):
        site = record.parent.parent
        with record.open(newline="", encoding="utf-8") as stream:
            rows = {row[0]: row for row in csv.reader(stream)}
        for name in files_in(root, f"*.{sys.implementation.cache_tag}.pyc"):
            path = os.path.relpath(root / name, site)
            rows[path] = [path, "", ""]
        with record.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows(sorted(rows.values()))


def pack(root: Path) -> None:
    record_bytecode(root)
    with zipfile.ZipFile(OUT / f"{root.name}.zip", "w", strict_timestamps=False) as archive:
        for name in files_in(root):
            archive.write(root / name, name)
    # The builder caches all that the container holds at its end.
    shutil.rmtree(root)


def main() -> None:
    lines = Path("/in/source/requirements.txt").read_text(encoding="utf-8").splitlines()
    roots, found = [WORK / str(n) for n in range(len(lines))], list(map(present, lines))
    for folder in (OUT, *roots):
        folder.mkdir(parents=True, exist_ok=True)
    (OUT / "replaced.json").write_text(json.dumps([n for n, each in enumerate(found) if each[1]]))
    # pip takes longer to start than to install a small package, so each fork finds it loaded.
    for module in ("commands.install", "network.session", "resolution.resolvelib.resolver"):
        with suppress(ImportError):
            import_module(f"pip._internal.{module}")
    mask = Mask(secrets_of(os.environ))
    jobs = [(number, line) for number, line in enumerate(lines) if not found[number][0]]
    with multiprocessing.get_context("fork").Pool(AT_ONCE, maxtasksperchild=1) as forks:
        for code, output in forks.imap_unordered(install, jobs):
            os.write(1, mask(output))
            if code:
                sys.exit(code)
    with ThreadPoolExecutor(bytecode.processes()) as pool:
        batches = [(b, root) for root in roots for b in bytecode.batches(files_in(root, "*.py"))]
        list(pool.map(lambda each: bytecode.compile_apart(*each), batches))
        list(pool.map(pack, roots))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()

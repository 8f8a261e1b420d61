"""Runs ninja or make in a base or runtime image: build_tool.py NAME ARGUMENT...

Both tools build again only if an input is newer than its output. The files of a reproducible image
cannot be newer than what an earlier image left on a volume. So this script notes beside each build
on a volume which image made it, and has the tool build again when the image is another one.
"""

import fcntl
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import IO

# Every file that kiln packs is dated before 1998, by a hash of its layer's content.
PACKED_BEFORE = 883612800
# Each layer without a wheel has a file here. The system image's has the time of its build.
MARKS = Path("/var/lib/kiln")
# The short options that take a value, and the options with which a tool builds nothing.
WITH_VALUE = {"ninja": "Cdfjkltw", "make": "CEfIjloOW"}
IDLE = {
    "ninja": r"-[hnt]|--(help|version)",
    "make": r"-[hnqtv]|--(dry-run|help|just-print|question|recon|touch|version)",
}
LONG = {"--directory": "-C", "--file": "-f", "--makefile": "-f"}


def main(tool: str, arguments: list[str]) -> None:
    real = f"/opt/venv/libexec/{tool}"
    try:
        if (code := prepare(tool, real, arguments)) is not None:
            sys.exit(code)
    except OSError as error:
        print(f"{tool}: warning: an earlier image's outputs may be kept: {error}", file=sys.stderr)
    # Python ignores these signals, and the tool would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(real, [real, *arguments])


def prepare(tool: str, real: str, arguments: list[str]) -> int | None:
    """Deals with another image's outputs. Returns an exit code if that has run the whole build."""
    given = list(options(tool, arguments))
    folders = [value for name, value in given if name == "-C"]
    folder = Path.cwd().joinpath(*(folders[-1:] if tool == "ninja" else folders))
    file = folder / dict(given).get("-f", "build.ninja" if tool == "ninja" else "Makefile")
    is_idle = any(re.fullmatch(IDLE[tool], name) for name, _ in given)
    # Forcing a tree that autoconf has configured would run autoconf again.
    is_left = is_idle or (tool == "make" and (folder / "config.status").exists())
    if is_left or not (note := open_note(tool, folder, file, arguments)):
        return None
    with note:
        if tool == "make":
            return force_if_stale(note, real, arguments)
        clean_if_stale(note, [real, "-C", str(folder), "-f", str(file), "-t", "clean"])
    return None


def options(tool: str, arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Each option and its value, with the long names of -C and -f shortened."""
    words, letters = iter(arguments), WITH_VALUE[tool]
    for word in words:
        name, _, value = word.partition("=")
        if word.startswith("--"):
            yield (LONG[name], value or next(words, "")) if name in LONG else (name, value)
        elif found := re.fullmatch(f"-([^{letters}]*)(.?)(.*)", word, re.DOTALL):
            yield from ((f"-{flag}", "") for flag in found[1])
            if found[2]:
                yield f"-{found[2]}", found[3] or (next(words, "") if found[2] in "Cf" else "")


def open_note(tool: str, folder: Path, file: Path, arguments: list[str]) -> IO[str] | None:
    """The note of a build that outlasts the container, or None for any other build."""
    places = [folder, file.parent]
    if tool == "make" and file.is_file() and file.stat().st_mtime < PACKED_BEFORE:
        # The image's own makefile writes to a place that an argument names, or to the user's cache.
        named = [Path(path) for each in arguments if (path := each.rpartition("=")[2])[:1] == "/"]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or f"{os.environ.get('HOME')}/.cache")
        places += [each for path in (*named, cache) for each in (path, path.parent)]
    name = sha256(os.fsencode(f"{tool} {folder} {file}")).hexdigest()[:12]
    for place in places:
        try:
            if mount_of(place) != mount_of(Path("/")):
                return (place / f".kiln-image-{name}").open("a+", encoding="ascii")
        except OSError:
            continue
    return None


def mount_of(folder: Path) -> object:
    """A folder's device and mount. A volume may be on the device that holds the image."""
    opened = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        about = Path(f"/proc/self/fdinfo/{opened}").read_text(encoding="ascii")
        return os.fstat(opened).st_dev, re.findall(r"mnt_id:.*", about)
    finally:
        os.close(opened)


def clean_if_stale(note: IO[str], clean: list[str]) -> None:
    image = this_image()
    if read(note).get("image") != image and run(clean, quietly=True) == 0:
        write(note, image, None)


def force_if_stale(note: IO[str], real: str, arguments: list[str]) -> int | None:
    """Runs make with -B, once for each set of goals after an upgrade. Returns its exit code."""
    image, noted = this_image(), read(note)
    goals = [each for each in arguments if not re.fullmatch(r"-[jl].*|--jobs.*|\d+", each)]
    # None says that no other image has built here.
    done = noted.get("done") if noted.get("image") == image else [] if noted else None
    if noted and not (isinstance(done, list) and goals not in done):
        return None
    # A recipe may run make here again, which must not wait for this lock.
    lock(note, fcntl.LOCK_UN)
    if (code := run([real, "--always-make", *arguments])) == 0:
        lock(note, fcntl.LOCK_EX)
        write(note, image, [*done, goals] if isinstance(done, list) else None)
    return code


def this_image() -> str:
    files = (*MARKS.glob("*"), *Path("/opt/venv/lib").glob("python*/site-packages/*-info/RECORD"))
    times = sorted((file, int(file.stat().st_mtime)) for file in files)
    # What pip has added since has real times, which both tools understand.
    own = [f"{file} {time}" for file, time in times if file.parent == MARKS or time < PACKED_BEFORE]
    return sha256(os.fsencode("\n".join(own))).hexdigest()


def read(note: IO[str]) -> dict[str, object]:
    """Locks the note, and reads it. A new one is empty."""
    lock(note, fcntl.LOCK_EX)
    note.seek(0)
    try:
        return dict(json.load(note))
    except (ValueError, TypeError):
        return {}


def write(note: IO[str], image: str, done: list[list[str]] | None) -> None:
    note.truncate(0)
    json.dump({"image": image, "done": done}, note)
    note.flush()


def lock(note: IO[str], operation: int) -> None:
    # Some network file systems have no locks.
    try:  # noqa: SIM105 (contextlib would slow every run)
        fcntl.flock(note, operation)
    except OSError:
        pass


def run(command: list[str], *, quietly: bool = False) -> int:
    import subprocess

    output = subprocess.DEVNULL if quietly else None
    # make's job server passes open files to the makes that it starts.
    code = subprocess.call(command, stdout=output, stderr=output, close_fds=False)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

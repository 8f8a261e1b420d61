"""Makes a project's sdist with its own back end, and proves it by building a wheel from it."""

import gzip
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from email.parser import BytesHeaderParser
from pathlib import Path

import tracked_files
from console import Console, StepError
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from project import Kind

# Calls the back end to build an sdist or a wheel into a folder, and returns the file.
BackEnd = Callable[[Kind, Path], Path]

# These tell a build its version. Whoever installs the sdist has neither.
_VERSION_VARIABLES = ("KILN_VERSION", "SETUPTOOLS_SCM_PRETEND_VERSION")
# The files in which a version is only metadata, so that changing it changes no installed code.
_DECLARATIONS = ("pyproject.toml", "setup.cfg", "setup.py")
_DECLARED = re.compile(rb"""(?<![\w.-])(version["']?\s*[=:]\s*["']?)([\w.!+-]+)""")


def build(console: Console, root: Path, source: Path, out: Path, back_end: BackEnd) -> None:
    """`source` is the project's folder in `root`, which is replaced by the sdist's files."""
    with tempfile.TemporaryDirectory() as folder:
        # After a kill for memory this runs again, and the sdist is already made.
        if not any(out.iterdir()):
            _repack(_made(console, root, source, Path(folder), back_end), out)
        (sdist,) = out.iterdir()
        console.say(f"building a wheel from {sdist.name}")
        # At the same paths as the project's own build, its compiles hit the cache.
        shutil.rmtree(root)
        source.parent.mkdir(parents=True, exist_ok=True)
        shutil.unpack_archive(sdist, folder)
        shutil.move(Path(folder, sdist.name.removesuffix(".tar.gz")), source)
        tracked_files.withdraw()
        for name in _VERSION_VARIABLES:
            os.environ.pop(name, None)
        try:
            wheel = back_end("wheel", Path(folder))
        except StepError as error:
            if error.kind == "missing_requirements":
                raise
            raise StepError(f"no wheel can be built from {sdist.name}: {error}") from error
    version = Version(sdist.name.removesuffix(".tar.gz").rpartition("-")[2])
    if (built := Version(wheel.name.split("-")[1])) != version:
        raise StepError(
            f"{sdist.name} builds a wheel of version {built}, which pip would refuse: "
            "have the project read its version from PKG-INFO where that file exists"
        )


def _made(console: Console, root: Path, source: Path, folder: Path, back_end: BackEnd) -> Path:
    """The back end's sdist, with the release's version."""

    def attempt() -> tuple[Path, Version]:
        _commit_for_meson(console, root, source)
        made = back_end("sdist", folder)
        return made, _release_of(made)[1]

    made, own = attempt()
    wanted = Version(os.environ.get("KILN_VERSION") or own.public)
    if own != wanted and _declare(console, source, own, wanted):
        made, own = attempt()
    if own != wanted:
        raise StepError(
            f"the project gives its sdist the version {own}, and the release is {wanted}: "
            "correct the project's version, or have it take that from git's tags"
        )
    return made


def _commit_for_meson(console: Console, root: Path, source: Path) -> None:
    """Meson packs the files of a git commit, and a source comes without .git."""
    settings = source / "pyproject.toml"
    if settings.is_file() and re.search(rb"build-backend\W+mesonpy", settings.read_bytes()):
        git = ["git", "-C", str(root), "-c", "user.name=kiln", "-c", "user.email=kiln@localhost"]
        for words in ("init --quiet", "add --all --force", "commit --quiet --message=sdist"):
            console.run([*git, *words.split()])


def _declare(console: Console, source: Path, own: Version, wanted: Version) -> bool:
    """Replace the version that the project declares. Returns whether there is one to replace."""
    for file in filter(Path.is_file, (source / name for name in _DECLARATIONS)):
        text = file.read_bytes()
        # A dependency's table can have the same number, and then nobody can tell them apart.
        found = [each for each in _DECLARED.finditer(text) if _is(each[2].decode(), own)]
        if len(found) == 1:
            start, end = found[0].span(2)
            file.write_bytes(text[:start] + str(wanted).encode() + text[end:])
            console.say(f"{file.name} now has the version {wanted}, in place of {own}")
            return True
    return False


def _is(text: str, version: Version) -> bool:
    try:
        return Version(text) == version
    except InvalidVersion:
        return False


def _release_of(sdist: Path) -> tuple[str, Version]:
    """An sdist's normalised name, and its version."""
    with tarfile.open(sdist) as archive:
        found = [m for m in archive if re.fullmatch(r"[^/]+/PKG-INFO", m.name)]
        if len(found) != 1 or not (stream := archive.extractfile(found[0])):
            raise StepError(f"{sdist.name} is not an sdist: it needs one PKG-INFO at its top")
        headers = BytesHeaderParser().parsebytes(stream.read())
    try:
        return canonicalize_name(str(headers["Name"])), Version(str(headers["Version"]))
    except InvalidVersion as error:
        raise StepError(f"{sdist.name} is not an sdist: {error}") from None


def _repack(made: Path, out: Path) -> None:
    """Write it under the name that PyPI demands, with a fixed order, times, owner and modes."""
    name, version = _release_of(made)
    top = f"{name.replace('-', '_')}-{version}"
    with (
        tarfile.open(made) as original,
        gzip.GzipFile(out / f"{top}.tar.gz", "wb", mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT) as archive,
    ):
        for member in sorted(original, key=lambda member: member.name):
            entry = tarfile.TarInfo(f"{top}/{member.name.partition('/')[2]}".rstrip("/"))
            entry.mtime = int(os.environ["SOURCE_DATE_EPOCH"])
            entry.mode = 0o755 if member.mode & 0o100 or member.isdir() else 0o644
            if member.isdir() or member.issym():
                entry.type, entry.linkname = member.type, member.linkname
                archive.addfile(entry)
            # A hard link becomes a file of its own.
            elif stream := original.extractfile(member):
                entry.size = stream.seek(0, os.SEEK_END)
                stream.seek(0)
                archive.addfile(entry, stream)

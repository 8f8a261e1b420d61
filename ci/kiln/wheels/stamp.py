"""Gives a wheel its version, its pins and its measured tag.

Plain Bake runs this file in the toolchain, so all that it imports must work with Python 3.10 and
`packaging` alone, beside the packages that it is given.
"""

import json
import re
import shutil
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import ZipFile

from packaging.version import Version

from kiln.binaries import library
from kiln.binaries.library import Library
from kiln.errors import KilnError
from kiln.wheels import metadata, pins, tags
from kiln.wheels.pins import Pinner
from kiln.wheels.rewrite import add_kernels, holds, rewrite

if TYPE_CHECKING:
    from kiln.wheels.repair import Linked, Needs

# What the engine's build is told in place of the numbers of its version. See also docker/reads.py.
_RELEASE, _DEV = ("730194658", "582047391", "619472853"), "407285916"
_TUPLE = re.compile(rf"\({', '.join(_RELEASE)}((?:, '\w+')*), 'dev{_DEV}'\)".encode())
_LARGEST_VERSION_FILE = 1 << 20


@dataclass(frozen=True)
class Stamp:
    """The settings that decide a wheel's version, pins, copies and tag."""

    is_engine: bool
    # Replaces the project's own version. For the engine only.
    version: str | None
    # The variant's part of a version. The default variant's engine has none.
    local: str
    machine: str
    external_libraries: Sequence[str]
    # The toolchain's Python, such as 3.12. Without it, the Python and ABI tags stay the project's.
    python: str = ""
    # For the engine only.
    elsewhere: pins.OtherPlatformPins = field(default_factory=dict)
    # Those of `external_libraries` that are the toolchain's.
    toolchain_libraries: Sequence[str] = ()
    # Whether the wheel gets copies of libraries. One that only the image gets has no use for them.
    repairs: bool = True

    @property
    def of_content(self) -> "Stamp":
        """This stamp without the settings that only decide the copies and the platform tag."""
        return replace(self, external_libraries=(), toolchain_libraries=(), repairs=True)

    def needs(
        self,
        libraries: Sequence[Library],
        linked: Sequence["Linked"],
        requires: Sequence[str],
        pinned: Collection[str],
    ) -> "Needs":
        # Planning imports this file, and has no use for the repair.
        from kiln.wheels.repair import Needs

        patterns = self.external_libraries, self.toolchain_libraries
        target = tags.Target.of(self.python or f"3.{sys.version_info.minor}", self.machine)
        return Needs(libraries, linked, target, requires, pinned, *patterns)


def stamp(
    wheel: Path,
    libraries: Sequence[Library],
    spec: Stamp,
    key: str,
    pinned: Mapping[str, Version],
    provided: Collection[str],
    folder: Path,
    warn: Callable[[str], None],
    hashes: dict[str, str] | None = None,
) -> Path:
    """Write the stamped wheel to `folder`, and note its hash in `hashes` under its name.

    `pinned` has the versions of the wheels that its requirements may name. `provided` has the
    libraries that its users are sure to have, beyond those of manylinux.
    """
    about = metadata.read(wheel)
    with ZipFile(wheel) as archive:
        description = archive.read(f"{about.folder}/WHEEL").decode()
    version = _version(about.version, spec, key)

    pinner = Pinner(pinned, warn, public=spec.is_engine and not spec.local)
    requires = [pinner.pin(text) or text for text in about.requires]
    if spec.is_engine:
        # A marker could leave a platform without the wheel that the engine was built with.
        requires += [pin for pin in pinner.all() if pin not in map(_without_extras, requires)]
        requires = pins.spread(requires, pinned, spec.machine, spec.elsewhere, public=pinner.public)

    name, _, *build, pythons, abis, platform = wheel.stem.split("-")
    fields = {}
    if platform != "any" or any(each.machine == spec.machine for each in libraries):
        platform, problem = tags.measure_platform_tag(
            libraries, spec.machine, spec.external_libraries, provided
        )
        if problem:
            warn(f"its tag is {platform}, which an index may refuse: {problem}")
        if spec.python:
            own = [each for each in libraries if each.machine == spec.machine]
            pythons, abis, problem = tags.measure_python_tags(own, pythons, abis, spec.python)
            if problem:
                warn(f"its tag is {pythons}-{abis}: {problem}")
        triples = [f"{py}-{abi}-{platform}" for py in pythons.split(".") for abi in abis.split(".")]
        fields = {"Tag": triples, "Root-Is-Purelib": ["false"]}

    replaced = {
        f"{about.folder}/WHEEL": metadata.with_fields(description, fields),
        f"{about.folder}/METADATA": metadata.with_fields(
            about.text, {"Version": [version], "Requires-Dist": requires}
        ),
    }
    old = about.folder.removesuffix(".dist-info")
    renamed = {f"{old}.{kind}/": f"{name}-{version}.{kind}/" for kind in ("dist-info", "data")}
    target = folder / f"{'-'.join([name, version, *build, pythons, abis, platform])}.whl"
    # These few small files stay uncompressed, so that no zlib has a say in the bytes.
    sha256 = rewrite(wheel, replaced, target, renamed, compress=False)
    if hashes is not None:
        hashes[target.name] = sha256
    return target


def version_placeholder(version: str) -> str | None:
    """What a build is told in place of a version, so that its raw wheel serves later commits too.

    A part such as rc1 stays, as the releases of setuptools-scm differ in what they write for it.
    """
    real = Version(version)
    middle = re.sub(r"\.dev\d+$", "", version.removeprefix(real.base_version))
    return None if real.epoch else f"{'.'.join(_RELEASE)}{middle}.dev{_DEV}"


def version_files(raw_wheel: Path, version: str) -> list[str] | None:
    """The members that state the version's placeholder, or None if one cannot be given `version`.

    That is so for a binary, for a file's name, and for a text that has only a part of it.
    """
    numbers, found = [number.encode() for number in (*_RELEASE, _DEV)], []
    with ZipFile(raw_wheel) as archive:
        for member in archive.infolist()[:-1]:
            name = member.filename
            below = re.sub(r"^[^/]+\.(dist-info|data)/", "", name)
            if any(number in below.encode() for number in numbers):
                return None
            if holds(archive, name, numbers):
                if member.file_size > _LARGEST_VERSION_FILE:
                    return None
                text = with_version(archive.read(name), version)
                if b"\0" in text or any(number in text for number in numbers):
                    return None
                found.append(name)
    return found


def with_version(text: bytes, version: str) -> bytes:
    """A text in which `version` replaces its placeholder, as a string and as a tuple."""
    real = Version(version)

    def as_tuple(found: re.Match[bytes]) -> bytes:
        dev = [] if real.dev is None else [f"dev{real.dev}"]
        return repr((*real.release, *re.findall(r"\w+", found[1].decode()), *dev)).encode()

    placeholder = version_placeholder(version)
    assert placeholder is not None
    return _TUPLE.sub(as_tuple, text.replace(placeholder.encode(), version.encode()))


def version_scheme() -> list[str]:
    """Examples of the versions that kiln gives, so that a key changes when the scheme does."""
    specs = [Stamp(False, None, "gpu", "", ()), Stamp(True, "2.0", "gpu", "", ())]
    specs.append(Stamp(True, None, "", "", ()))
    return [_version(Version("1.0+own"), spec, "0123456789abcdef" * 4) for spec in specs]


def _without_extras(requirement: str) -> str:
    return re.sub(r"\[.*?\]", "", requirement)


def _version(own: Version, spec: Stamp, key: str) -> str:
    if spec.is_engine:
        public = spec.version or own.public
        return str(Version(f"{public}+{spec.local}" if spec.local else public))
    # Vendors' indices have +cu130 and +cpu too, so the step's key makes the version ours.
    parts = [own.local, spec.local, f"k{key[:8]}"]
    return str(Version(f"{own.public}+{'.'.join(filter(None, parts))}"))


def _main(job: Path, built: Path, needs: Path, out: Path) -> None:
    from kiln.wheels import linking, repair

    (wheel,) = built.glob("wheels/*.whl")
    pinned, work = sorted(needs.glob("*/wheels/*.whl")), out.parent / "work"
    held = {name for each in pinned for name in tags.names_of(library.of_wheel(each, gpu=False))}
    fields, key = json.loads(job.read_bytes())
    spec, linked = Stamp(**fields), []
    for output in filter(Path.is_dir, (built, needs / "kernels")):
        linked += json.loads((output / "report.json").read_bytes())["linked"]
        repair.add_kept(output, work)
    if (files := needs / "kernels" / "files").is_dir():
        wheel, _ = add_kernels(wheel, files, spec.machine, work / "with-kernels")
    libraries = linking.of_built_wheel(wheel, gpu=False)
    wanted = spec.needs(libraries, linked, metadata.read(wheel).requires, held)
    if spec.repairs and wanted.patches:
        patchelf = next(job.parent.glob("patchelf"), None)
        wheel = repair.repair(wheel, wanted, work, patchelf, work / "repaired")
        libraries = linking.of_built_wheel(wheel, gpu=False)
    versions = metadata.versions_of(map(metadata.read, pinned))
    provided = replace(wanted, libraries=libraries).provided
    stamp(wheel, libraries, spec, key, versions, provided, out, print)
    shutil.rmtree(work, ignore_errors=True)


if __name__ == "__main__":
    try:
        _main(*map(Path, sys.argv[1:]))
    except KilnError as error:
        sys.exit(f"error: {error}")

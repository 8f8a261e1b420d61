"""Chooses the versions and files of Python packages for one target, as pip would there.

uv resolves the versions, as it can do so for another platform and can keep earlier pins. Each new
pin is then held to pip's own rules for a file, where uv's differ. If no file passes them, uv runs
again without that version.
"""

import html
import math
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version
from pypi_simple import DistributionPackage

from kiln import process
from kiln.binaries.elf import printable
from kiln.errors import InputError, ServiceError
from kiln.sources import declared, timeouts
from kiln.sources.index import CHECK_MIRROR, Index, by_name, find_uv, version_of
from kiln.sources.kinds import LockQuery
from kiln.wheels.tags import NEWEST_GLIBC, PLATFORMS, Target

# The minor versions of glibc that uv has a platform for.
_UV_GLIBCS = (17, 28, *range(31, NEWEST_GLIBC + 1))
# These would give uv other packages than pip finds in a container, or other rules.
_UV_VARIABLES = [
    f"UV_{name}"
    for name in ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "TORCH_BACKEND", "PRERELEASE")
]
_CONNECTIONS = 8
_INDEX_VARIABLES = {declared.INDEX: "PIP_INDEX_URL", declared.EXTRA_INDEX: "PIP_EXTRA_INDEX_URL"}

Say = Callable[[str], None]


def choose_wheel(index: Index, query: LockQuery, say: Say) -> dict[str, str]:
    """Returns the name and hash of the wheel of a release that pip would take."""
    target, release = Target.parse(query.target), query.key.partition(" ")[0]
    files = index.release_files(release, "wheel")
    while best := _best_file(files, target):
        if not _unlisted_limit(index, best, target):
            _warn_if_yanked(best, say)
            return {best.filename: index.sha256_of(best)}
        files = [file for file in files if file.version != best.version]
    raise InputError(
        f"{release} has no wheel for {_describe(target)}",
        "Choose another version, or build it from an sdist or git source.",
    )


def choose_sdist(index: Index, query: LockQuery, say: Say) -> dict[str, str]:
    """Returns the name and hash of a source release. A yanked file is the last choice."""
    files = index.release_files(query.key.partition(" ")[0], "sdist")
    best = min(reversed(files), key=lambda file: (file.is_yanked, file.filename))
    _warn_if_yanked(best, say)
    return {best.filename: index.sha256_of(best)}


def resolve_packages(index: Index, query: LockQuery, say: Say) -> dict[str, list[str]]:
    """Pins requirements and their dependencies, as NAME==VERSION -> the hashes of its wheels.

    A package that is `provided` is left out, with all that only it would bring.
    """
    _require_indexes(index, query.options)
    for requirement in map(Requirement, query.arguments[1:]):
        if requirement.url:
            raise InputError(
                f"the project asks for {requirement.name} by URL",
                "Make that a component, or list it in `without`.",
            )
    return _Resolution(index, query, Target.parse(query.target), say).pins()


@dataclass
class _Resolution:
    index: Index
    query: LockQuery
    target: Target
    say: Say
    # The versions that uv chose and pip would not install: a constraint against each, and why.
    excluded: dict[str, str] = field(default_factory=dict)
    # Whether uv ignores wheels' tags, as it must for a glibc that is newer than any it knows.
    is_universal: bool = False
    # The yanked releases that a dependency requires exactly. uv takes one only if it is told to.
    yanked: set[str] = field(default_factory=set)
    # Links to newer wheels that fit. uv judges a version by one index, and may have missed them.
    links: set[str] = field(default_factory=set)

    def pins(self) -> dict[str, list[str]]:
        while True:
            excluded, seen = dict(self.excluded), (len(self.links), self.is_universal)
            versions = self._versions()
            with self.index.session(), ThreadPoolExecutor(_CONNECTIONS) as pool:
                hashes = list(pool.map(self._hashes, versions, versions.values()))
            if seen != (len(self.links), self.is_universal):
                # uv chose without seeing all, and `!=1.0` would hide a 1.0+cpu that it missed.
                self.excluded = excluded
            elif excluded.keys() == self.excluded.keys():
                return dict(zip(map("==".join, versions.items()), hashes, strict=True))

    def _versions(self) -> dict[str, str]:
        """uv keeps a pin at the cost of whatever it decides later, so an update must come first."""
        wanted, earlier = self.query.arguments[1:], self.query.preferred
        versions, dependents = self._run_uv(wanted, ())
        if not (moving := [name for name in self.query.updated if name in versions]):
            return versions
        # No pin goes back to make room, and no dependency pushes the package that asks for it.
        direct = {Requirement(text).name for text in wanted}
        limits = [
            f"{parent}{'>=' if name in direct else '=='}{Version(versions[parent]).public}"
            for name in moving
            for parent in dependents[name]
            if parent in earlier and parent in versions
        ]
        return self._run_uv([*moving, *wanted], limits)[0]

    def _run_uv(
        self, wanted: Sequence[str], limits: Sequence[str]
    ) -> tuple[dict[str, str], dict[str, list[str]]]:
        """Returns each package's version, and the packages that require it."""
        query = self.query
        files = {
            "constraints": [*query.bounds, *limits, *self.excluded, *self.yanked],
            "overrides": [f"{name}; sys_platform == 'never'" for name in query.provided],
            # uv prefers the versions that its output file already has.
            "output-file": [f"{name}=={version}" for name, (version, _) in query.preferred.items()],
        }
        with self.index.variables() as env, tempfile.TemporaryDirectory() as work:
            command = self._command()
            for option, lines in files.items():
                if lines or option == "output-file":
                    Path(work, f"{option}.txt").write_text("\n".join(lines), encoding="utf-8")
                    command.append(f"--{option}={option}.txt")
            if self.links:
                Path(work, "links.html").write_text("\n".join(sorted(self.links)), encoding="utf-8")
                command.append(f"--find-links={Path(work, 'links.html').as_uri()}")
            # uv makes four tries, which share the timeout.
            env["UV_HTTP_TIMEOUT"] = str(math.ceil(timeouts.SILENCE_SECONDS / 4))
            # Unwrapped, a reason is one line whatever the terminal's width, and is quoted whole.
            env |= {"UV_HTTP_RETRIES": "3", "UV_NO_WRAP": "1"}
            with timeouts.waiting_for(str(self.index)):
                result = process.run(
                    command,
                    env=env,
                    cwd=Path(work),
                    stdin="\n".join(wanted),
                    timeout=timeouts.TOTAL_SECONDS,
                )
            output = Path(work, "output-file.txt").read_text(encoding="utf-8")
        if not result.ok:
            if not self.is_universal and self._is_beyond_uv(result.errors):
                self.is_universal = True
                return self._run_uv(wanted, limits)
            said = " ".join(result.errors.split())
            yanked = {*re.findall(r"(\S+==\S+) was yanked", said)} - self.yanked
            if exact := {e for e in yanked if re.search(rf"depends? on {re.escape(e)}[ ,]", said)}:
                self.yanked |= exact
                return self._run_uv(wanted, limits)
            raise self._failure(result)
        versions, dependents = {}, {}
        for line, _, parents in (line.partition("# via") for line in output.splitlines()):
            if line.strip() and line[0] != "#" and self.target.needs(pin := Requirement(line)):
                versions[pin.name] = str(pin.specifier).removeprefix("==")
                dependents[pin.name] = parents.replace(",", " ").split()
        return versions, dependents

    def _command(self) -> list[str]:
        target, query = self.target, self.query
        command = ["env", *(word for name in _UV_VARIABLES for word in ("-u", name))]
        command += ["-u", "UV_INDEX"] * (len(self.index.urls) == 1)
        command += [find_uv(), "pip", "compile", "-", "--no-config", "--quiet", "--no-header"]
        command += ["--annotation-style=line", "--no-python-downloads", "--python", sys.executable]
        # Reading the metadata of a source release would run its code outside a container.
        command += ["--only-binary=:all:", "--resolution=highest"]
        # As in pip, no index has priority over another.
        command += ["--index-strategy=unsafe-best-match"]
        command += ["--prerelease=allow"] * bool(declared.values(query.options, declared.PRE))
        command += [f"--no-emit-package={name}" for name in query.provided]
        # uv's cache may hold an index's page for minutes.
        command += [f"--refresh-package={name}" for name in query.updated]
        command += ["--refresh"] * query.is_renewed
        glibc = next((n for n in _UV_GLIBCS if n >= (target.glibc or math.inf)), NEWEST_GLIBC)
        platform = f"--python-platform={target.machine}-manylinux_2_{glibc}"
        python = f"--python-version={target.full_python}"
        return [*command, python, "--universal" if self.is_universal else platform]

    def _is_beyond_uv(self, text: str) -> bool:
        """Whether the text has a tag that the target takes, and that uv has no platform for."""
        found = re.findall(rf"manylinux_2_(\d+)_{self.target.machine}", text)
        return any(NEWEST_GLIBC < int(minor) <= (self.target.glibc or 0) for minor in found)

    def _failure(self, result: process.Result) -> Exception:
        if result.code == 124:
            return timeouts.NoAnswerError(str(self.index), timeouts.TOTAL_SECONDS)
        if re.search("timed out|network timeout", result.errors):
            return timeouts.NoAnswerError(str(self.index), timeouts.SILENCE_SECONDS)
        wanted = ", ".join(self.query.arguments[1:])
        if "No solution" not in result.errors:
            return ServiceError(f"{wanted} cannot be resolved: {result.complaint}", CHECK_MIRROR)
        reasons = "".join(f"\n    {why}" for why in dict.fromkeys(self.excluded.values()))
        cause = f"{wanted} cannot be resolved for {_describe(self.target)}"
        return InputError(
            f"{cause}: {result.complaint}{reasons}",
            self._as_component(result.errors)
            or "Correct these requirements. Each package must have a wheel. If the stack builds "
            "one of them, name it in that component's `provides`.",
        )

    def _as_component(self, said: str) -> str | None:
        """Returns the lines of a stack that build a package which has only a source release."""
        if not (lacking := re.search(r"Wheels are required for `([\w.-]+)`", said)):
            return None
        name, files = lacking[1], self.index.cached_project(lacking[1])
        sdists = (file for file in files if file.package_type == "sdist" and not file.is_yanked)
        versions = {*filter(None, (version_of(file.version) for file in sdists))}
        for asked in map(Requirement, (*self.query.arguments[1:], *self.query.bounds)):
            versions = {*asked.specifier.filter(versions)} if asked.name == name else versions
        if not versions:
            return None
        return (
            f"{name} has a source release, which the stack can build. Add it, with its own "
            "dependencies in `runtime.python_packages`, and name it in the `needs` of each step "
            "that builds with it:\n"
            f"    components: {{{name}: {{source: {{sdist: {name}=={max(versions)}}}}}}}"
        )

    def _hashes(self, name: str, version: str) -> list[str]:
        """Returns the hashes to pin, or excludes the version if pip takes none of its files."""
        listed = (text.split() for text in declared.values(self.query.options, declared.HASH))
        allowed = {sha256 for package, sha256 in listed if package == name}
        kept_version, kept = self.query.preferred.get(name, ("", []))
        if kept and kept_version == version and (not allowed or allowed >= {*kept}):
            return kept
        index, target = self.index, self.target
        wheels = [file for file in index.cached_project(name) if file.package_type == "wheel"]
        self._note_newer(wheels, Version(version))
        files = [file for file in wheels if version_of(file.version) == Version(version)]
        if allowed:
            files = [file for file in files if index.sha256_of(file) in allowed]
        best = _best_file(files, target)
        if best is None:
            why = f"{name} {version} has no wheel for this target"
            why += ", with a --hash that the requirements allow" if allowed else ""
            if limit := next((f.requires_python for f in files if f.requires_python), None):
                why += f" (it requires Python {limit})"
            self.excluded |= dict.fromkeys(_unfit_like(name, version, wheels, target), why)
            return []
        if best.is_yanked and not self._allows_yanked(name, version):
            self.excluded[f"{name}!={version}"] = f"{best.filename} is yanked"
            return []
        if limit := _unlisted_limit(index, best, target):
            self.excluded[f"{name}!={version}"] = f"{name} {version} requires Python {limit}"
            return []
        _warn_if_yanked(best, self.say)
        # Both machines' wheels count, so that every target gives a version the same hashes.
        linux = [replace(target, machine=machine, glibc=None) for machine in PLATFORMS.values()]
        usable = (
            file
            for file in files
            if (best.is_yanked or not file.is_yanked)
            and any(each.takes(file.filename, file.requires_python) for each in linux)
        )
        return sorted(map(index.sha256_of, by_name(usable).values()))

    def _note_newer(self, wheels: Sequence[DistributionPackage], chosen: Version) -> None:
        """Looks for newer versions that pip could take, and that uv may not have seen."""
        newer = defaultdict(list)
        for file in wheels:
            if (version := version_of(file.version)) and version > chosen and not file.is_yanked:
                newer[version].append(file)
        for best in filter(None, (_best_file(files, self.target) for files in newer.values())):
            if self._is_beyond_uv(best.filename):
                self.is_universal = True
            if len(self.index.urls) > 1:
                self.links.add(f'<a href="{html.escape(best.url)}"></a>')

    def _allows_yanked(self, name: str, version: str) -> bool:
        """A yanked file is taken only for an exact requirement, or for a pin that is kept."""
        asked = map(Requirement, (*self.query.arguments[1:], *self.query.bounds, *self.yanked))
        exact = (s for each in asked if each.name == name for s in each.specifier)
        is_exact = any(s.operator in ("==", "===") and "*" not in s.version for s in exact)
        return is_exact or self.query.preferred.get(name, ("",))[0] == version


def _unlisted_limit(index: Index, wheel: DistributionPackage, target: Target) -> str | None:
    """Returns a Requires-Python that excludes the target, and that only the wheel itself has."""
    if any(file.requires_python for file in index.cached_project(wheel.project or "")):
        return None
    limit = index.requires_python(wheel)
    return None if target.takes(wheel.filename, limit) else limit


def _best_file(files: Sequence[DistributionPackage], target: Target) -> DistributionPackage | None:
    """Sorts as pip does: not yanked, then by version, tag and build tag. A later index wins."""
    fitting = [file for file in files if target.takes(file.filename, file.requires_python)]
    return max(
        reversed(fitting),
        key=lambda f: (not f.is_yanked, Version(f.version or "0"), target.rank(f.filename)),
        default=None,
    )


def _unfit_like(
    name: str, version: str, wheels: Sequence[DistributionPackage], target: Target
) -> list[str]:
    """Returns constraints against a version, and against all others that fail in the same way.

    uv ignores an upper limit in Requires-Python, and would otherwise try them one at a time.
    """
    by_tag = [file for file in wheels if target.takes(file.filename, None)]
    usable = {version_of(f.version) for f in by_tag if target.takes(f.filename, f.requires_python)}
    # `!=1.0` would exclude 1.0+cpu too.
    public = {Version(each.public) for each in usable if each}
    unfit = {version_of(file.version) for file in by_tag} - usable - public
    return [f"{name}!={each}" for each in sorted({version, *map(str, filter(None, unfit))})]


def _require_indexes(index: Index, options: Sequence[str]) -> None:
    """A container installs from this machine's indexes, so a file can name no other."""
    for option, variable in _INDEX_VARIABLES.items():
        urls = index.urls[:1] if option == declared.INDEX else index.urls
        for digest, place in (text.split(" ", 1) for text in declared.values(options, option)):
            if digest not in map(declared.index_digest, urls):
                raise InputError(
                    f"{place} has {option}, with an index that this machine does not use",
                    f"Set {variable} to that address wherever kiln runs. Or, if your own indexes "
                    f"have its packages, add `ignored_options: {option}` to the stack.",
                )


def _warn_if_yanked(file: DistributionPackage, say: Say) -> None:
    if file.is_yanked:
        reason = f": {printable(file.yanked_reason)}" if file.yanked_reason else ""
        say(f"warning: {file.filename} is yanked{reason}")


def _describe(target: Target) -> str:
    platform = next(name for name, machine in PLATFORMS.items() if machine == target.machine)
    glibc = f" with glibc 2.{target.glibc}" if target.glibc else ""
    return f"Python {target.python} on {platform}{glibc}"

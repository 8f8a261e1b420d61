"""Uploads a release's engine wheels to PyPI, after checking that they will install from there."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from pypi_simple import PYPI_SIMPLE_ENDPOINT, DistributionPackage

from kiln import process
from kiln.errors import InputError, KilnError, ServiceError
from kiln.release.channel import require_tag
from kiln.release.index.wheel_set import Wheel, WheelSet, is_local, unsupported_systems
from kiln.settings import Settings
from kiln.sources.index import Index, version_of
from kiln.stack.fields import PLATFORMS
from kiln.wheels.tags import Target


@dataclass
class Uploaded:
    dry_run: bool
    uploaded: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    # Where the wheels will not install.
    limits: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        verb = "would upload" if self.dry_run else "uploaded"
        lines = [f"already there: {name}" for name in self.present]
        lines += [f"{verb} {name}" for name in self.uploaded]
        return "".join(f"{line}\n" for line in (*lines, *self.limits))


class Pypi:
    def __init__(self, settings: Settings, upload_url: str | None, index_url: str | None) -> None:
        """Pins are checked against PyPI itself, as a mirror may also serve private packages."""
        if upload_url and not index_url:
            # PyPI takes uploads on a host of their own.
            site = upload_url.replace("://upload.", "://").removesuffix("/")
            index_url = site.removesuffix("/legacy") + "/simple/"
        self._index = Index(settings, "pypi-upload", index_url or PYPI_SIMPLE_ENDPOINT)
        self._upload_url = upload_url
        self._files = cache(self._index.project)

    def publish(
        self, wheel_sets: Sequence[WheelSet], tags: Sequence[str], *, dry_run: bool
    ) -> Uploaded:
        if find_spec("twine") is None:
            raise KilnError("twine is not installed", "Install it beside kiln: pip install twine")
        done, due = Uploaded(dry_run), []
        for wheel, platforms in _chosen(wheel_sets, tags).items():
            self._check(wheel, platforms)
            held = next(
                (f for f in self._files(wheel.project) if f.filename == wheel.path.name), None
            )
            if held is None:
                due.append(wheel)
            elif self._index.sha256_of(held) == wheel.sha256:
                done.present.append(wheel.path.name)
            else:
                raise KilnError(
                    f"the index already has {wheel.path.name}, with other bytes",
                    "A file there never changes. Release a new version.",
                )
        if due:
            self._twine("check", *(str(wheel.path.absolute()) for wheel in due))
        for wheel in due:
            if not dry_run:
                options = ["--non-interactive", "--disable-progress-bar"]
                options += ["--repository-url", self._upload_url] if self._upload_url else []
                self._twine("upload", *options, str(wheel.path.absolute()))
            done.uploaded.append(wheel.path.name)
        done.limits = unsupported_systems([*done.present, *done.uploaded])
        return done

    def _check(self, wheel: Wheel, platforms: Sequence[str]) -> None:
        name = wheel.path.name
        if any(tag.platform.startswith("linux") for tag in parse_wheel_filename(name)[3]):
            raise InputError(
                f"PyPI takes no wheel without a manylinux tag, such as {name}",
                "Fix what the build's warning about the tag names.",
            )
        for requirement in wheel.requires:
            if requirement.url or is_local(requirement):
                raise _unmet(wheel, requirement, "anyone")
        for platform in platforms:
            targets = Target.all_on(PLATFORMS.get(platform, "x86_64"), sys.version_info.minor)
            gaps = [
                (target, [r for r in wheel.requires if not self._has(r, target)])
                for target in targets
                if target.takes(name, wheel.requires_python)
            ]
            # A wheel for any Python need not work on those that its dependencies lack.
            if gaps and all(unmet for _, unmet in gaps):
                raise _unmet(wheel, gaps[0][1][0], str(gaps[0][0]))

    def _has(self, requirement: Requirement, target: Target) -> bool:
        def meets(file: DistributionPackage) -> bool:
            version = version_of(file.version)
            return (
                version is not None
                and not (file.is_yanked or version.local)
                and requirement.specifier.contains(version, prereleases=True)
                and target.takes(file.filename, file.requires_python)
            )

        return not target.needs(requirement) or any(map(meets, self._files(requirement.name)))

    def _twine(self, *arguments: str) -> None:
        with self._index.variables() as env:
            # Another repository name would send the upload to an index that was not checked.
            env["TWINE_REPOSITORY"] = "pypi"
            done = process.run([sys.executable, "-m", "twine", "--no-color", *arguments], env=env)
        if not done.ok:
            said = done.output + done.errors
            is_refused = arguments[0] == "check" or any(
                sign in said for sign in ("HTTPError: 40", "HTTPError: 413", "NonInteractive")
            )
            raise (KilnError if is_refused else ServiceError)(
                f"twine {arguments[0]} failed: {done.complaint}",
                "Check that, and TWINE_PASSWORD. A second run uploads only what is missing.",
            )


def _chosen(wheel_sets: Sequence[WheelSet], tags: Sequence[str]) -> dict[Wheel, list[str]]:
    """The engine's wheels, and the platforms that each is for."""
    chosen: dict[str, tuple[Wheel, list[str]]] = {}
    for wheel_set in wheel_sets:
        wheel_set.require_clean()
        version = require_tag(tags, wheel_set.top_level.values(), wheel_set.commit)
        for platform, wheels in wheel_set.platforms.items():
            for wheel in (w for w in wheels if wheel_set.top_level.get(w.project) == version):
                if wheel.version.local:
                    raise InputError(
                        f"{wheel.path.name} has a local version, which PyPI refuses",
                        "Name the output of the stack's default_variant.",
                    )
                first, platforms = chosen.setdefault(wheel.path.name, (wheel, []))
                if first.sha256 != wheel.sha256:
                    raise InputError(f"{first.path} and {wheel.path} differ", "Name one of them.")
                platforms.append(platform)
    declared = {
        name
        for wheel_set in wheel_sets
        if wheel_set.receipt
        for name in wheel_set.receipt.platforms
    }
    if missing := declared - {name for wheel_set in wheel_sets for name in wheel_set.platforms}:
        raise InputError(f"there is no wheel for {min(missing)}", "Name its build's output too.")
    for receipt in (wheel_set.receipt for wheel_set in wheel_sets if wheel_set.receipt):
        for python in receipt.pythons:
            target = Target.of(python, PLATFORMS[receipt.platform])
            if not any(target.takes(name, None) for name in chosen):
                raise InputError(f"there is no wheel for {target}", "Name its build's output too.")
    return dict(chosen[name] for name in sorted(chosen))


def _unmet(wheel: Wheel, requirement: Requirement, user: str) -> KilnError:
    return KilnError(
        f"{wheel.path.name} requires {requirement}, which PyPI cannot give to {user}",
        "Build against a release that PyPI has, or publish to your own index only.",
    )

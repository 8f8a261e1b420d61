"""What each kind of view becomes when a build is published. Nothing here reads or writes."""

from collections.abc import Iterable, Sequence

from kiln.errors import KilnError
from kiln.release.index.view import Build, File, View


def with_build(view: View | None, build: Build, *, nightly: bool) -> View:
    """A commit's view only grows: by a platform, a Python, or by another version of that commit."""
    if view is None:
        return View(serial=1, builds=(build,), nightly=nightly)
    if known := build_in(view, build):
        check_same(known, build)
        platforms = {
            name: _joined(known.platforms.get(name, ()), build.platforms.get(name, ()))
            for name in sorted({*build.platforms, *known.platforms})
        }
        is_default, declared = (
            build.is_default or known.is_default,
            build.declared or known.declared,
        )
        build = known.model_copy(
            update={"platforms": platforms, "declared": declared, "is_default": is_default}
            | {"pythons": build.pythons or known.pythons}
        )
    others = [each for each in view.builds if each != known]
    names = _hashes(build.files).items()
    return view.model_copy(
        update={
            "serial": view.serial + (build != known),
            "builds": tuple(sorted([*others, build], key=lambda each: str(each.top_level))),
            "nightly": view.nightly or nightly,
            "claims": tuple(file for file in view.claims if (file.name, file.sha256) not in names),
        }
    )


def with_claims(view: View, files: Iterable[File]) -> View:
    claims = sorted({*view.claims, *files} - view.files, key=lambda file: file.path)
    return view.model_copy(update={"claims": tuple(claims)})


def build_in(view: View, build: Build) -> Build | None:
    return next((each for each in view.builds if each.top_level == build.top_level), None)


def as_version(view: View | None, build: Build) -> View:
    """A version's view stays with the first commit that was released as it."""
    if view is not None:
        check_same(view.builds[0], build)
        if view.builds[0].commit != build.commit:
            return view
    return forward(view, build)


def forward(view: View | None, build: Build) -> View:
    """Of two commits with one version, the one that comes later wins, but only once."""
    if view is None:
        return View(serial=1, builds=(build,))
    (shown,) = view.builds
    ours, theirs = build.versions_beside(shown), shown.versions_beside(build)
    if ours != theirs:
        moves, passed = ours > theirs, set[str]()
    elif build.commit == shown.commit:
        moves = (
            build.platforms.keys() > shown.platforms.keys()
            or build.files > shown.files
            or build.is_default > shown.is_default
        )
        passed = set(view.passed)
    else:
        moves, passed = build.commit not in view.passed, {*view.passed, shown.commit}
    if not moves:
        return view
    earlier = sorted({*view.earlier, *shown.files} - build.files, key=lambda file: file.path)
    return View(
        serial=view.serial + 1,
        builds=(build,),
        earlier=tuple(earlier),
        passed=tuple(sorted(passed)),
    )


def check_same(published: Build, build: Build) -> None:
    differing: set[str] = set()
    for platform in published.platforms.keys() & build.platforms:
        ours, theirs = build.served(platform), published.served(platform)
        for target in ours.keys() & theirs:
            differing |= _differing(ours[target], theirs[target])
    held = _hashes(published.files)
    differing |= {f.name for f in build.files if held.get(f.name, f.sha256) != f.sha256}
    if differing:
        version = " ".join(f"{name} {version}" for name, version in published.top_level.items())
        raise KilnError(
            f"{version} is already published from commit {published.commit[:12]}, with other "
            f"bytes: {', '.join(sorted(differing))}",
            "What is published never changes. Publish a new version, or the first build's wheels.",
        )


def _differing(ours: Sequence[File], theirs: Sequence[File]) -> set[str]:
    """Of what one Python can take. One side may also hold the pure wheels of other Pythons."""
    a, b = _hashes(ours).items(), _hashes(theirs).items()
    is_same = {f.project for f in ours} == {f.project for f in theirs} and (a <= b or b <= a)
    return set() if is_same else {name for name, _ in a ^ b}


def _joined(known: Sequence[File], more: Sequence[File]) -> tuple[File, ...]:
    return (*known, *(file for file in more if file.name not in _hashes(known)))


def _hashes(files: Iterable[File]) -> dict[str, str]:
    return {file.name: file.sha256 for file in files}

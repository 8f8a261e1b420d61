"""Plans the layers of packages for a step, the system image and the test image.

They hold what the stack lists, and what the sources' own files require.
"""

import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement

from kiln.plan.patterns import patched_files, read_patches
from kiln.plan.pins import Pins
from kiln.plan.steps import VENV, InstallLayer
from kiln.sources import crates, declared
from kiln.sources.kinds import FolderSource, PinnedSource
from kiln.stack.document import Node
from kiln.stack.fields import Additions
from kiln.stack.loaded import Part, ResolvedToolchain
from kiln.stack.lock import split_pin
from kiln.stack.model import Component, Engine, Installable, Tests
from kiln.stack.validation import TEST_TOOLS

# The options of pip that kiln cannot honour, and what to do instead.
_REFUSED = {
    "--editable": "Make that project a component",
    "--find-links": "Serve those wheels from an index, and set PIP_EXTRA_INDEX_URL",
    "--no-index": "Serve the wheels from an index, and set PIP_INDEX_URL",
    "--no-binary": "Make each package to compile a component with an `sdist` source",
    "--all-releases": "Write --pre, or a pre-release in the requirement itself",
    "--only-final": "Exclude the pre-releases in the requirement itself",
}

# Where docker/sources.py lays out a step's inputs.
_INPUTS = "/build/inputs"

# Cargo fetches the crates for an empty project that depends on each, and checks them against its
# lock. So an edit to the real project fetches nothing.
_VENDOR_CRATES = """\
if ! command -v cargo >/dev/null; then
    echo "error: crates need cargo: add conda_environments: {{rust: rust}} beside them" >&2
    exit 1
fi
export CARGO_HOME="$(mktemp -d)"
cd "$CARGO_HOME" && mkdir src && touch src/lib.rs
cat > Cargo.toml <<'END'
[package]
name = "kiln-crates"
edition = "2021"
[dependencies]
{dependencies}END
cat > Cargo.lock <<'END'
version = 3
{packages}END
if [ -n "${{KILN_CARGO_REGISTRY:-}}" ]; then
    printf 'source.crates-io.replace-with = "mirror"\\nsource.mirror.registry = "%s"\\n' \\
        "$KILN_CARGO_REGISTRY" > config.toml
fi
mkdir -p /opt/crates /.cargo
cargo vendor --quiet --respect-source-config --versioned-dirs /opt/crates >/dev/null
cd / && rm -rf "$CARGO_HOME"
cat > /.cargo/config.toml <<END
source.crates-io.replace-with = "kiln"
source.kiln.directory = "/opt/crates"
net.offline = true
build.incremental = false
build.rustc-wrapper = "$(command -v sccache)"
END
"""

# Run by the image's own Python, which may be a virtual environment of its own, or conda's.
_LINK_PROVIDED = """\
import site, sys
from importlib import metadata
ours, *names = sys.argv[1:]
for name in names:
    if not list(metadata.distributions(name=name)):
        sys.exit(f"error: {sys.executable} has no {name}: correct the toolchain's `provides`")
with open(f"{ours}/_kiln_provided.pth", "w") as file:
    for folder in site.getsitepackages():
        if folder != ours:
            print(f"import site; site.addsitedir({folder!r})", file=file)
"""


@dataclass
class _Requested:
    """What the stack and the sources' files ask of one layer's Python packages."""

    packages: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    # The entries of pip's options that the resolver honours.
    options: list[str] = field(default_factory=list)
    # False while the lock lacks what a source declares.
    complete: bool = True


@dataclass(frozen=True)
class Installs:
    pins: Pins
    parts: dict[str, Part]
    sources: dict[str, PinnedSource]

    def for_step(
        self, part: Part, dependencies: Collection[str], below: Sequence[InstallLayer]
    ) -> tuple[InstallLayer, ...]:
        """Returns a layer for what its dependencies need, which steps may share, and its own."""
        spec, seen = part.spec, [self.parts[name] for name in dependencies]
        provided = self._provided(seen)
        chain = self.pins.loaded.toolchain.chain
        limits = [text for link in chain for text in link.python_packages if _is_capped(text)]
        to_run = self._to_run(seen, provided)
        theirs = _system_packages([e.runtime for e in _installed(seen) if e.runtime.packages])
        shared = self._layer(part.name, theirs, to_run, limits, provided)

        named = [*provided, *_wheel_components(seen), *_names(spec.python_packages)]
        own = _Requested(complete=to_run.complete)
        for file in (declared.PYPROJECT, *spec.requirements):
            self._add_declared(own, part, file, named)
        by_back_end = self.pins.asked_by_back_end(part.name)
        own.packages += self._wanted(by_back_end, [*named, *spec.without])
        building, present = own.packages, self._versions([*below, *shared])
        usable = {n: v for n, v in (present or {}).items() if _allow(own.constraints, n, v)}
        missing = [text for text in building if not _is_met(text, usable)]
        # What is there already stays below its limit, unless this step asks for another version.
        earlier = (*chain[-1].python_packages, *to_run.packages, *building)
        limits += [re.sub(r"\[.*?\]", "", text) for text in earlier if _is_capped(text, "==")]
        asked = _names([*spec.python_packages, *(t for t in missing if Requirement(t).specifier)])
        asked += (present or {}).keys() - usable.keys()
        bounds = _sorted_set(text for text in limits if Requirement(text).name not in asked)
        own.packages = [*spec.python_packages, *missing]
        own.complete &= present is not None
        layers = shared + self._layer(part.name, spec, own, bounds, provided)
        if not spec.crates:
            return layers
        python = self.pins.loaded.toolchain.python
        return (*layers, _crate_layer(self.crates_of(part), spec.crates, python))

    def crates_of(self, part: Part) -> dict[str, str]:
        """Returns the pin of each crate that a part's manifests depend on."""
        found: dict[str, str] = {}
        for manifest in part.spec.crates:
            path = posixpath.normpath(posixpath.join(part.spec.subdirectory, manifest))
            if path.startswith(("/", "../")):
                raise part.node.find("crates").error(
                    f"{manifest} is not a path inside the source",
                    "Make a folder above it the source, and the project its `subdirectory`.",
                )
            found |= self.pins.crates(part.name, self.sources[part.name], path)
        return found

    def for_system(self, stack: Additions) -> tuple[InstallLayer, ...]:
        """Returns one layer, so that all the image's Python packages are resolved together."""
        parts = [part for part in self.parts.values() if part.is_shipped]
        provided = self._provided(parts)
        requested = self._to_run(parts, provided)
        requested.packages += stack.python_packages
        runtimes: list[Additions] = [*(each.runtime for each in _installed(parts)), stack]
        conda = {k: v for each in runtimes for k, v in each.conda_environments.items()}
        setup = tuple(text for each in runtimes for text in each.setup)
        merged = _system_packages(runtimes).model_copy(
            update={"conda_environments": conda, "setup": setup}
        )
        if engine := self.parts.get("engine"):
            self._add_dependencies(requested, engine, provided, merged.packages)
        return self._layer("system", merged, requested, (), provided)

    def for_tests(self, tests: Tests, below: Sequence[InstallLayer]) -> tuple[InstallLayer, ...]:
        """Returns the tests' layer. A package of the image moves only if the tests ask for it."""
        loaded, provided = self.pins.loaded, self._provided(self.parts.values())
        built = (*provided, *_wheel_components(self.parts.values()))
        present = self._versions(below)
        requested = _Requested(complete=present is not None)
        requested.packages += (t for t in tests.python_packages if Requirement(t).name not in built)
        for file in tests.requirements:
            listed = declared.entries(declared.in_folder(loaded.project), file, "the tests")
            node = loaded.root.find("tests", "requirements")
            self._add(requested, listed, built, tests.ignored_options, node, file, "")
        moved = _names(text for text in tests.python_packages if Requirement(text).specifier)
        bounds = _sorted_set(f"{n}=={v}" for n, v in (present or {}).items() if n not in moved)
        return self._layer(TEST_TOOLS, tests, requested, bounds, provided)

    def _layer(
        self,
        step: str,
        additions: Additions,
        requested: _Requested,
        bounds: Sequence[str],
        provided: Sequence[str],
    ) -> tuple[InstallLayer, ...]:
        return self.pins.layer(
            step,
            additions.model_copy(update={"python_packages": _sorted_set(requested.packages)}),
            bounds=[*bounds, *_sorted_set({*requested.constraints} - {*bounds})],
            provided=provided,
            options=_sorted_set(requested.options),
            complete=requested.complete,
        )

    def package_names(self, layers: Sequence[InstallLayer]) -> list[str]:
        """Returns the names of the Python packages that these layers install."""
        lines = (line for each in layers for line in each.requirements.splitlines())
        return _names(filter(self._applies, (line.partition(" --hash=")[0] for line in lines)))

    def _provided(self, parts: Iterable[Part]) -> tuple[str, ...]:
        specs = _installed(parts)
        prebuilt = _names(spec.source.wheel for spec in specs if spec.source.wheel)
        built = (name for spec in specs for name in spec.provides)
        return _sorted_set([*prebuilt, *built, *self.pins.loaded.toolchain.provides])

    def _to_run(self, parts: Sequence[Part], provided: Sequence[str]) -> _Requested:
        """Returns what the stack says that these parts need to run, and what their wheels do."""
        requested, built = _Requested(), [*provided, *_wheel_components(self.parts.values())]
        for part in parts:
            if isinstance(spec := part.spec, Installable):
                requested.packages += spec.runtime.python_packages
                for file in [declared.METADATA] if spec.source.wheel else spec.runtime.requirements:
                    self._add_declared(requested, part, file, built)
        return requested

    def _add_dependencies(
        self, requested: _Requested, engine: Part, provided: Sequence[str], system: Sequence[str]
    ) -> None:
        """Adds the engine's own list of dependencies, unless the stack's pins already meet it.

        So a stack that holds a copy of that list keeps its entry in the lock.
        """
        loaded, spec = self.pins.loaded, engine.spec
        assert isinstance(spec, Engine)
        by_wheel = self.pins.required_by_wheel() if spec.dynamic_dependencies else []
        requested.packages += self._wanted(by_wheel, provided)
        listed = self._dependencies(engine, recorded=spec.dynamic_dependencies and not by_wheel)
        if listed is None:
            requested.complete = False
        if not listed:
            return
        runtimes = [link.runtime for link in loaded.toolchain.chain]
        # The image's virtual environment also sees Debian's python3-NAME.
        debian = (name for names in (system, *(e.packages for e in runtimes)) for name in names)
        left_out = [*provided, *spec.without, *self._built_names()]
        left_out += (m[1] for name in debian if (m := re.match("python3-([^=]+)", name)))
        conflicts = loaded.stack.checks_of(loaded.variant).conflicts
        left_out += conflicts.get(self._project_name(engine) or "", ())
        own = loaded.toolchain.provides
        below = self._versions(
            [x for e in runtimes for x in self.pins.layer("system", e, provided=own)]
        )
        requested.complete &= below is not None
        needed = [text for text in self._wanted(listed, left_out) if not _is_met(text, below or {})]
        # A listed package stands in for a dependency that names a URL.
        own_list = requested.packages
        needed = [t for t in needed if not (declared.DIRECT in t and _is_listed(t, own_list))]

        def locked(packages: Iterable[str]) -> Any:
            constraints, options = map(_sorted_set, (requested.constraints, requested.options))
            query = self.pins.python_query(_sorted_set(packages), constraints, provided, options)
            return self.pins.lock.get(query)

        # The stack's own list is tried first, unless the lock has already moved on from it.
        pins = locked(own_list)
        pinned = self._versions_of(pins or ())
        is_enough = all(
            _is_met(text, pinned, own_list)
            if _is_listed(text, pinned)
            else _is_listed(text, own_list)
            for text in needed
        )
        if not is_enough or (pins is None and locked([*own_list, *needed]) is not None):
            requested.packages += needed

    def _dependencies(self, engine: Part, *, recorded: bool) -> list[str] | None:
        """Returns what the project's own files say that it needs, unless the lock lacks that."""
        source, folder = self.sources[engine.name], engine.spec.subdirectory
        files = [posixpath.normpath(f"{folder}/{n}") for n in (declared.PYPROJECT, "setup.py")]
        # Only the step's container sees what a patch makes of them.
        if engine.spec.source.wheel or {*files} & {*patched_files(read_patches(engine))}:
            return []
        if (listed := self.pins.declared(engine.name, source, files[0])) is None:
            return None
        found = declared.values(listed, declared.DEPENDENCY)
        if isinstance(source, FolderSource):
            read = declared.in_folder(source.tree.folder)
            found += declared.setup_dependencies(read, folder, recorded=recorded)
        return found

    def _built_names(self) -> list[str]:
        """Returns every name that the stack's own wheels are known to have."""
        parts = [p for p in self.parts.values() if isinstance(p.spec, Installable)]
        return [*_wheel_components(parts), *filter(None, map(self._project_name, parts))]

    def _project_name(self, part: Part) -> str | None:
        if isinstance(source := self.sources[part.name], FolderSource):
            read = declared.in_folder(source.tree.folder)
            return declared.project_name(read, part.spec.subdirectory)
        if release := part.spec.source.sdist:
            return Requirement(release).name
        return next(iter(getattr(part.spec, "provides", ())), None)

    def _add_declared(
        self, requested: _Requested, part: Part, file: str, left_out: Collection[str]
    ) -> None:
        spec = part.spec
        if file != declared.METADATA:
            file = posixpath.normpath(posixpath.join(spec.subdirectory, file))
        if (listed := self.pins.declared(part.name, self.sources[part.name], file)) is None:
            requested.complete = False
            return
        node, owner = part.node.find("source"), f' of "{part.name}"'
        left_out = [*left_out, *spec.without]
        self._add(requested, listed, left_out, spec.ignored_options, node, file, owner)

    def _add(
        self,
        requested: _Requested,
        entries: Sequence[str],
        left_out: Collection[str],
        ignored: Collection[str],
        node: Node,
        file: str,
        owner: str,
    ) -> None:
        """Adds a file's entries, and refuses what kiln cannot honour."""
        packages = self._wanted(declared.packages(entries), left_out)
        constraints = self._wanted(declared.values(entries, declared.CONSTRAINT), left_out)
        for requirement in map(Requirement, (*packages, *constraints)):
            if requirement.url:
                raise node.error(
                    f"{file}{owner} asks for {requirement.name} by URL",
                    "Make that a component" + (", or list it in `without`." if owner else "."),
                )
        requested.packages += packages
        requested.constraints += constraints
        for entry in (entry for entry in entries if entry.startswith("--")):
            option, _, rest = entry.partition(" ")
            value, _, place = rest.partition(" ")
            if option in (*ignored, declared.DEPENDENCY) or value in left_out:
                continue
            if option in _REFUSED:
                raise node.error(
                    f"{place}{owner} has {option}, which kiln cannot honour",
                    f"{_REFUSED[option]}. To do without it, add `ignored_options: {option}`.",
                )
            requested.options.append(entry)

    def _wanted(self, listed: Iterable[str], left_out: Collection[str]) -> list[str]:
        return [t for t in listed if Requirement(t).name not in left_out and self._applies(t)]

    def _versions(self, layers: Sequence[InstallLayer]) -> dict[str, str] | None:
        """Returns the Python packages that these layers install, or None if the lock lacks them."""
        lines = [
            line.partition(" --hash=") for each in layers for line in each.requirements.splitlines()
        ]
        if not all(hashes for _, _, hashes in lines):
            return None
        return self._versions_of(pin for pin, _, _ in lines)

    def _versions_of(self, pins: Iterable[str]) -> dict[str, str]:
        return dict(map(split_pin, filter(self._applies, pins)))

    def _applies(self, text: str) -> bool:
        """Whether a requirement's marker holds in the step's container."""
        return ";" not in text or self.pins.loaded.target.needs(Requirement(text))


def provided_layers(toolchain: ResolvedToolchain) -> tuple[InstallLayer, ...]:
    """Returns the layer that lets kiln's virtual environment see the image's own packages."""
    if not toolchain.provides:
        return ()
    python = f"python{toolchain.python}"
    words = [
        python,
        "-c",
        _LINK_PROVIDED,
        f"{VENV}/lib/{python}/site-packages",
        *toolchain.provides,
    ]
    command = f'PATH="${{PATH#{VENV}/bin:}}"\n{shlex.join(words)}'
    return (InstallLayer(toolchain.python, (), "", (command,)),)


def _crate_layer(pins: dict[str, str], manifests: Sequence[str], python: str) -> InstallLayer:
    """Returns the layer of a step's Rust crates, with which cargo builds offline.

    Crates from git are inputs of the step, and the layer only tells cargo where they lie.
    """
    dependencies, packages = "", ""
    published = sorted(pin for pin in pins.items() if not crates.is_from_git(pin[0]))
    for number, (crate, sha256) in enumerate(published):
        name, version = crate.split()
        exact = f'version = "={version.partition("+")[0]}", default-features = false'
        dependencies += f'c{number} = {{package = "{name}", {exact}}}\n'
        packages += f'[[package]]\nname = "{name}"\nversion = "{version}"\n'
        packages += f'source = "{crates.DEFAULT_REGISTRY}"\nchecksum = "{sha256}"\n'
    script = _VENDOR_CRATES.format(dependencies=dependencies, packages=packages)
    if settings := crates.git_replacements(pins, _INPUTS):
        # docker/sources.py reads the last two.
        files = {"config.toml": settings, "git.lock": crates.git_lock(pins)}
        for name, text in (files | {"manifests": "\n".join(manifests)}).items():
            script += f"printf %s {shlex.quote(text)} >> /.cargo/{name}\n"
    return InstallLayer(python, (), "", (script,))


def _system_packages(runtimes: Sequence[Additions]) -> Additions:
    """Returns their system packages, with the files and commands that may add apt's sources."""
    return Additions.model_construct(
        early_files={k: v for each in runtimes for k, v in each.early_files.items()},
        before_packages=tuple(text for each in runtimes for text in each.before_packages),
        packages=_sorted_set(name for each in runtimes for name in each.packages),
    )


def _installed(parts: Iterable[Part]) -> list[Installable]:
    return [part.spec for part in parts if isinstance(part.spec, Installable)]


def _wheel_components(parts: Iterable[Part]) -> list[str]:
    """Returns the components that make a wheel. A requirement of that name means the wheel."""
    return [
        part.name for part in parts if isinstance(part.spec, Component) and not part.spec.prefix
    ]


def _names(requirements: Iterable[str]) -> list[str]:
    return [Requirement(text).name for text in requirements]


def _sorted_set(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(texts)))


def _is_met(text: str, present: dict[str, str], asked: Iterable[str] = ()) -> bool:
    """Whether these versions meet a requirement. Its extras are there only if they were `asked`."""
    requirement = Requirement(text)
    same = (each for each in map(Requirement, asked) if each.name == requirement.name)
    has_extras = requirement.extras <= {extra for each in same for extra in each.extras}
    version = present.get(requirement.name) if has_extras and not requirement.url else None
    return bool(version and requirement.specifier.contains(version, prereleases=True))


def _is_listed(text: str, requirements: Iterable[str]) -> bool:
    return Requirement(text).name in _names(requirements)


def _allow(constraints: Iterable[str], name: str, version: str) -> bool:
    return all(_is_met(text, {name: version}) for text in constraints if _is_listed(text, [name]))


def _is_capped(text: str, *more: str) -> bool:
    return any(each.operator in ("<", "<=", "~=", *more) for each in Requirement(text).specifier)

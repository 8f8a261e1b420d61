"""Plans the layers of packages for a step, the system image and the test image.

They hold what the stack lists, and what the sources' own files require.
"""

import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement

from kiln.plan.pins import Pins
from kiln.plan.steps import VENV, Layer
from kiln.sources import declared
from kiln.sources.crates import DEFAULT_REGISTRY
from kiln.sources.kinds import PinnedSource
from kiln.stack.fields import PLATFORMS, Additions
from kiln.stack.loaded import Part, ResolvedToolchain
from kiln.stack.model import Component, Engine, Installable, Tests
from kiln.stack.validation import TEST_TOOLS
from kiln.wheels.tags import Target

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


@dataclass(frozen=True)
class Installs:
    pins: Pins
    parts: dict[str, Part]
    sources: dict[str, PinnedSource]

    def for_step(
        self, part: Part, dependencies: Collection[str], below: Sequence[Layer]
    ) -> tuple[Layer, ...]:
        """Returns a layer for what its dependencies need, which steps may share, and its own."""
        spec, seen = part.spec, [self.parts[name] for name in dependencies]
        provided = self._provided(seen)
        chain = self.pins.loaded.toolchain.chain
        limits = [text for link in chain for text in link.python_packages if _is_capped(text)]
        wanted, complete = self._to_run(seen, provided)
        packages = [name for each in _installed(seen) for name in each.runtime.packages]
        theirs = Additions.model_construct(
            packages=_sorted_set(packages), python_packages=_sorted_set(wanted)
        )
        shared = self.pins.layer(
            part.name, theirs, bounds=limits, provided=provided, complete=complete
        )

        named = [*provided, *_wheel_components(seen), *_names(spec.python_packages)]
        lists = [self._declared(part, f, named) for f in (declared.PYPROJECT, *spec.requirements)]
        lists.append(self._wanted(part, self.pins.asked_by_back_end(part.name), named))
        building = [text for listed in lists for text in listed or () if self._applies(text)]
        present = self._versions([*below, *shared])
        missing = [text for text in building if not _is_met(text, present or {})]
        # What is there already stays below its limit, unless this step asks for another version.
        earlier = (*chain[-1].python_packages, *wanted, *building)
        limits += [re.sub(r"\[.*?\]", "", text) for text in earlier if _is_capped(text, "==")]
        asked = _names([*spec.python_packages, *(t for t in missing if Requirement(t).specifier)])
        own = self.pins.layer(
            part.name,
            spec.model_copy(
                update={"python_packages": _sorted_set([*spec.python_packages, *missing])}
            ),
            bounds=_sorted_set(text for text in limits if Requirement(text).name not in asked),
            provided=provided,
            complete=complete and None not in lists and present is not None,
        )
        return shared + own + _crate_layers(self.pins, part, self.sources[part.name])

    def for_system(self, stack: Additions) -> tuple[Layer, ...]:
        """Returns one layer, so that all the image's Python packages are resolved together."""
        parts = list(self.parts.values())
        provided = self._provided(parts)
        wanted, complete = self._to_run(parts, provided)
        if any(isinstance(p.spec, Engine) and p.spec.dynamic_dependencies for p in parts):
            dynamic = filter(self._applies, self.pins.required_by_wheel())
            wanted += [text for text in dynamic if Requirement(text).name not in provided]
        runtimes: list[Additions] = [*(each.runtime for each in _installed(parts)), stack]
        merged = Additions.model_construct(
            before_packages=tuple(text for each in runtimes for text in each.before_packages),
            packages=_sorted_set(name for each in runtimes for name in each.packages),
            conda_environments={k: v for e in runtimes for k, v in e.conda_environments.items()},
            python_packages=_sorted_set([*wanted, *stack.python_packages]),
            setup=tuple(text for each in runtimes for text in each.setup),
        )
        return self.pins.layer("system", merged, provided=provided, complete=complete)

    def for_tests(self, tests: Tests, below: Sequence[Layer]) -> tuple[Layer, ...]:
        """Returns the tests' layer. A package of the image moves only if the tests ask for it."""
        project, provided = self.pins.loaded.project, self._provided(self.parts.values())
        wanted = list(tests.python_packages)
        for file in tests.requirements:
            listed = declared.requirements(declared.in_folder(project), file, "the tests")
            for requirement in map(Requirement, filter(self._applies, listed)):
                if requirement.url:
                    raise self.pins.loaded.root.find("tests", "requirements").error(
                        f"{file} asks for {requirement.name} by URL", "Make that a component."
                    )
                wanted.append(str(requirement))
        built = (*provided, *_wheel_components(self.parts.values()))
        present = self._versions(below)
        moved = _names(text for text in tests.python_packages if Requirement(text).specifier)
        kept = _sorted_set(t for t in wanted if Requirement(t).name not in built)
        return self.pins.layer(
            TEST_TOOLS,
            tests.model_copy(update={"python_packages": kept}),
            bounds=_sorted_set(f"{n}=={v}" for n, v in (present or {}).items() if n not in moved),
            provided=provided,
            complete=present is not None,
        )

    def _provided(self, parts: Iterable[Part]) -> tuple[str, ...]:
        specs = _installed(parts)
        prebuilt = _names(spec.source.wheel for spec in specs if spec.source.wheel)
        built = (name for spec in specs for name in spec.provides)
        return _sorted_set([*prebuilt, *built, *self.pins.loaded.toolchain.provides])

    def _to_run(self, parts: Sequence[Part], provided: Sequence[str]) -> tuple[list[str], bool]:
        """Returns the Python packages that these need, and whether the lock knows them all."""
        wanted: list[str] = []
        complete = True
        for part in parts:
            if not isinstance(spec := part.spec, Installable):
                continue
            wanted += spec.runtime.python_packages
            for file in [declared.METADATA] if spec.source.wheel else spec.runtime.requirements:
                listed = self._declared(
                    part, file, [*provided, *_wheel_components(self.parts.values())]
                )
                complete &= listed is not None
                wanted += filter(self._applies, listed or ())
        return wanted, complete

    def _declared(self, part: Part, file: str, left_out: Collection[str]) -> list[str] | None:
        if file != declared.METADATA:
            file = posixpath.normpath(posixpath.join(part.spec.subdirectory, file))
        listed = self.pins.declared(part.name, self.sources[part.name], file)
        if listed is None:
            return None
        kept = self._wanted(part, listed, left_out)
        for requirement in map(Requirement, kept):
            if requirement.url:
                raise part.node.find("source").error(
                    f'{file} of "{part.name}" asks for {requirement.name} by URL',
                    "Make that a component, or list it in `without`.",
                )
        return kept

    def _wanted(self, part: Part, listed: Iterable[str], left_out: Collection[str]) -> list[str]:
        return [t for t in listed if Requirement(t).name not in (*left_out, *part.spec.without)]

    def _versions(self, layers: Sequence[Layer]) -> dict[str, str] | None:
        """Returns the Python packages that these layers install, or None if the lock lacks them."""
        lines = [
            line.partition(" --hash=") for each in layers for line in each.requirements.splitlines()
        ]
        if not all(hashes for _, _, hashes in lines):
            return None
        pins = [re.split(r"==|[\s;]", pin) for pin, _, _ in lines if self._applies(pin)]
        return {name: version for name, version, *_ in pins}

    def _applies(self, text: str) -> bool:
        """Whether a requirement's marker holds in the step's container."""
        loaded = self.pins.loaded
        target = Target.of(loaded.toolchain.python, PLATFORMS[loaded.platform])
        return ";" not in text or target.needs(Requirement(text))


def provided_layers(toolchain: ResolvedToolchain) -> tuple[Layer, ...]:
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
    return (Layer(toolchain.python, (), "", (command,)),)


def _crate_layers(pins: Pins, part: Part, source: PinnedSource) -> tuple[Layer, ...]:
    """Returns the layer of a step's Rust crates, with which cargo builds offline."""
    crates: dict[str, str] = {}
    for manifest in part.spec.crates:
        path = posixpath.normpath(posixpath.join(part.spec.subdirectory, manifest))
        crates |= pins.crates(part.name, source, path)
    if not part.spec.crates:
        return ()
    dependencies, packages = "", ""
    for number, (crate, sha256) in enumerate(sorted(crates.items())):
        name, version = crate.split()
        exact = f'version = "={version.partition("+")[0]}", default-features = false'
        dependencies += f'c{number} = {{package = "{name}", {exact}}}\n'
        packages += f'[[package]]\nname = "{name}"\nversion = "{version}"\n'
        packages += f'source = "{DEFAULT_REGISTRY}"\nchecksum = "{sha256}"\n'
    script = _VENDOR_CRATES.format(dependencies=dependencies, packages=packages)
    return (Layer(pins.loaded.toolchain.python, (), "", (script,)),)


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


def _is_met(text: str, present: dict[str, str]) -> bool:
    requirement = Requirement(text)
    version = None if requirement.extras else present.get(requirement.name)
    return bool(version and requirement.specifier.contains(version, prereleases=True))


def _is_capped(text: str, *more: str) -> bool:
    return any(each.operator in ("<", "<=", "~=", *more) for each in Requirement(text).specifier)

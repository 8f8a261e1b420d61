"""The layer that holds a step's Rust crates, so that cargo needs no network to build."""

import posixpath

from kiln.plan.pins import Pins
from kiln.plan.steps import Layer
from kiln.sources.crates import DEFAULT_REGISTRY
from kiln.sources.kinds import PinnedSource
from kiln.stack.loaded import Part

# Cargo fetches them for an empty project that depends on each, and checks them against its lock.
# So an edit to the real project fetches nothing.
_VENDOR = """\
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


def layers(pins: Pins, part: Part, source: PinnedSource) -> tuple[Layer, ...]:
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
    script = _VENDOR.format(dependencies=dependencies, packages=packages)
    return (Layer(pins.loaded.toolchain.python, (), "", (script,)),)

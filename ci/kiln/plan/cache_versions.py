"""Stands for kiln's own code in the keys, so that a comment or a refactoring rebuilds nothing.

Raise a number whenever kiln would make other bytes of the same inputs. The golden tests fail until
you do: see tests/golden.py."""

import zlib
from functools import cache
from hashlib import sha256
from importlib import metadata

from kiln.files import sha256_json
from kiln.wheels import tags

# MERGED: (cache_versions)

# A layer of the toolchain or the system: docker/install.sh, and the files beside it in
# LAYER_FILES. Raising it compiles everything again.
INSTALL = 3
# What a step's container makes: docker/step.py, all that it imports, enter.sh and step.Dockerfile.
# Raising it compiles everything again.
BUILD = 4
# A wheel's version, pins, tag, kernels and verbatim files: kiln.wheels. Raising it compiles every
# component again, as a wheel's version holds its key.
STAMP = 3
# The layers of a wheel, an install prefix or the tests' files: kiln.build.layers,
# installing, workspace and copies, and the bytecode of docker/bytecode.py.
LAYER = 4
# The configuration and manifest of an assembled image: kiln.build.image_config and kiln.oci.image.
IMAGE = 2


# MERGED: (host_libraries) Names, for the keys, the libraries that shape an output on the host,
# MERGED: outside any container.


@cache
def layer_libraries() -> dict[str, str]:
    """pyproject.toml pins both, so they differ only between revisions of kiln."""
    return {name: metadata.version(name) for name in ("installer", "zstandard")}


@cache
def manylinux_policies(machine: str) -> str:
    """By content, as most releases of auditwheel leave its table alone."""
    policies = tags.policies(machine)
    return sha256_json([(p.glibc, sorted(p.libraries), p.versions) for p in policies])[:16]


@cache
def deflate_identity() -> str:
    """By what it makes of a sample: releases of zlib agree, while zlib-ng gives other bytes."""
    sample = "".join(f"def f{n * n % 977}(x):\n    return {n**3 % 4099}\n" for n in range(5000))
    compressor = zlib.compressobj(zlib.Z_DEFAULT_COMPRESSION, zlib.DEFLATED, -zlib.MAX_WBITS)
    return sha256(compressor.compress(sample.encode()) + compressor.flush()).hexdigest()[:16]

"""What stands for kiln's own code, and for the libraries that it runs on the host, in the keys.

A number stands for the code, so that a comment or a refactoring rebuilds nothing. Raise it whenever
kiln would make other bytes of the same inputs. The golden tests fail until you do: see
tests/golden.py.
"""

import zlib
from functools import cache
from hashlib import sha256
from importlib import metadata

from kiln.files import sha256_json
from kiln.wheels import tags

# A layer of the toolchain or the system: docker/install.sh, and the files beside it in
# LAYER_FILES. Raising it compiles everything again.
INSTALL = 3
# What a step's container makes: docker/step.py, all that it imports, enter.sh and step.Dockerfile.
# Raising it compiles everything again.
BUILD = 7
# What is measured of a prebuilt wheel: Download in kiln.execute.wheels. Raising it compiles
# nothing again.
DOWNLOAD = 1
# A wheel's version, pins, tag, kernels and verbatim files: kiln.wheels. Raising it compiles every
# component again, as a wheel's version holds its key.
STAMP = 4
# The copies of libraries in a wheel: kiln.wheels.repair, and the auditwheel and patchelf that
# pyproject.toml pins. Raising it compiles nothing again.
REPAIR = 2
# The layers of a wheel, an install prefix or the tests' files: kiln.execute.packing, and
# the bytecode of docker/bytecode.py.
LAYER = 5
# The layers of the system image's Python packages: docker/packages.py and kiln.execute.system.
PACKAGE = 1
# The configuration and manifest of an assembled image: kiln.execute.images and kiln.oci.image.
IMAGE = 2
# The engine's sdist: docker/sdist.py.
SDIST = 1
# What ninja and make run through in an image: docker/build_tool.py.
BUILD_TOOL = 1


@cache
def layer_libraries() -> dict[str, str]:
    """The versions of the libraries that shape a layer. pyproject.toml pins both."""
    return {name: metadata.version(name) for name in ("installer", "zstandard")}


@cache
def manylinux_policies(machine: str) -> str:
    """A hash of auditwheel's table of tags, which most of its releases leave as it is."""
    policies = tags.policies(machine)
    return sha256_json([(p.glibc, sorted(p.libraries), p.versions) for p in policies])[:16]


@cache
def deflate_identity() -> str:
    """A hash of a compressed sample. Releases of zlib agree on it, while zlib-ng differs."""
    sample = "".join(f"def f{n * n % 977}(x):\n    return {n**3 % 4099}\n" for n in range(5000))
    compressor = zlib.compressobj(zlib.Z_DEFAULT_COMPRESSION, zlib.DEFLATED, -zlib.MAX_WBITS)
    return sha256(compressor.compress(sample.encode()) + compressor.flush()).hexdigest()[:16]

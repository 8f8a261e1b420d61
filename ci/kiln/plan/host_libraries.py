"""Names, for the keys, the libraries that shape an output on the host, outside any container."""

import zlib
from functools import cache
from hashlib import sha256
from importlib import metadata

from kiln.files import sha256_json
from kiln.wheels import tags


@cache
def for_layers() -> dict[str, str]:
    """pyproject.toml pins both, so they differ only between revisions of kiln."""
    return {name: metadata.version(name) for name in ("installer", "zstandard")}


@cache
def manylinux_policies(machine: str) -> str:
    """By content, as most releases of auditwheel leave its table alone."""
    policies = tags.policies(machine)
    return sha256_json([(p.glibc, sorted(p.libraries), p.versions) for p in policies])[:16]


@cache
def deflate() -> str:
    """By what it makes of a sample: releases of zlib agree, while zlib-ng gives other bytes."""
    sample = "".join(f"def f{n * n % 977}(x):\n    return {n**3 % 4099}\n" for n in range(5000))
    compressor = zlib.compressobj(zlib.Z_DEFAULT_COMPRESSION, zlib.DEFLATED, -zlib.MAX_WBITS)
    return sha256(compressor.compress(sample.encode()) + compressor.flush()).hexdigest()[:16]

"""Builds the wheels and images of a GPU inference engine from a stack file.

`init` writes a project's stack. Then call `build-rocm`, and go on with
`wheels export --path dist/wheels --wipe`, `image`, `service up` or `publish`.
"""

from kiln.dagger_module import startup
from kiln.dagger_module.main import Kiln

startup.finish(Kiln.__dagger_module__)  # type: ignore[attr-defined]

__all__ = ["Kiln"]

"""Builds the wheels and images of a GPU inference engine from a stack file.

Start with `dagger call build-rocm`, and go on with `wheels export --path dist/wheels --wipe`,
`image`, `service up` or `publish`.
"""

from kiln.dagger_module import startup
from kiln.dagger_module.main import Kiln

startup.finish()

__all__ = ["Kiln"]

"""Builds the wheels and images of a GPU inference engine from a stack file.

Start with `dagger call build-rocm`, and go on with `wheels export --path dist`, `image`, `base` or
`publish`.
"""

from kiln.dagger_module.main import Kiln

__all__ = ["Kiln"]

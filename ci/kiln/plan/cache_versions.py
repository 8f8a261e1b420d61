"""Stands for kiln's own code in the keys, so that a comment or a refactoring rebuilds nothing.

Raise a number whenever kiln would make other bytes of the same inputs. The golden tests fail until
you do: see tests/golden.py.
"""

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

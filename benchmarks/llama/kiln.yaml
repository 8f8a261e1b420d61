# The benchmark installs `packages` once, and puts the resulting image in their place.
name: bench-llama

variants:
  cpu:
    toolchain:
      backend: cpu
      python: 3.13
      packages: [ca-certificates, cmake, g++, git, ninja-build, python3-dev, python3-venv]
      python_packages: [build, sccache==0.16.0, scikit-build-core, setuptools, wheel]

# The source release is unpacked into engine/. Its library for images and sound is left out.
engine:
  source: {path: engine}
  env: {CMAKE_ARGS: -DLLAVA_BUILD=OFF}
  # The toolchain has it. Kiln would install it again for its extra, which adds no package.
  without: [scikit-build-core]

# The benchmark installs `packages` once, and puts the resulting image in their place.
name: bench-many

variants:
  cpu:
    toolchain:
      backend: cpu
      python: 3.13
      packages: [ca-certificates, g++, make, python3-dev, python3-venv]
      python_packages: [build, hatch-vcs, hatchling, sccache==0.16.0, setuptools, setuptools-scm, wheel]

engine:
  source: {path: engine, verbatim: ["*.py"]}
  kernels:
    source: {path: csrc}
    build: make -j"$MAX_JOBS" install PREFIX="$KILN_OUT"

# The benchmark installs `packages` once, and puts the resulting image in their place.
name: bench

variants:
  cpu:
    toolchain:
      backend: cpu
      python: 3.13
      packages: [ca-certificates, g++, make, python3-dev, python3-venv]
      python_packages: [build, hatch-vcs, hatchling, sccache==0.16.0, setuptools, setuptools-scm, wheel]
      runtime:
        packages: [ca-certificates, libstdc++6, python3, python3-venv]

components:
  brotli: {source: {sdist: brotli==1.1.0}}
  hiredis: {source: {sdist: hiredis==3.1.0}}
  msgspec: {source: {sdist: msgspec==0.23.0}}
  regex: {source: {sdist: regex==2024.11.6}}

engine:
  source: {path: engine, verbatim: ["*.py"]}
  needs: [msgspec]
  kernels:
    source: {path: csrc}
    build: make -j"$MAX_JOBS" install PREFIX="$KILN_OUT"

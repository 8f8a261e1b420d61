# The benchmark installs `packages` once, and puts the resulting image in their place.
name: bench-large

variants:
  cpu:
    toolchain:
      backend: cpu
      python: 3.13
      packages: [ca-certificates, python3-venv]
      python_packages: [build, hatch-vcs, hatchling, sccache==0.16.0, setuptools, setuptools-scm, wheel]
      runtime:
        packages: [python3-venv]

components:
  heavy:
    source: {path: heavy}
    build: python make.py "$KILN_OUT"

engine:
  source: {path: engine, verbatim: ["*.py"]}

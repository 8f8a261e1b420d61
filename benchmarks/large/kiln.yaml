name: bench-large

variants:
  cpu:
    toolchain:
      backend: cpu
      image: debian:13-slim
      python: 3.13
      packages: [ca-certificates, python3-venv]
      python_packages: [build, hatchling, sccache==0.16.0, setuptools, setuptools-scm, wheel]
      runtime:
        packages: [python3-venv]

components:
  heavy:
    source: {path: heavy}
    build: python make.py "$KILN_OUT"

engine:
  source: {path: engine, verbatim: ["*.py"]}

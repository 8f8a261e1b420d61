# The benchmark installs `packages` once, and puts the resulting image in their place.
name: bench-hip

variants:
  cpu:
    gpu_archs: "gfx906;gfx908;gfx90a;gfx942;gfx1030;gfx1100;gfx1101;gfx1150;gfx1151"
    toolchain:
      backend: rocm
      python: 3.13
      packages: [ca-certificates, hipcc, libamdhip64-dev, make, python3-venv]
      python_packages: [build, hatch-vcs, hatchling, sccache==0.16.0, setuptools, setuptools-scm, wheel]
      external_libraries: [libamdhip64*]

engine:
  source: {path: engine, verbatim: ["*.py"]}
  kernels:
    source: {path: csrc}
    build: make -j"$MAX_JOBS" install PREFIX="$KILN_OUT" GPUS="$KILN_GPU_ARCHS"

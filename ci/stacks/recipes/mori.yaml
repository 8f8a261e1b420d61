source: {git: "https://github.com/ROCm/mori.git", ref: v1.1.0}
provides: amd-mori
backends: [rocm]
image_only: true
needs: [torch]
supported_gpu_archs: [gfx942, gfx950]
packages: [libibverbs-dev, libopenmpi-dev, libpci-dev]
build: |
  # Otherwise it prefers the builder's GPU to the list, and starts a compiler on every CPU.
  export MORI_GPU_ARCHS="$KILN_GPU_ARCHS"
  sed -i "s/os\.cpu_count()/int(os.environ['KILN_JOBS'])/g" setup.py
  python setup.py bdist_wheel --dist-dir "$KILN_OUT"
env:
  # On a builder with a GPU, it would go on compiling kernels in the background.
  MORI_SKIP_PRECOMPILE: "1"
memory_per_job: 2GiB
runtime:
  packages: [ibverbs-providers, libibverbs-dev, libpci-dev, libopenmpi3]

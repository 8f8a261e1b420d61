source: {git: "https://github.com/ROCm/mori.git", ref: v1.1.0}
provides: amd-mori
backends: [rocm]
image_only: true
needs: [torch]
supported_gpu_archs: [gfx942, gfx950]
packages: [libibverbs-dev, libopenmpi-dev, libpci-dev]
build: python setup.py bdist_wheel --dist-dir "$KILN_OUT"
memory_per_job: 2GiB
runtime:
  packages: [ibverbs-providers, libibverbs-dev, libpci-dev, libopenmpi3]

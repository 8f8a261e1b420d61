source: {git: "https://github.com/pytorch/pytorch.git", ref: v2.13.0}
provides: torch
imports: torch
packages: [liblzma-dev, libnuma-dev, libopenblas-dev]
build: |
  [ "$KILN_BACKEND" != rocm ] || python tools/amd_build/build_amd.py
  export PYTORCH_BUILD_VERSION="${KILN_VERSION:-$(cat version.txt)}" PYTORCH_BUILD_NUMBER=1
  # The back end is setuptools up to 2.13, and scikit-build-core from 2.14.
  python -m build --wheel --no-isolation --skip-dependency-check --outdir "$KILN_OUT"
env:
  CMAKE_PREFIX_PATH: /opt/venv
  BLAS: OpenBLAS
  BUILD_TEST: "0"
memory_per_job: 3GiB
disk: 20GB
external_libraries: ["!libtorch*", "!libc10*"]
runtime:
  packages: [libnuma1, libopenblas0]
  python_packages: [filelock, fsspec, jinja2, networkx, numpy, setuptools, sympy, typing-extensions]
when:
  cpu:
    # OpenBLAS on threads of its own would compete with torch's OpenMP threads for the cores.
    packages: &openmp_packages [liblzma-dev, libnuma-dev, libopenblas-openmp-dev]
    runtime: &openmp_runtime {packages: [libnuma1, libopenblas0-openmp]}
    # This step and CUDA's are offline. NNPACK would download `six`, and CUDA's part would clone NCCL.
    env: {USE_NNPACK: "0", USE_CUDA: "0", USE_ROCM: "0"}
    disk: 10GB
  rocm:
    # The commit of release/2.13 that vLLM 0.31.0 was built on.
    source:
      git: https://github.com/ROCm/pytorch.git
      ref: 733fca1901cfa5094481cfa9dfc8f8483e18f491
      former_ref: release/2.13
      version: 2.13.0
    # Its CMake downloads AOTriton.
    network: true
    env: {USE_CUDA: "0", USE_ROCM: "1"}
    memory_per_job: 4GiB
    gpu_libraries: torch/lib/libtorch_hip.so
  cuda:
    packages: *openmp_packages
    runtime: *openmp_runtime
    env: {USE_NNPACK: "0", USE_SYSTEM_NCCL: "1"}
    memory_per_job: 5GiB
    gpu_libraries: torch/lib/libtorch_cuda.so
  amd-rocm:
    runtime: *openmp_runtime
    # It calls __truncsfbf2, which only GCC 13 and later have.
    packages: [liblzma-dev, libnuma-dev, libopenblas-openmp-dev, g++-13]
    env: {CC: gcc-13, CXX: g++-13}

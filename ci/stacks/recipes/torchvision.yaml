source: {git: "https://github.com/pytorch/vision.git", ref: v0.28.0}
provides: torchvision
imports: torchvision
needs: [torch]
packages: [libjpeg-dev, libpng-dev, libwebp-dev]
build: |
  export BUILD_VERSION="${KILN_VERSION:-$(cat version.txt)}"
  python setup.py bdist_wheel --dist-dir "$KILN_OUT"
memory_per_job: 3GiB
gpu_libraries: torchvision/_C*.so
runtime:
  packages: [libjpeg8, libpng16-16, libwebp7]
  python_packages: [numpy, pillow]
when:
  # Otherwise it compiles its GPU operators, HIP's too, only where it finds a GPU.
  cuda: &gpu
    env: {FORCE_CUDA: "1"}
  rocm: *gpu
  # The same compiler as torch's.
  amd-rocm:
    packages+: [g++-13]
    env: {CC: gcc-13, CXX: g++-13}

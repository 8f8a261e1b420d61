source: {git: "https://github.com/ROCm/aiter.git", ref: v0.1.23}
provides: amd-aiter
backends: [rocm]
needs: [torch, triton]
supported_gpu_archs: [gfx942, gfx950]
requirements: requirements.txt
python_packages: [pyyaml]
build: |
  # A source release has its C++ one level down, and setup.py reads it from both places.
  [ -d csrc ] || cp -R aiter_meta/. .
  python setup.py bdist_wheel --dist-dir "$KILN_OUT"
env:
  PREBUILD_KERNELS: "1"
  AITER_USE_SYSTEM_TRITON: "1"
memory_per_job: 4GiB
disk: 10GB
# Where it finds no torch, it compiles nothing and still makes a wheel.
gpu_libraries: aiter/jit/*.so
runtime:
  requirements: requirements.txt

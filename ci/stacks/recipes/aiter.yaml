source: {git: "https://github.com/ROCm/aiter.git", ref: v0.1.23}
provides: amd-aiter
backends: [rocm]
needs: [torch, triton]
supported_gpu_archs: [gfx942, gfx950]
requirements: requirements.txt
python_packages: [pyyaml]
build: python setup.py bdist_wheel --dist-dir "$KILN_OUT"
env:
  PREBUILD_KERNELS: "1"
  AITER_USE_SYSTEM_TRITON: "1"
memory_per_job: 4GiB
runtime:
  requirements: requirements.txt

source: {git: "https://github.com/ROCm/triton.git", ref: 669b31acc1dd1b3fd93286afd5db67f65d9f7557}
subdirectory: python/triton_kernels
submodules: []
provides: triton-kernels
backends: [rocm]
runtime:
  python_packages: [numpy, pytest]

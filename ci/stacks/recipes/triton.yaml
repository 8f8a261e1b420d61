# The version that torch 2.13.0 requires.
source: {git: "https://github.com/triton-lang/triton.git", ref: v3.7.1}
provides: triton
imports: triton
backends: [cuda, rocm]
packages: [zlib1g-dev]
# It downloads a prebuilt LLVM, and NVIDIA's assembler.
network: true
memory_per_job: 4GiB
disk: 20GB
when:
  rocm:
    source: {git: "https://github.com/ROCm/triton.git", ref: 669b31acc1dd1b3fd93286afd5db67f65d9f7557}

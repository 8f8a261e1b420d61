# AMD's compiler and HIP runtime without the maths libraries, for a torch that brings its own.
extends: ubuntu-cpu
description: ROCm 7.2
backend: rocm
image: rocm/dev-ubuntu-22.04:7.2.3
glibc: 2.35
platforms: [linux/amd64]
env:
  ROCM_PATH: /opt/rocm
  HIPCXX: /opt/rocm/llvm/bin/clang++
disk: 15GB
local_version: rocm72
external_libraries: [libamdhip64*, libamd_comgr*, libhsa-runtime64*, libhiprtc*]
runtime:
  env:
    LD_LIBRARY_PATH: /opt/rocm/lib
    # RCCL requires it.
    HSA_NO_SCRATCH_RECLAIM: "1"

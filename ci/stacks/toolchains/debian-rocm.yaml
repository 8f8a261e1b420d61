extends: debian-cpu
description: ROCm 5.7
backend: rocm
platforms: [linux/amd64]
gpu_archs: [gfx900, gfx906, gfx908, gfx90a, gfx942, gfx1030, gfx1100, gfx1101, gfx1102, gfx1150, gfx1151]
packages: [hipcc, libamdhip64-dev]
env:
  # CMake's HIP language takes the compiler behind hipcc.
  HIPCXX: /usr/bin/clang++-17
disk: 6GB
local_version: rocm57
external_libraries:
  [libamdhip64*, libamd_comgr*, libhsa-runtime64*, libhipblas*, libhipfft*, libhiprand*, libhiprtc*,
   libhipsolver*, libhipsparse*, librocblas*, librocfft*, librocrand*, librocsolver*, librocsparse*,
   librccl*, libMIOpen*]
runtime:
  packages: [libamdhip64-5]

extends: ubuntu-cpu
description: ROCm 7.2
backend: rocm
image: rocm/dev-ubuntu-22.04:7.2.3-complete
glibc: 2.35
platforms: [linux/amd64]
before_packages: &gcc
  # torch calls __truncsfbf2, which only the libgcc of GCC 13 and later has.
  - |
    export DEBIAN_FRONTEND=noninteractive
    apt-get update
    apt-get install --yes --no-install-recommends software-properties-common
    # Launchpad often fails to answer.
    for pause in 5 15 45 none; do
      add-apt-repository --yes ppa:ubuntu-toolchain-r/test && break
      [ $pause != none ] || exit 1
      sleep $pause
    done
    apt-get purge --yes --autoremove software-properties-common
    rm -rf /var/lib/apt/lists/*
# Every step can load torch, but only a recipe that asks for g++-13 has it: what that compiles needs
# symbols that are too new for manylinux_2_35, and hipcc takes the headers of the newest GCC it finds.
packages: [libgcc-s1, libstdc++6]
setup: &programs
  # AMD's images do not have /opt/rocm/bin on PATH, and link only some of its programs elsewhere.
  - |
    for program in /opt/rocm/bin/*; do
      [ -x "$program" ] || continue
      command -v "${program##*/}" >/dev/null || ln -s "$program" /usr/local/bin
    done
env:
  ROCM_PATH: /opt/rocm
  LD_LIBRARY_PATH: /opt/rocm/lib
  HIPCXX: /opt/rocm/llvm/bin/clang++
disk: 80GB
local_version: rocm72
external_libraries:
  [libamdhip64*, libamd_comgr*, libamd_smi*, libhsa-runtime64*, libhipblas*, libhipfft*, libhiprand*,
   libhiprtc*, libhipsolver*, libhipsparse*, librocblas*, librocfft*, librocm-core*, librocm_smi*,
   librocprofiler*, librocrand*, librocsolver*, librocsparse*, libroctracer*, libroctx*, librccl*,
   libMIOpen*]
runtime:
  # The compiler and HIP's headers, without the maths libraries. Those that are needed follow, with
  # the headers that aiter's and torch's just-in-time builds include.
  image: rocm/dev-ubuntu-22.04:7.2.3
  before_packages: *gcc
  packages:
    [libgcc-s1, libstdc++6, hipblas-dev, hipblaslt-dev, hipcub-dev, hipfft, hiprand-dev, hipsolver-dev,
     hipsparse-dev, hipsparselt, miopen-hip, rccl-dev, rocblas-dev, rocprim-dev, rocthrust-dev]
  setup: *programs
  env:
    ROCM_PATH: /opt/rocm
    LD_LIBRARY_PATH: /opt/rocm/lib
    # RCCL requires it.
    HSA_NO_SCRATCH_RECLAIM: "1"

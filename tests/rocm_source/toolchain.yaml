# Debian 13 with the ROCm 6.4 of Debian's unstable suite, under the `release` stack.
extends: release
name: rocm-source
notice: This stack compiles torch for ROCm. With an empty sccache, that takes up to three hours on two cores.

variants:
  cpu: null
  cuda: null
  cuda12.9.1-ubuntu22.04: null
  cuda12.9.1-ubuntu24.04: null
  cuda13.0.3-ubuntu22.04: null
  cuda13.0.3-ubuntu24.04: null
  rocm:
    gpu_archs: [gfx942]
    toolchain:
      extends: debian-cpu
      description: ROCm 6.4
      backend: rocm
      platforms: [linux/amd64]
      local_version: rocm64
      disk: 25GB
      before_packages: &unstable
        - |
          keyring=/usr/share/keyrings/debian-archive-keyring.gpg
          echo "deb [signed-by=$keyring] $KILN_DEBIAN_MIRROR unstable main" > /etc/apt/sources.list.d/unstable.list
          # Only ROCm comes from there, with whatever it cannot do without.
          cat > /etc/apt/preferences.d/unstable <<END
          Package: hipcc libamd-comgr* libamdhip64* libhip* libhsa* libmiopen* liboam* libroc* rocm*
          Pin: release a=unstable
          Pin-Priority: 990

          Package: *
          Pin: release a=unstable
          Pin-Priority: 100
          END
          echo 'APT::Solver "3.0"; APT::Solver::Strict-Pinning "false";' > /etc/apt/apt.conf.d/unstable
          # Most of ROCm's size is kernels for other GPUs. Without the newest GCC's files, clang
          # takes the C++ library that g++ has.
          cat > /etc/dpkg/dpkg.cfg.d/rocm <<END
          path-exclude=/usr/lib/*/rocblas/*gfx*
          path-exclude=/usr/lib/*/hipblaslt/*gfx*
          path-include=/usr/lib/*gfx942*
          path-exclude=/usr/lib/gcc/x86_64-linux-gnu/1[5-9]/*
          END
      packages:
        [hipcc, libamd-comgr-dev, libamdhip64-dev, libhipblas-dev, libhipblaslt-dev, libhipcub-dev,
         libhipfft-dev, libhiprand-dev, libhipsolver-dev, libhipsparse-dev, libhsa-runtime-dev,
         libmiopen-dev, librocblas-dev, librocm-smi-dev, librocprim-dev, librocrand-dev,
         librocsolver-dev, librocthrust-dev, libroctx-dev, pybind11-dev]
      setup:
        - rm /etc/apt/sources.list.d/unstable.list /etc/apt/*.d/unstable
        # What projects look for below $ROCM_PATH, and Debian keeps elsewhere or lacks.
        - |
          mkdir -p /usr/lib/cmake /usr/include/rocm-core
          ln -s ../x86_64-linux-gnu/cmake/hip /usr/lib/cmake/hip
          ln -s lib/llvm-21 /usr/llvm
          dpkg-query --show --showformat='${Version}\n' libamdhip64-dev | awk -F '[.+-]' '{
            print "#define ROCM_VERSION_MAJOR " $1
            print "#define ROCM_VERSION_MINOR " $2
            print "#define ROCM_VERSION_PATCH " $3
          }' > /usr/include/rocm-core/rocm_version.h
      env:
        ROCM_PATH: /usr
        HIPCXX: /usr/bin/clang++-21
        HIP_DEVICE_LIB_PATH: /usr/lib/llvm-21/lib/clang/21/amdgcn/bitcode
      external_libraries:
        [libamdhip64*, libamd_comgr*, libhsa-runtime64*, libhipblas*, libhipfft*, libhiprand*,
         libhiprtc*, libhipsolver*, libhipsparse*, librocblas*, librocfft*, librocm_smi*, librocrand*,
         librocsolver*, librocsparse*, libroctx*, libMIOpen*]
      runtime:
        # The suite stays, as the components add hipcc and headers that must match its C library.
        before_packages: *unstable
        packages:
          [libamdhip64-6, libhipblas2, libhipblaslt1, libhipfft0, libhiprand1, libhiprtc6,
           libhipsolver0, libhipsparse1, libmiopen1, librocm-smi64-1]

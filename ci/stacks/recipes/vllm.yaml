source: {git: "https://github.com/vllm-project/vllm.git", ref: v0.31.0}
provides: vllm
needs: [torch]
checkout:
  exclude: [/benchmarks, /docs, /examples, /tests]
  # setup.py reads envs.py. The kernels bring their own vllm_flash_attn.
  verbatim: ["/vllm/**/*.py", "!/vllm/envs.py", "!/vllm/vllm_flash_attn/**"]
# Only the Python is packaged here. Kiln adds the kernels, and narrows the tag if one is not abi3.
build: |
  sed -i '/^triton @/d' requirements/cpu.txt
  python setup.py build_py bdist_wheel --skip-build --py-limited-api cp38 --dist-dir "$KILN_OUT"
env:
  VLLM_SKIP_VERSION_SUFFIX: "1"

kernels:
  needs: [torch]
  checkout:
    exclude:
      ["/*", "!/CMakeLists.txt", "!/LICENSE", "!/README.md", "!/cmake", "!/csrc", "!/pyproject.toml",
       "!/requirements", "!/setup.py", "!/tools", "!/vllm", "/vllm/*", "!/vllm/envs.py",
       "/csrc/**/*.md", "/requirements/test"]
  python_packages: [regex]
  build: python setup.py build_ext --build-lib "$KILN_OUT"
  env:
    CMAKE_BUILD_TYPE: Release
    # So that a new version of the engine compiles nothing.
    SETUPTOOLS_SCM_PRETEND_VERSION: 0.0.0
    VLLM_SKIP_VERSION_SUFFIX: "1"
    # Kiln has already put sccache in front of every compiler.
    VLLM_DISABLE_SCCACHE: "1"
  memory_per_job: 4GiB
  disk: 10GB

when:
  rocm:
    env: &rocm {VLLM_TARGET_DEVICE: rocm}
    kernels:
      env: *rocm
      gpu_libraries: [vllm/_C_stable_libtorch*, vllm/_rocm_C*]
      inputs:
        TRITON_KERNELS_SRC_DIR:
          source: {git: "https://github.com/ROCm/triton.git", ref: 669b31acc1dd1b3fd93286afd5db67f65d9f7557}
          subdirectory: python/triton_kernels/triton_kernels
          submodules: []
          named_in: cmake/external_projects/triton_kernels.cmake
          ref_pattern: '(?s)ROCm/triton\.git.*?_TAG "(.+?)"'
    runtime:
      requirements: requirements/rocm.txt
      env:
        HIP_FORCE_DEV_KERNARG: "1"
        SAFETENSORS_FAST_GPU: "1"
        TOKENIZERS_PARALLELISM: "false"

  cuda:
    env: &cuda {VLLM_TARGET_DEVICE: cuda}
    # It is not on the public index. The component flashinfer-cubins has the same files.
    without: [flashinfer-cubin]
    ignored_options: --extra-index-url
    kernels:
      env: *cuda
      memory_per_job: 5GiB
      gpu_libraries: [vllm/_C_stable_libtorch*, vllm/_moe_C_stable_libtorch*]
      # Each of these is for some GPUs only.
      missing_gpu_archs:
        vllm/_deepselect_C*: "*"
        vllm/_flashkda_C*: "*"
        vllm/_flashmla*: "*"
        vllm/_qutlass_C*: "*"
        vllm/third_party/*: "*"
        vllm/vllm_flash_attn/*: "*"
      inputs:
        VLLM_CUTLASS_SRC_DIR:
          source: {git: "https://github.com/nvidia/cutlass.git", ref: v4.7.1}
          named_in: CMakeLists.txt
          ref_pattern: 'CUTLASS_REVISION "(.+?)"'
        VLLM_FLASH_ATTN_SRC_DIR:
          source: {git: "https://github.com/vllm-project/flash-attention.git", ref: 9cd61de38763d712bb6ce56e2a02cc2bf718c89f}
          named_in: cmake/external_projects/vllm_flash_attn.cmake
          ref_pattern: '^\s*GIT_TAG\s+(\S+)'
        TRITON_KERNELS_SRC_DIR:
          source: {git: "https://github.com/triton-lang/triton.git", ref: v3.5.1}
          subdirectory: python/triton_kernels/triton_kernels
          submodules: []
          named_in: cmake/external_projects/triton_kernels.cmake
          ref_pattern: '(?s)triton-lang/triton\.git.*?_TAG "(.+?)"'
        DEEPGEMM_SRC_DIR:
          source: {git: "https://github.com/vllm-project/DeepGEMM.git", ref: e1f418c2a4f20818221f6b0e578b4c2f634d4c3f}
          submodules: [third-party/cutlass, third-party/deep_jit]
          named_in: cmake/external_projects/deepgemm.cmake
          ref_pattern: '_UPSTREAM_TAG "(.+?)"'
        DEEPSELECT_SRC_DIR:
          source: {git: "https://github.com/vllm-project/DeepSelect.git", ref: d96d33afe1fab0d6066da49cdc91e64c2bee65ea}
          named_in: cmake/external_projects/deepselect.cmake
          ref_pattern: '^\s*GIT_TAG\s+(\S+)'
        FLASH_KDA_SRC_DIR:
          source: {git: "https://github.com/vllm-project/FlashKDA.git", ref: 17a037d98da546deb4591e967cf961a43c034d8b}
          submodules: [cutlass]
          named_in: cmake/external_projects/flashkda.cmake
          ref_pattern: '^\s*GIT_TAG\s+(\S+)'
        FLASH_MLA_SRC_DIR:
          source: {git: "https://github.com/vllm-project/FlashMLA", ref: 0eee43b12f034b657133cf2afca6a72ebb6efccf}
          named_in: cmake/external_projects/flashmla.cmake
          ref_pattern: '^\s*GIT_TAG\s+(\S+)'
        FMHA_SM100_SRC_DIR:
          source: {git: "https://github.com/vllm-project/MSA.git", ref: f355c37eb4e1413f21ee2ad8bbad25079e6bef9d}
          named_in: cmake/external_projects/fmha_sm100.cmake
          ref_pattern: '^\s*GIT_TAG\s+(\S+)'
        QUTLASS_SRC_DIR:
          source: {git: "https://github.com/IST-DASLab/qutlass.git", ref: e74319e3405ce6d71965732880f5dc1f52371f64}
          named_in: cmake/external_projects/qutlass.cmake
          ref_pattern: '_UPSTREAM_TAG "(.+?)"'
        TML_FA4_SRC_DIR:
          source: {git: "https://github.com/vllm-project/tml-fa4.git", ref: 75765e76a9c2c012c1f6ecd64577eb646eb4d303}
          named_in: cmake/external_projects/tml_fa4.cmake
          ref_pattern: '^\s*GIT_TAG\s+(\S+)'
    runtime:
      packages: [libibverbs-dev, libnuma-dev, numactl]
      requirements: requirements/cuda.txt

  # vLLM's requirements ask for the CUDA 13 extras of these two.
  nvidia-cuda-12.9.1:
    without+: [humming-kernels, nvidia-cutlass-dsl]
    runtime:
      python_packages: ["humming-kernels[cu12]==0.1.16", nvidia-cutlass-dsl==4.7.1]

  cpu:
    env: &cpu {VLLM_TARGET_DEVICE: cpu}
    # Triton for the CPU is required by URL.
    without: [triton]
    # Some releases name the index of PyTorch, whose packages are components here.
    ignored_options: --extra-index-url
    kernels:
      env: *cpu
      packages: [libnuma-dev, libtcmalloc-minimal4]
      build: |
        # A torch from source brings no libgomp, and CMake does not look in GCC's own folder.
        export CMAKE_LIBRARY_PATH="$(dirname "$(${CXX:-c++} -print-file-name=libgomp.so)")"
        python setup.py build_ext --build-lib "$KILN_OUT"
      memory_per_job: 3GiB
    runtime:
      packages: [libnuma1, libtcmalloc-minimal4, numactl]
      requirements: requirements/cpu.txt

  cpu linux/amd64:
    kernels:
      # A library each for AVX2, AVX-512 and AMX, whatever the builder's CPU. AMX-FP8 takes GCC 15.
      env: {VLLM_CPU_X86: "1", CMAKE_ARGS: -DENABLE_AMX_FP8=OFF}
      inputs:
        FETCHCONTENT_SOURCE_DIR_ONEDNN:
          source: {git: "https://github.com/oneapi-src/oneDNN.git", ref: v3.13}
          named_in: cmake/cpu_extension.cmake
          ref_pattern: '(?s)\A.*oneDNN\.git\s+GIT_TAG\s+(\S+)'

  cpu linux/arm64:
    kernels:
      # Graviton 3 and later.
      env: {VLLM_CPU_ARM_BF16: "1", VLLM_CPU_ARM_I8MM: "1"}
      inputs:
        FETCHCONTENT_SOURCE_DIR_ONEDNN:
          source: {git: "https://github.com/oneapi-src/oneDNN.git", ref: 9c5be1cc59e368aebf0909e6cf20f981ea61462a}
          named_in: cmake/cpu_extension.cmake
          ref_pattern: 'oneDNN\.git\s+GIT_TAG\s+(\S+)'
        ACL_ROOT_DIR:
          source: {git: "https://github.com/ARM-software/ComputeLibrary.git", ref: v52.6.0}
          named_in: cmake/cpu_extension.cmake
          ref_pattern: 'ComputeLibrary\.git\s+GIT_TAG\s+(\S+)'

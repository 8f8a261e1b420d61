source: {sdist: flash-attn==2.8.3}
provides: flash-attn
imports: flash_attn
backends: [cuda, rocm]
needs: [torch]
python_packages: [ninja, packaging, psutil]
build: |
  # For CUDA it asks for C++17, which the headers of torch 2.14 refuse. Without that, torch picks
  # the standard. Composable Kernel is built as C++17, as upstream does.
  [ "$KILN_BACKEND" != cuda ] || sed -i 's/"-std=c++17",\?//g' setup.py
  # On CUDA it has a list of its own, spelled 80;90.
  export FLASH_ATTN_CUDA_ARCHS="$(echo "$KILN_GPU_ARCHS" | tr -d .)"
  BUILD_TARGET="$KILN_BACKEND" python setup.py bdist_wheel --dist-dir "$KILN_OUT"
env:
  # Otherwise it tries to download a prebuilt wheel.
  FLASH_ATTENTION_FORCE_BUILD: "TRUE"
disk: 5GB
gpu_libraries: flash_attn_2_cuda*
runtime:
  python_packages: [einops]
when:
  rocm:
    source:
      git: https://github.com/Dao-AILab/flash-attention.git
      ref: 0e60e39473e8df549a20fb5353760f7a65b30e2d
    submodules: [csrc/composable_kernel]
    supported_gpu_archs: [gfx90a, gfx942, gfx950]
    memory_per_job: 3GiB
  cuda:
    submodules: [csrc/cutlass]
    # The code for 8.0 also runs on 8.6 and 8.9.
    supported_gpu_archs: 8.0 9.0 10.0 12.0
    env: {NVCC_THREADS: "1"}
    memory_per_job: 5GiB

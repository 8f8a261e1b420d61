extends: nvidia-cuda
description: CUDA 12.9
image: nvidia/cuda:12.9.1-cudnn-devel-ubuntu22.04
glibc: 2.35
gpu_archs: >-
  7.0 7.2 7.5 8.0 8.6 8.7 8.9 9.0 9.0a 10.0 10.0a 10.0f 10.1 10.1a 10.1f 10.3 10.3a 10.3f
  12.0 12.0a 12.0f 12.1 12.1a 12.1f
local_version: cu129
runtime:
  image: nvidia/cuda:12.9.1-cudnn-runtime-ubuntu24.04
  # FlashInfer and DeepGEMM compile kernels while they serve. torch's profiler links to CUPTI.
  packages:
    [cuda-cuobjdump-12-9, cuda-cupti-12-9, cuda-nvcc-12-9, cuda-nvrtc-dev-12-9, libcublas-dev-12-9,
     libcurand-dev-12-9]

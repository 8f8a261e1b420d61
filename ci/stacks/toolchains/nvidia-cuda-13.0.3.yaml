extends: nvidia-cuda
description: CUDA 13.0
image: nvidia/cuda:13.0.3-cudnn-devel-ubuntu22.04
glibc: 2.35
gpu_archs: >-
  7.5 8.0 8.6 8.7 8.8 8.9 9.0 9.0a 10.0 10.0a 10.0f 10.3 10.3a 10.3f 11.0 11.0a 11.0f
  12.0 12.0a 12.0f 12.1 12.1a 12.1f
local_version: cu130
runtime:
  image: nvidia/cuda:13.0.3-cudnn-runtime-ubuntu24.04
  # FlashInfer and DeepGEMM compile kernels while they serve. torch's profiler links to CUPTI.
  packages:
    [cuda-cuobjdump-13-0, cuda-cupti-13-0, cuda-nvcc-13-0, cuda-nvrtc-dev-13-0, libcublas-dev-13-0,
     libcurand-dev-13-0]

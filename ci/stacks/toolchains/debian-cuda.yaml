extends: debian-cpu
description: CUDA 13.0
backend: cuda
gpu_archs: >-
  7.5 8.0 8.6 8.7 8.8 8.9 9.0 9.0a 10.0 10.0a 10.0f 10.3 10.3a 10.3f 11.0 11.0a 11.0f
  12.0 12.0a 12.0f 12.1 12.1a 12.1f
python_packages: ["cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"]
setup:
  # NVIDIA's wheels lack the names that build systems look for.
  - ln -s /opt/venv/lib/python3*/site-packages/nvidia/cu13 /usr/local/cuda
  - ln -s lib /usr/local/cuda/lib64
  - ln -s libcudart.so.13 /usr/local/cuda/lib/libcudart.so
local_version: cu130
external_libraries:
  [libcuda.so*, libcudart.so*, libcublas*, libcudnn*, libcufft*, libcurand*, libcusolver*,
   libcusparse*, libnccl*, libnvJitLink*, libnvidia-*, libnvrtc*]
env:
  CUDA_HOME: /usr/local/cuda

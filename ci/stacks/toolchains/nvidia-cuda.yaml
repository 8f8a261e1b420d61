# What NVIDIA's images share. Name nvidia-cuda-VERSION, or extend this with two images of your own.
extends: ubuntu-cpu
description: CUDA
backend: cuda
env:
  CUDA_HOME: /usr/local/cuda
external_libraries:
  [libcuda.so*, libcudart.so*, libcublas*, libcudnn*, libcufft*, libcufile*, libcurand*, libcusolver*,
   libcusparse*, libnccl*, libnvJitLink*, libnvidia-*, libnvrtc*]
runtime:
  env:
    CUDA_HOME: /usr/local/cuda

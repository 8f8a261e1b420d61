# What NVIDIA's images share. Name nvidia-cuda-VERSION, or extend this with two images of your own.
extends: ubuntu-cpu
description: CUDA
backend: cuda
disk: 30GB
env:
  CUDA_HOME: /usr/local/cuda
external_libraries:
  [libcuda.so*, libcudart.so*, libcublas*, libcudnn*, libcufft*, libcufile*, libcurand*, libcusolver*,
   libcusparse*, libnccl*, libnvJitLink*, libnvidia-*, libnvjpeg*, libnvrtc*]
runtime:
  before_packages:
    # NVIDIA's images hold libcublas and others at one version, and the newest headers ask for the
    # newest library. This makes apt prefer the held version for each package of the same family.
    - |
      for name in $(apt-mark showhold); do
        printf 'Package: %s*\nPin: version %s\nPin-Priority: 990\n\n' \
          "${name%%[-0-9]*}" "$(dpkg-query --show --showformat='${Version}' "$name")"
      done > /etc/apt/preferences.d/held-versions
  env:
    CUDA_HOME: /usr/local/cuda

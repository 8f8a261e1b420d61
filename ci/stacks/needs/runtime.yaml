# What an image needs in order to run a Python package, however the package got there.
#
#   distributions, backends  The entry holds for an image with such a package, or for such a variant.
#   packages                 System packages, each with a shell command that succeeds if the image
#                            does not need it. {python} is the version of the image's Python.
#   env                      Variables that the base image or the stack may override.
#   search_paths             Folders to append to a variable, whatever else sets it.

# Triton and torch.compile build a small extension when a kernel first runs.
triton:
  distributions:
    [triton, triton-ascend, triton-cpu, triton-nightly, triton-rocm, triton-xpu, pytorch-triton,
     pytorch-triton-*, amd-triton, fbtriton, flagtree, tokenspeed-triton]
  packages:
    g++: echo '#include <stdlib.h>' | gcc -E - && echo '#include <string>' | g++ -E -x c++ -
    python{python}-dev: >-
      test -f "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"

cuda:
  backends: [cuda]
  distributions:
    [cuda-bindings, cuda-core, cuda-python, cuda-toolkit, cupy, cupy-cuda*, jax-cuda*, numba-cuda,
     nvidia-cublas*, nvidia-cuda-*, nvidia-ml-py, nvidia-nccl*, onnxruntime-gpu, pycuda, pynvml,
     tensorrt*]
  # What NVIDIA's container toolkit is to mount.
  env:
    NVIDIA_VISIBLE_DEVICES: all
    NVIDIA_DRIVER_CAPABILITIES: compute,utility
  # Where hosts without that toolkit, such as GKE's, mount the driver and nvidia-smi.
  search_paths:
    LD_LIBRARY_PATH: [/usr/local/nvidia/lib, /usr/local/nvidia/lib64]
    PATH: [/usr/local/nvidia/bin]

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
  # A link leads somewhere once its library is installed, as by cuda-toolkit[cublas] or with torch.
  - |
    for name in cublas.so.13 cublasLt.so.13 cudart.so.13 cufft.so.12 cufile.so.0 cupti.so.13 \
        curand.so.10 cusolver.so.12 cusparse.so.12 nvJitLink.so.13 nvjpeg.so.13 nvrtc.so.13; do
      ln -s "lib$name" "/usr/local/cuda/lib/lib${name%.*}"
    done
  # They also lack the stub that stands for the driver while linking. 34 is CUDA_ERROR_STUB_LIBRARY.
  - |
    cd /usr/local/cuda && mkdir -p lib/stubs
    grep -oE '\bcu[A-Z]\w+' include/cuda.h | sort -u |
      awk '{ for (n = split(",_ptds,_ptsz", ends, ","); n; n--) names[$1 ends[n]] }
        END { for (name in names) print "int " name "(void) { return 34; }" }' | sort |
      gcc -shared -fPIC -x c - -Wl,-soname,libcuda.so.1 -o lib/stubs/libcuda.so
disk: 4GB
local_version: cu130
external_libraries:
  [libcuda.so*, libcudart.so*, libcublas*, libcudnn*, libcufft*, libcurand*, libcusolver*,
   libcusparse*, libnccl*, libnvJitLink*, libnvidia-*, libnvrtc*]
env:
  CUDA_HOME: /usr/local/cuda
  LIBRARY_PATH: /usr/local/cuda/lib:/usr/local/cuda/lib/stubs

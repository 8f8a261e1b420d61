# Earlier wheels need a function that torch 2.13 no longer has.
source: {wheel: lmcache==0.5.4}
provides: lmcache
imports: lmcache
backends: [cuda]
platforms: [linux/amd64]
optional: true
image_only: true
gpu_libraries: lmcache/cuda_ops*
when:
  # That wheel needs CUDA 13.
  nvidia-cuda-12.9.1:
    source: {sdist: lmcache==0.5.4}
    needs: [torch]
    env: {BUILD_WITH_CUDA: "1", LMCACHE_CUDA_MAJOR: "12"}
    memory_per_job: 4GiB
    runtime:
      requirements: [requirements/common.txt, requirements/cuda12_core.txt]

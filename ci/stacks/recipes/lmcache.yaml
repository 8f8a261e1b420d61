source: {wheel: lmcache==0.5.3}
backends: [cuda]
platforms: [linux/amd64]
optional: true
image_only: true
gpu_libraries: lmcache/c_ops*
when:
  nvidia-cuda-13.0.3:
    imports: lmcache
  nvidia-cuda-12.9.1:
    # Later releases need CUDA 13.
    source: {wheel: lmcache==0.4.4}
    # This release has no kernels for 12.0.
    missing_gpu_archs: {lmcache/c_ops*: [12.0]}

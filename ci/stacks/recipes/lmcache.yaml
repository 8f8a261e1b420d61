source: {wheel: lmcache==0.5.3}
backends: [cuda]
platforms: [linux/amd64]
optional: true
image_only: true
when:
  nvidia-cuda-12.9.1:
    # Later releases need CUDA 13.
    source: {wheel: lmcache==0.4.4}

# It compiles its kernels when they first run, with the image's nvcc.
source: {sdist: flashinfer-python==0.7.0.post1}
provides: flashinfer-python
imports: flashinfer
backends: [cuda]
env:
  FLASHINFER_BUILD_NO_PIP: "1"
  BUILD_NVEP: "0"
runtime:
  requirements: requirements.txt

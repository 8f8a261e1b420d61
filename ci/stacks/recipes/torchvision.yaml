source: {git: "https://github.com/pytorch/vision.git", ref: v0.28.0}
provides: torchvision
needs: [torch]
packages: [libjpeg-dev]
build: |
  export BUILD_VERSION="${KILN_VERSION:-$(cat version.txt)}"
  python setup.py bdist_wheel --dist-dir "$KILN_OUT"
memory_per_job: 3GiB
runtime:
  packages: [libjpeg8]
  python_packages: [numpy, pillow]
when:
  cuda:
    # Otherwise it compiles its GPU operators only where it finds a GPU.
    env: {FORCE_CUDA: "1"}

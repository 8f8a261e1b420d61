# Wheels are compiled on Ubuntu 22.04, so that they need no glibc after 2.35.
description: Ubuntu 22.04, GCC 12
backend: cpu
image: ubuntu:22.04
glibc: 2.35
python: 3.12
before_packages: &python
  # Ubuntu 22.04 has no Python 3.12 of its own.
  - |
    grep -q 'VERSION_ID="22.04"' /etc/os-release || exit 0
    export DEBIAN_FRONTEND=noninteractive
    apt-get update
    apt-get install --yes --no-install-recommends ca-certificates gnupg software-properties-common
    # Launchpad often fails to answer.
    for pause in 5 15 45 none; do
      add-apt-repository --yes ppa:deadsnakes/ppa && break
      [ $pause != none ] || exit 1
      sleep $pause
    done
    apt-get purge --yes --autoremove software-properties-common
    rm -rf /var/lib/apt/lists/*
packages: [ca-certificates, g++, g++-12, git, make, pkg-config, python3.12-dev, python3.12-venv]
python_packages: [build, cmake<4, hatchling, ninja, sccache==0.16.0, setuptools<80, wheel]
setup:
  - update-alternatives --install /usr/bin/gcc gcc /usr/bin/gcc-12 12 --slave /usr/bin/g++ g++ /usr/bin/g++-12
# torch's own libraries, but not libtorchaudio or libtorchcodec.
external_libraries: [libtorch.so*, libtorch_*, libc10.so*, libc10_*]
runtime:
  before_packages: *python
  # Triton and torch.compile build a small extension when a kernel first runs.
  packages: [ca-certificates, g++, libgomp1, python3.12-dev, python3.12-venv]

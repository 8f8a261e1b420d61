description: Debian 13, GCC 14
backend: cpu
image: debian:13-slim
glibc: 2.41
python: 3.13
disk: 3GB
packages: [ca-certificates, cmake, g++, git, make, ninja-build, python3-dev, python3-venv]
# Debian's sccache is built without S3.
python_packages: [build, hatchling, sccache==0.16.0, setuptools, wheel]
# The stack's torch is the only one that a process may load.
external_libraries: [libtorch.so*, libtorch_*, libc10.so*, libc10_*]
runtime:
  packages: [ca-certificates, libgomp1, python3, python3-venv]

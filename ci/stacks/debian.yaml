# The stack that needs package mirrors only. Debian's torch is CPU-only, so the rocm and cuda images
# hold GPU kernels but serve on the CPU.
name: debian

variants:
  rocm: {toolchain: debian-rocm, gpu_archs: [gfx90a, gfx942, gfx1100]}
  cuda: {toolchain: debian-cuda, gpu_archs: 8.0 9.0 10.0+PTX}
  cpu: {toolchain: debian-cpu, platforms: [linux/amd64, linux/arm64]}

components:
  msgspec:
    source: {sdist: msgspec==0.23.0}
    provides: msgspec
  amdsmi:
    # The bindings must be of the same release as Debian's library.
    source: {sdist: amdsmi==6.1.2}
    variants: [rocm]
    imports: amdsmi
    runtime:
      packages: [libamd-smi0]
      python_packages: [clang, pyyaml]
      # They load $ROCM_PATH/lib/libamd_smi.so.
      setup: [ln -s /usr/lib/*/libamd_smi.so.0 /usr/lib/libamd_smi.so]
      env: {ROCM_PATH: /usr}

engine:
  recipe: ember
  needs: [msgspec]

runtime:
  # Without OpenBLAS, torch gets the reference BLAS, which is many times slower.
  packages: [libopenblas0-openmp, python3-torch]
  entrypoint: [ember, serve]
  cmd: [demo, --host, 0.0.0.0]
  ports: [8000]
  healthcheck: {command: [ember, health], start_period: 15m}
  check: [python, -m, ember, info]
  labels:
    org.opencontainers.image.description: The ember inference engine on Debian 13

checks:
  # Debian's torch pins another sympy than Debian ships, and uses setuptools only to compile.
  conflicts: {torch: [setuptools, sympy]}

# PyTorch's own torch and triton under ember. Only ember is compiled, and its images serve on a GPU.
name: prebuilt

variants:
  cuda: {toolchain: debian-cuda, gpu_archs: 7.5 8.0 9.0 10.0 12.0+PTX}
  # Never built. ember shares torch's HIP runtime, so Debian's older ROCm cannot compile it.
  rocm: {toolchain: amd-hip, gpu_archs: [gfx90a, gfx942, gfx950, gfx1100, gfx1201]}

components:
  torch:
    imports: torch
    runtime: {python_packages: [numpy]}
    when:
      cuda:
        # For CUDA 13.0, whose libraries it requires as wheels.
        source: {wheel: torch==2.11.0}
        gpu_libraries: torch/lib/libtorch_cuda.so
      rocm:
        source: {wheel: torch==2.11.0+rocm7.2, index: torch-rocm}
        gpu_libraries: torch/lib/libtorch_hip.so
  triton:
    imports: triton
    when:
      cuda: {source: {wheel: triton==3.6.0}}
      rocm: {source: {wheel: triton-rocm==3.6.0, index: torch-rocm}}

engine: {recipe: ember}

runtime:
  entrypoint: [ember, serve]
  cmd: [demo, --host, 0.0.0.0]
  ports: [8000]
  healthcheck: {command: [ember, health], start_period: 15m}
  check: [python, -m, ember, info]
  labels:
    org.opencontainers.image.description: The ember inference engine on PyTorch's own torch
  when:
    cuda:
      env:
        # The oldest driver that NVIDIA's container toolkit may accept for this torch.
        NVIDIA_REQUIRE_CUDA: cuda>=13.0

when:
  rocm:
    notice: >-
      This variant has never been built or run. It takes torch and triton from PyTorch's package
      index for ROCm 7.2, whose address goes in KILN_INDEX_TORCH_ROCM. See docs/production.md.

# The production bases from source, under ember. It ships without a lock, and locks on first use.
name: release
notice: >-
  This stack compiles torch and the other bases from source. With empty caches, expect about six
  hours on a large machine. For a build of a few minutes, pass --stack debian.

variants:
  rocm:
    toolchain: amd-rocm
    gpu_archs: [gfx90a, gfx942, gfx950, gfx1100, gfx1101, gfx1150, gfx1151, gfx1200, gfx1201]
  cuda: &cuda
    toolchain: nvidia-cuda-13.0.3
    platforms: [linux/amd64, linux/arm64]
    gpu_archs: 7.5 8.0 8.6 8.9 9.0 10.0 12.0
    when:
      linux/arm64: {gpu_archs: 8.0 8.7 8.9 9.0 10.0 12.0}
      linux/arm64 nvidia-cuda-13.0.3: {gpu_archs+: [11.0]}
  cuda{cuda}-ubuntu{ubuntu}:
    <<: *cuda
    matrix: {cuda: [12.9.1, 13.0.3], ubuntu: [22.04, 24.04]}
    toolchain:
      extends: nvidia-cuda-{cuda}
      runtime: {image: "nvidia/cuda:{cuda}-cudnn-runtime-ubuntu{ubuntu}"}
  cpu:
    toolchain: ubuntu-cpu
    platforms: [linux/amd64, linux/arm64]

components:
  torch: {recipe: torch}
  torchvision: {recipe: torchvision}
  torchaudio: {recipe: torchaudio}
  triton: {recipe: triton}
  triton-kernels: {recipe: triton-kernels}
  amdsmi: {recipe: amdsmi}
  flash-attn: {recipe: flash-attn}
  aiter: {recipe: aiter}
  mori: {recipe: mori}
  ucx: {recipe: ucx}
  nixl: {recipe: nixl}
  flashinfer: {recipe: flashinfer}
  flashinfer-cubins: {recipe: flashinfer-cubins}
  gdrcopy: {recipe: gdrcopy}
  lmcache: {recipe: lmcache}
  mooncake: {recipe: mooncake}

engine: {recipe: ember}

runtime:
  entrypoint: [ember, serve]
  cmd: [demo, --host, 0.0.0.0]
  ports: [8000]
  healthcheck: {command: [ember, health], start_period: 15m}
  check: [python, -m, ember, info]

ci: {large: true}

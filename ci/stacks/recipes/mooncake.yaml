# Earlier releases have no modules for torch 2.13.
source: {wheel: mooncake-transfer-engine-cuda13==0.3.13.post1}
backends: [cuda]
optional: true
image_only: true
imports: mooncake
# It has one of these for each torch, and imports the one that fits.
optional_libraries: mooncake/pg_*
# Only its expert-parallel and process-group libraries hold GPU code, for a few GPUs.
missing_gpu_archs: {mooncake/libmooncake_*_device.so: "*"}
runtime:
  # ibverbs-providers has libmlx5.
  packages: [ibverbs-providers, libcurl4, libibverbs1, libnuma1]
when:
  nvidia-cuda-12.9.1:
    source: {wheel: mooncake-transfer-engine==0.3.13.post1}

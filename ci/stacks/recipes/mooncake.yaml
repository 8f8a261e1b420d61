source: {wheel: mooncake-transfer-engine-cuda13==0.3.12}
backends: [cuda]
optional: true
image_only: true
imports: mooncake
# Only its expert-parallel and process-group modules hold GPU code, which is for 8.0 and 9.0.
missing_gpu_archs: {mooncake/ep_*: "*", mooncake/pg_*: "*"}
when:
  nvidia-cuda-12.9.1:
    source: {wheel: mooncake-transfer-engine==0.3.12}

source: {wheel: mooncake-transfer-engine-cuda13==0.3.12}
backends: [cuda]
optional: true
image_only: true
when:
  nvidia-cuda-12.9.1:
    source: {wheel: mooncake-transfer-engine==0.3.12}

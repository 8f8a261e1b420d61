# The precompiled kernels that FlashInfer would download while it serves, for air-gapped use.
prefix: /opt/flashinfer-cubins
backends: [cuda]
optional: true
needs: [flashinfer, torch]
network: true
build: FLASHINFER_CUBIN_DIR="$KILN_OUT/opt/flashinfer-cubins" python -m flashinfer download-cubin
missing_gpu_archs: {"*": "*"}
runtime:
  env: {FLASHINFER_CUBIN_DIR: /opt/flashinfer-cubins}

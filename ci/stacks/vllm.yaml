# The bases of `release`, under vLLM.
extends: release
name: vllm
default_variant: cuda

engine: {recipe: vllm}

runtime:
  entrypoint: [vllm, serve]
  check: null

# What this repository's own CI builds and tests: ember, on the stack that a hosted runner can finish.
extends: debian
name: ember

tests:
  files: [engine/tests]
  # transformers needs an older tokenizers than the image has.
  python_packages: [pytest, "tokenizers<1", "transformers>=5"]
  run_all: [/ci/, /docker/, /bake/]
  areas:
    kernels:
      command: pytest engine/tests/test_kernels.py engine/tests/test_library.py
      paths: [/csrc/, /engine/]
      timeout: 15m
    engine:
      command: >-
        pytest -p kiln_shard engine/tests --ignore-glob "*/test_kernels.py"
        --ignore-glob "*/test_library.py" --ignore-glob "*/test_gpu.py"
      paths: [/csrc/, /engine/]
      timeout: 15m
      shards: 2
  benchmarks:
    kernels: {command: ember bench --json --mib 8, higher: "kernels.*.speedup", threshold: 10%}

ci:
  builder: bake
  timeout: 1h
  secrets: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_USER, REGISTRY_PASSWORD]
  setup:
    - make .venv/installed
    - export PATH="$PWD/.venv/bin:$PATH"
    # This pins Debian's image, for as long as the lock lacks it.
    - kiln lock --stack kiln.ci.yaml
    - |-
      if [ -n "$REGISTRY_PASSWORD" ]; then
        docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
      fi

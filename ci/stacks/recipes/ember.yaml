source: {path: engine, exclude: [/tests], verbatim: ["*.py"]}
kernels:
  source: {path: csrc}
  build: >-
    cmake -B /build/cmake -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$KILN_OUT"
    -DEMBER_BACKEND="$KILN_BACKEND" -DCMAKE_HIP_ARCHITECTURES="$KILN_GPU_ARCHS" &&
    cmake --build /build/cmake &&
    cmake --install /build/cmake --strip
  memory_per_job: 1GiB
  gpu_libraries: ember/lib/*
  # torch brings it.
  external_libraries: libgomp.so.1
runtime:
  python_packages: [huggingface-hub, jinja2, msgspec, safetensors, starlette, tokenizers, uvicorn]

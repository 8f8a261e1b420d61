# The bindings come with ROCm, and must match its library.
provides: amdsmi
backends: [rocm]
build: |
  cp -R /opt/rocm/share/amd_smi/. .
  python -m build --wheel --no-isolation --skip-dependency-check --outdir "$KILN_OUT"
external_libraries: "!libamd_smi*"

source: {git: "https://github.com/pytorch/audio.git", ref: v2.11.0}
provides: torchaudio
imports: torchaudio
needs: [torch]
build: |
  export BUILD_VERSION="${KILN_VERSION:-$(cat version.txt)}"
  python setup.py bdist_wheel --dist-dir "$KILN_OUT"
memory_per_job: 3GiB
when:
  cuda:
    gpu_libraries: torchaudio/lib/libtorchaudio*
  # The same compiler as torch's.
  amd-rocm:
    packages+: [g++-13]
    env: {CC: gcc-13, CXX: g++-13}

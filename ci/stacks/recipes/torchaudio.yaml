source: {git: "https://github.com/pytorch/audio.git", ref: v2.11.0}
provides: torchaudio
needs: [torch]
build: |
  export BUILD_VERSION="${KILN_VERSION:-$(cat version.txt)}"
  python setup.py bdist_wheel --dist-dir "$KILN_OUT"
memory_per_job: 3GiB

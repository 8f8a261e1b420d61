# Kiln's own tests. kiln.yml, which is generated, builds and tests ember with kiln.
name: tests
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  DO_NOT_TRACK: "1"
  # The tests' servers are on the loopback.
  KILN_NETWORK: host
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        builder: [bake, dagger]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@f457c30a868e4760d3a6fcea5f25dc655b8edf39 # v3
      - name: Add a registry, QEMU and Docker's containerd image store
        run: |
          sudo systemctl mask docker-registry
          sudo apt-get update
          sudo apt-get install --yes docker-registry qemu-user-static
          echo '{"features": {"containerd-snapshotter": true}}' | sudo tee /etc/docker/daemon.json
          sudo systemctl restart docker
      - if: matrix.builder == 'bake'
        run: .ci/run && make test-slow
      - if: matrix.builder == 'dagger'
        name: Test on Dagger's official release
        run: |
          curl --fail --silent --show-error --location https://dl.dagger.io/dagger/install.sh --output "$RUNNER_TEMP/install.sh"
          BIN_DIR="$RUNNER_TEMP/bin" DAGGER_VERSION=0.21.8 sh "$RUNNER_TEMP/install.sh"
          PATH="$RUNNER_TEMP/bin:$PATH" make test-dagger

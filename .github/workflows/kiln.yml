# Written by: kiln pipeline github --stack=kiln.ci.yaml
# `plan` finds the jobs that this run needs, and gives each stage its matrix, as the output of the
# stage's name. A row is [job IDs, runner labels, minutes]. A stage without rows is skipped.
# Beside each job are its secrets, and the permissions that its token has to write.
# No job changes a public name.
name: kiln ember
'on':
  push:
    branches: [main]
    tags: [v*]
  pull_request: {}
  merge_group: {}
  schedule:
  - cron: 17 3 * * *
  workflow_dispatch:
    inputs:
      version:
        description: 'To release: the version that this commit''s tag names'
      gpu_archs:
        description: 'For a release: GPUs instead of the stack''s, as in gfx942 9.0a'
      force:
        description: 'For a release: rebuild every wheel'
        type: boolean
      nightly:
        description: Publish a nightly
        type: boolean
permissions:
  contents: read
concurrency:
  group: kiln ember ${{ github.event.number || github.run_id }}
  cancel-in-progress: true
defaults:
  run:
    shell: bash
env:
  KILN_STORE: ${{ vars.KILN_STORE }}
  KILN_IMAGE_STORE: ${{ vars.KILN_IMAGE_STORE }}
  KILN_SCCACHE: ${{ vars.KILN_SCCACHE }}
  KILN_LAYER_CACHE: ${{ vars.KILN_LAYER_CACHE }}
  KILN_NIGHTLY: ${{ inputs.nightly }}
jobs:
  plan: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    outputs:
      version: ${{ steps.plan.outputs.version }}
      release: ${{ steps.plan.outputs.release }}
      gpu_archs: ${{ steps.plan.outputs.gpu_archs }}
      force: ${{ steps.plan.outputs.force }}
      wave1--rocm: ${{ steps.plan.outputs.wave1--rocm }}
      wave2--rocm: ${{ steps.plan.outputs.wave2--rocm }}
      wave3--rocm: ${{ steps.plan.outputs.wave3--rocm }}
      wave4--rocm: ${{ steps.plan.outputs.wave4--rocm }}
      package--rocm: ${{ steps.plan.outputs.package--rocm }}
      test--rocm: ${{ steps.plan.outputs.test--rocm }}
      wave1--cuda: ${{ steps.plan.outputs.wave1--cuda }}
      wave2--cuda: ${{ steps.plan.outputs.wave2--cuda }}
      wave3--cuda: ${{ steps.plan.outputs.wave3--cuda }}
      wave4--cuda: ${{ steps.plan.outputs.wave4--cuda }}
      package--cuda: ${{ steps.plan.outputs.package--cuda }}
      test--cuda: ${{ steps.plan.outputs.test--cuda }}
      wave1--cpu: ${{ steps.plan.outputs.wave1--cpu }}
      wave2--cpu: ${{ steps.plan.outputs.wave2--cpu }}
      wave3--cpu: ${{ steps.plan.outputs.wave3--cpu }}
      wave4--cpu: ${{ steps.plan.outputs.wave4--cpu }}
      package--cpu: ${{ steps.plan.outputs.package--cpu }}
      test--cpu: ${{ steps.plan.outputs.test--cpu }}
    steps:
    - &checkout
      uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - id: plan
      run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline github --stack=kiln.ci.yaml --matrices=46293bbe4d7130a2 >>"$GITHUB_OUTPUT"
      env:
        KILN_INPUT_VERSION: ${{ inputs.version }}
        KILN_INPUT_RELEASE: ${{ inputs.version != '' }}
        KILN_INPUT_GPU_ARCHS: ${{ inputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ inputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
  wave1--rocm: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build rocm, wave 1
    needs: [plan]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave1--rocm != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave1--rocm) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: &steps1
    - name: Free disk space, and give Docker the containerd image store
      if: runner.environment == 'github-hosted'
      run: |-
        sudo rm -rf /usr/local/{lib/android,.ghcup} /usr/share/{dotnet,swift} &>/dev/null &
        settings=$(sudo cat /etc/docker/daemon.json || echo '{}')
        jq '.features["containerd-snapshotter"] = true' <<<"$settings" | sudo tee /etc/docker/daemon.json
        sudo systemctl restart docker
    - *checkout
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        IFS=' ' read -ra ids <<<"$KILN_JOB_IDS"
        for id in "${ids[@]}"; do kiln pipeline job "$id" --stack=kiln.ci.yaml --retries=2 || exit; done
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
        KILN_JOB_IDS: ${{ join(matrix.row[0], ' ') }}
    - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
      if: always()
      with:
        name: ${{ matrix.row[0][0] }}
        path: .kiln/jobs
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  wave2--rocm: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build rocm, wave 2
    needs: [plan, wave1--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave2--rocm != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave2--rocm) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave3--rocm: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build rocm, wave 3
    needs: [plan, wave1--rocm, wave2--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave3--rocm != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave3--rocm) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave4--rocm: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build rocm, wave 4
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave4--rocm != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave4--rocm) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  package--rocm: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Package and stage rocm
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm, wave4--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.package--rocm != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.package--rocm) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  test--rocm: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Test rocm
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm, wave4--rocm, package--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.test--rocm != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.test--rocm) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave1--cuda: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cuda, wave 1
    needs: [plan]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave1--cuda != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave1--cuda) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave2--cuda: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cuda, wave 2
    needs: [plan, wave1--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave2--cuda != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave2--cuda) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave3--cuda: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cuda, wave 3
    needs: [plan, wave1--cuda, wave2--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave3--cuda != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave3--cuda) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave4--cuda: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cuda, wave 4
    needs: [plan, wave1--cuda, wave2--cuda, wave3--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave4--cuda != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave4--cuda) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  package--cuda: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Package and stage cuda
    needs: [plan, wave1--cuda, wave2--cuda, wave3--cuda, wave4--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.package--cuda != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.package--cuda) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  test--cuda: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Test cuda
    needs: [plan, wave1--cuda, wave2--cuda, wave3--cuda, wave4--cuda, package--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.test--cuda != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.test--cuda) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave1--cpu: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cpu, wave 1
    needs: [plan]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave1--cpu != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave1--cpu) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave2--cpu: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cpu, wave 2
    needs: [plan, wave1--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave2--cpu != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave2--cpu) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave3--cpu: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cpu, wave 3
    needs: [plan, wave1--cpu, wave2--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave3--cpu != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave3--cpu) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  wave4--cpu: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Build cpu, wave 4
    needs: [plan, wave1--cpu, wave2--cpu, wave3--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave4--cpu != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.wave4--cpu) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  package--cpu: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Package and stage cpu
    needs: [plan, wave1--cpu, wave2--cpu, wave3--cpu, wave4--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.package--cpu != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.package--cpu) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  test--cpu: # Secrets: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, REGISTRY_PASSWORD, REGISTRY_USER. May write: none.
    name: Test cpu
    needs: [plan, wave1--cpu, wave2--cpu, wave3--cpu, wave4--cpu, package--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.test--cpu != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.test--cpu) }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *steps1
  passed: # Secrets: none. May write: none.
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm, wave4--rocm, package--rocm, test--rocm, wave1--cuda, wave2--cuda, wave3--cuda, wave4--cuda, package--cuda, test--cuda, wave1--cpu, wave2--cpu, wave3--cpu, wave4--cpu, package--cpu, test--cpu]
    if: ${{ always() }}
    permissions: {}
    runs-on: ubuntu-24.04
    steps:
    - run: test "$PASSED" = true
      env:
        PASSED: ${{ !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.wave1--rocm != '' && needs.plan.outputs.wave2--rocm != '' && needs.plan.outputs.wave3--rocm != '' && needs.plan.outputs.wave4--rocm != '' && needs.plan.outputs.package--rocm != '' && needs.plan.outputs.test--rocm != '' && needs.plan.outputs.wave1--cuda != '' && needs.plan.outputs.wave2--cuda != '' && needs.plan.outputs.wave3--cuda != '' && needs.plan.outputs.wave4--cuda != '' && needs.plan.outputs.package--cuda != '' && needs.plan.outputs.test--cuda != '' && needs.plan.outputs.wave1--cpu != '' && needs.plan.outputs.wave2--cpu != '' && needs.plan.outputs.wave3--cpu != '' && needs.plan.outputs.wave4--cpu != '' && needs.plan.outputs.package--cpu != '' && needs.plan.outputs.test--cpu != '' }}

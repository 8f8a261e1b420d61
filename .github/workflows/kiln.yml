# Written by: kiln pipeline github --stack=kiln.ci.yaml
# `plan` finds the jobs that this run needs, and fills the matrix of each stage with them. A row is
# [job IDs, runner labels, minutes]. A stage without rows is skipped, and starts no runner.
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
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    outputs:
      due: ${{ steps.plan.outputs.due }}
      version: ${{ steps.plan.outputs.version }}
      release: ${{ steps.plan.outputs.release }}
      gpu_archs: ${{ steps.plan.outputs.gpu_archs }}
      force: ${{ steps.plan.outputs.force }}
    steps:
    - &same1
      uses: actions/checkout@v6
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
        kiln pipeline github --stack=kiln.ci.yaml --matrices=cc87cfd40350d23e >>"$GITHUB_OUTPUT"
      env:
        KILN_INPUT_VERSION: ${{ inputs.version }}
        KILN_INPUT_RELEASE: ${{ inputs.version != '' }}
        KILN_INPUT_GPU_ARCHS: ${{ inputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ inputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
  wave1--rocm:
    needs: [plan]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[0][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[0] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: &same2
    - name: Free disk space, and give Docker the containerd image store
      if: runner.environment == 'github-hosted'
      run: |-
        sudo rm -rf /usr/local/{lib/android,.ghcup} /usr/share/{dotnet,swift} &>/dev/null &
        settings=$(sudo cat /etc/docker/daemon.json || echo '{}')
        jq '.features["containerd-snapshotter"] = true' <<<"$settings" | sudo tee /etc/docker/daemon.json
        sudo systemctl restart docker
    - *same1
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
    - uses: actions/upload-artifact@v6
      if: always()
      with:
        name: ${{ matrix.row[0][0] }}
        path: .kiln/jobs
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  wave2--rocm:
    needs: [plan, wave1--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[1][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[1] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave3--rocm:
    needs: [plan, wave1--rocm, wave2--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[2][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[2] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave4--rocm:
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[3][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[3] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  package--rocm:
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm, wave4--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[4][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[4] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  test--rocm:
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm, wave4--rocm, package--rocm]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[5][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[5] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave1--cuda:
    needs: [plan]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[6][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[6] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave2--cuda:
    needs: [plan, wave1--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[7][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[7] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave3--cuda:
    needs: [plan, wave1--cuda, wave2--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[8][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[8] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave4--cuda:
    needs: [plan, wave1--cuda, wave2--cuda, wave3--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[9][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[9] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  package--cuda:
    needs: [plan, wave1--cuda, wave2--cuda, wave3--cuda, wave4--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[10][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[10] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  test--cuda:
    needs: [plan, wave1--cuda, wave2--cuda, wave3--cuda, wave4--cuda, package--cuda]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[11][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[11] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave1--cpu:
    needs: [plan]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[12][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[12] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave2--cpu:
    needs: [plan, wave1--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[13][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[13] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave3--cpu:
    needs: [plan, wave1--cpu, wave2--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[14][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[14] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  wave4--cpu:
    needs: [plan, wave1--cpu, wave2--cpu, wave3--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[15][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[15] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  package--cpu:
    needs: [plan, wave1--cpu, wave2--cpu, wave3--cpu, wave4--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[16][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[16] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  test--cpu:
    needs: [plan, wave1--cpu, wave2--cpu, wave3--cpu, wave4--cpu, package--cpu]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && fromJSON(needs.plan.outputs.due)[17][0] }}
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.plan.outputs.due)[17] }}
    runs-on: ${{ matrix.row[1] }}
    timeout-minutes: ${{ matrix.row[2] }}
    steps: *same2
  passed:
    needs: [plan, wave1--rocm, wave2--rocm, wave3--rocm, wave4--rocm, package--rocm, test--rocm, wave1--cuda, wave2--cuda, wave3--cuda, wave4--cuda, package--cuda, test--cuda, wave1--cpu, wave2--cpu, wave3--cpu, wave4--cpu, package--cpu, test--cpu]
    if: ${{ always() }}
    permissions: {}
    runs-on: ubuntu-24.04
    steps:
    - run: test "$PASSED" = true
      env:
        PASSED: ${{ !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.due != '' }}

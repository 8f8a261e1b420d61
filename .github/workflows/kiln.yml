# Written by: kiln pipeline github --stack=kiln.ci.yaml
name: kiln ember
'on':
  push:
    branches:
    - main
    tags:
    - v*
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
    - uses: actions/checkout@v6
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
        kiln pipeline github --stack=kiln.ci.yaml --due=73eda756a137611b >>"$GITHUB_OUTPUT"
      env:
        KILN_INPUT_VERSION: ${{ inputs.version }}
        KILN_INPUT_RELEASE: ${{ inputs.version != '' }}
        KILN_INPUT_GPU_ARCHS: ${{ inputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ inputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
  step--rocm--amd64--toolchain:
    name: step rocm amd64 toolchain
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '39f32d5f637c') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--toolchain --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--toolchain
        path: .kiln/jobs/step--rocm--amd64--toolchain
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--rocm--amd64--system:
    name: step rocm amd64 system
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '335feb373a8f') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--system --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--system
        path: .kiln/jobs/step--rocm--amd64--system
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--rocm--amd64--amdsmi:
    name: step rocm amd64 amdsmi
    needs:
    - plan
    - step--rocm--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '3110cf76971b') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--amdsmi --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--amdsmi
        path: .kiln/jobs/step--rocm--amd64--amdsmi
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--rocm--amd64--msgspec:
    name: step rocm amd64 msgspec
    needs:
    - plan
    - step--rocm--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '76ec58f7679b') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--msgspec --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--msgspec
        path: .kiln/jobs/step--rocm--amd64--msgspec
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--rocm--amd64--flash-attn:
    name: step rocm amd64 flash-attn
    needs:
    - plan
    - step--rocm--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '6f4f592ffa0b') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--flash-attn --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--flash-attn
        path: .kiln/jobs/step--rocm--amd64--flash-attn
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--rocm--amd64--kernels:
    name: step rocm amd64 kernels
    needs:
    - plan
    - step--rocm--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '873897ee86c8') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--kernels
        path: .kiln/jobs/step--rocm--amd64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--rocm--amd64--engine:
    name: step rocm amd64 engine
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--kernels
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--flash-attn
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '6484047f6ee1') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--engine --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--engine
        path: .kiln/jobs/step--rocm--amd64--engine
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--rocm--amd64--test-tools:
    name: step rocm amd64 test-tools
    needs:
    - plan
    - step--rocm--amd64--system
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'c939df3d4a5f') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--rocm--amd64--test-tools --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--rocm--amd64--test-tools
        path: .kiln/jobs/step--rocm--amd64--test-tools
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  wheels--rocm--amd64:
    name: wheels rocm amd64
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--flash-attn
    - step--rocm--amd64--kernels
    - step--rocm--amd64--engine
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '2996dbbd8c72') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job wheels--rocm--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: wheels--rocm--amd64
        path: .kiln/jobs/wheels--rocm--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  images--rocm--amd64:
    name: images rocm amd64
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--system
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--flash-attn
    - step--rocm--amd64--kernels
    - step--rocm--amd64--engine
    - step--rocm--amd64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'ca01e545dd21') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job images--rocm--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: images--rocm--amd64
        path: .kiln/jobs/images--rocm--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test-image--rocm--amd64:
    name: test-image rocm amd64
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--system
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--flash-attn
    - step--rocm--amd64--kernels
    - step--rocm--amd64--engine
    - step--rocm--amd64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'beb763dce9af') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test-image--rocm--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test-image--rocm--amd64
        path: .kiln/jobs/test-image--rocm--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--rocm--amd64--kernels:
    name: test rocm amd64 kernels
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--system
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--flash-attn
    - step--rocm--amd64--kernels
    - step--rocm--amd64--engine
    - step--rocm--amd64--test-tools
    - test-image--rocm--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '0f7605e672da') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--rocm--amd64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--rocm--amd64--kernels
        path: .kiln/jobs/test--rocm--amd64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--rocm--amd64--engine--0:
    name: test rocm amd64 engine 0
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--system
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--flash-attn
    - step--rocm--amd64--kernels
    - step--rocm--amd64--engine
    - step--rocm--amd64--test-tools
    - test-image--rocm--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'd2641770b23b') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--rocm--amd64--engine--0 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--rocm--amd64--engine--0
        path: .kiln/jobs/test--rocm--amd64--engine--0
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--rocm--amd64--engine--1:
    name: test rocm amd64 engine 1
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--system
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--flash-attn
    - step--rocm--amd64--kernels
    - step--rocm--amd64--engine
    - step--rocm--amd64--test-tools
    - test-image--rocm--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'cebccbbc131d') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--rocm--amd64--engine--1 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--rocm--amd64--engine--1
        path: .kiln/jobs/test--rocm--amd64--engine--1
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cuda--amd64--toolchain:
    name: step cuda amd64 toolchain
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'dfce4718ada6') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cuda--amd64--toolchain --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cuda--amd64--toolchain
        path: .kiln/jobs/step--cuda--amd64--toolchain
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cuda--amd64--system:
    name: step cuda amd64 system
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'c245c46b4dfd') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cuda--amd64--system --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cuda--amd64--system
        path: .kiln/jobs/step--cuda--amd64--system
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cuda--amd64--msgspec:
    name: step cuda amd64 msgspec
    needs:
    - plan
    - step--cuda--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'ea90fe7a21ca') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cuda--amd64--msgspec --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cuda--amd64--msgspec
        path: .kiln/jobs/step--cuda--amd64--msgspec
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cuda--amd64--kernels:
    name: step cuda amd64 kernels
    needs:
    - plan
    - step--cuda--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'fcb3940ceba1') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cuda--amd64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cuda--amd64--kernels
        path: .kiln/jobs/step--cuda--amd64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cuda--amd64--engine:
    name: step cuda amd64 engine
    needs:
    - plan
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '6a6268d91cd1') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cuda--amd64--engine --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cuda--amd64--engine
        path: .kiln/jobs/step--cuda--amd64--engine
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cuda--amd64--test-tools:
    name: step cuda amd64 test-tools
    needs:
    - plan
    - step--cuda--amd64--system
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '487509cb27ab') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cuda--amd64--test-tools --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cuda--amd64--test-tools
        path: .kiln/jobs/step--cuda--amd64--test-tools
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  wheels--cuda--amd64:
    name: wheels cuda amd64
    needs:
    - plan
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    - step--cuda--amd64--engine
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '60f6d1d45ec1') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job wheels--cuda--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: wheels--cuda--amd64
        path: .kiln/jobs/wheels--cuda--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  images--cuda--amd64:
    name: images cuda amd64
    needs:
    - plan
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--system
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    - step--cuda--amd64--engine
    - step--cuda--amd64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'ee04a556a001') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job images--cuda--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: images--cuda--amd64
        path: .kiln/jobs/images--cuda--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test-image--cuda--amd64:
    name: test-image cuda amd64
    needs:
    - plan
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--system
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    - step--cuda--amd64--engine
    - step--cuda--amd64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'cb80211d3d9d') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test-image--cuda--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test-image--cuda--amd64
        path: .kiln/jobs/test-image--cuda--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cuda--amd64--kernels:
    name: test cuda amd64 kernels
    needs:
    - plan
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--system
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    - step--cuda--amd64--engine
    - step--cuda--amd64--test-tools
    - test-image--cuda--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'b8080e22c22f') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cuda--amd64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cuda--amd64--kernels
        path: .kiln/jobs/test--cuda--amd64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cuda--amd64--engine--0:
    name: test cuda amd64 engine 0
    needs:
    - plan
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--system
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    - step--cuda--amd64--engine
    - step--cuda--amd64--test-tools
    - test-image--cuda--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'c40f54914441') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cuda--amd64--engine--0 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cuda--amd64--engine--0
        path: .kiln/jobs/test--cuda--amd64--engine--0
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cuda--amd64--engine--1:
    name: test cuda amd64 engine 1
    needs:
    - plan
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--system
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    - step--cuda--amd64--engine
    - step--cuda--amd64--test-tools
    - test-image--cuda--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'f45784eaa97b') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cuda--amd64--engine--1 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cuda--amd64--engine--1
        path: .kiln/jobs/test--cuda--amd64--engine--1
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--amd64--toolchain:
    name: step cpu amd64 toolchain
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '4b2fe76a7719') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--amd64--toolchain --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--amd64--toolchain
        path: .kiln/jobs/step--cpu--amd64--toolchain
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--amd64--system:
    name: step cpu amd64 system
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '205d1d66edd2') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--amd64--system --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--amd64--system
        path: .kiln/jobs/step--cpu--amd64--system
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--amd64--msgspec:
    name: step cpu amd64 msgspec
    needs:
    - plan
    - step--cpu--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '7d998e095049') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--amd64--msgspec --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--amd64--msgspec
        path: .kiln/jobs/step--cpu--amd64--msgspec
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--amd64--kernels:
    name: step cpu amd64 kernels
    needs:
    - plan
    - step--cpu--amd64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '24281f0d4350') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--amd64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--amd64--kernels
        path: .kiln/jobs/step--cpu--amd64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--amd64--engine:
    name: step cpu amd64 engine
    needs:
    - plan
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'a73491c1078e') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--amd64--engine --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--amd64--engine
        path: .kiln/jobs/step--cpu--amd64--engine
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--amd64--test-tools:
    name: step cpu amd64 test-tools
    needs:
    - plan
    - step--cpu--amd64--system
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '143e8c848796') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--amd64--test-tools --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--amd64--test-tools
        path: .kiln/jobs/step--cpu--amd64--test-tools
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  wheels--cpu--amd64:
    name: wheels cpu amd64
    needs:
    - plan
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    - step--cpu--amd64--engine
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '5842b3f12b24') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job wheels--cpu--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: wheels--cpu--amd64
        path: .kiln/jobs/wheels--cpu--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  images--cpu--amd64:
    name: images cpu amd64
    needs:
    - plan
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--system
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    - step--cpu--amd64--engine
    - step--cpu--amd64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '8ecfdb0d1bb9') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job images--cpu--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: images--cpu--amd64
        path: .kiln/jobs/images--cpu--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test-image--cpu--amd64:
    name: test-image cpu amd64
    needs:
    - plan
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--system
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    - step--cpu--amd64--engine
    - step--cpu--amd64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '9decfdc79778') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test-image--cpu--amd64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test-image--cpu--amd64
        path: .kiln/jobs/test-image--cpu--amd64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cpu--amd64--kernels:
    name: test cpu amd64 kernels
    needs:
    - plan
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--system
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    - step--cpu--amd64--engine
    - step--cpu--amd64--test-tools
    - test-image--cpu--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '49656500698c') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cpu--amd64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cpu--amd64--kernels
        path: .kiln/jobs/test--cpu--amd64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cpu--amd64--engine--0:
    name: test cpu amd64 engine 0
    needs:
    - plan
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--system
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    - step--cpu--amd64--engine
    - step--cpu--amd64--test-tools
    - test-image--cpu--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '02d0757dd4a9') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cpu--amd64--engine--0 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cpu--amd64--engine--0
        path: .kiln/jobs/test--cpu--amd64--engine--0
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cpu--amd64--engine--1:
    name: test cpu amd64 engine 1
    needs:
    - plan
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--system
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    - step--cpu--amd64--engine
    - step--cpu--amd64--test-tools
    - test-image--cpu--amd64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'cc461516bdf3') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cpu--amd64--engine--1 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cpu--amd64--engine--1
        path: .kiln/jobs/test--cpu--amd64--engine--1
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--arm64--toolchain:
    name: step cpu arm64 toolchain
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '2dc4f9a95224') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--arm64--toolchain --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--arm64--toolchain
        path: .kiln/jobs/step--cpu--arm64--toolchain
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--arm64--system:
    name: step cpu arm64 system
    needs:
    - plan
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '8e73b923917d') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--arm64--system --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--arm64--system
        path: .kiln/jobs/step--cpu--arm64--system
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--arm64--msgspec:
    name: step cpu arm64 msgspec
    needs:
    - plan
    - step--cpu--arm64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '08bc7a51a404') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--arm64--msgspec --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--arm64--msgspec
        path: .kiln/jobs/step--cpu--arm64--msgspec
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--arm64--kernels:
    name: step cpu arm64 kernels
    needs:
    - plan
    - step--cpu--arm64--toolchain
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '20ee704cfb0f') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--arm64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--arm64--kernels
        path: .kiln/jobs/step--cpu--arm64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--arm64--engine:
    name: step cpu arm64 engine
    needs:
    - plan
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '0b2d48f4ad9d') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--arm64--engine --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--arm64--engine
        path: .kiln/jobs/step--cpu--arm64--engine
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  step--cpu--arm64--test-tools:
    name: step cpu arm64 test-tools
    needs:
    - plan
    - step--cpu--arm64--system
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'cc98bde786a5') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job step--cpu--arm64--test-tools --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: step--cpu--arm64--test-tools
        path: .kiln/jobs/step--cpu--arm64--test-tools
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  wheels--cpu--arm64:
    name: wheels cpu arm64
    needs:
    - plan
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    - step--cpu--arm64--engine
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'cf1827c1953b') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job wheels--cpu--arm64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: wheels--cpu--arm64
        path: .kiln/jobs/wheels--cpu--arm64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  images--cpu--arm64:
    name: images cpu arm64
    needs:
    - plan
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--system
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    - step--cpu--arm64--engine
    - step--cpu--arm64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '04c9da286b8a') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job images--cpu--arm64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: images--cpu--arm64
        path: .kiln/jobs/images--cpu--arm64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test-image--cpu--arm64:
    name: test-image cpu arm64
    needs:
    - plan
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--system
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    - step--cpu--arm64--engine
    - step--cpu--arm64--test-tools
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'd3a14b46c07f') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test-image--cpu--arm64 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test-image--cpu--arm64
        path: .kiln/jobs/test-image--cpu--arm64
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cpu--arm64--kernels:
    name: test cpu arm64 kernels
    needs:
    - plan
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--system
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    - step--cpu--arm64--engine
    - step--cpu--arm64--test-tools
    - test-image--cpu--arm64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '614b4a0c930f') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cpu--arm64--kernels --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cpu--arm64--kernels
        path: .kiln/jobs/test--cpu--arm64--kernels
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cpu--arm64--engine--0:
    name: test cpu arm64 engine 0
    needs:
    - plan
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--system
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    - step--cpu--arm64--engine
    - step--cpu--arm64--test-tools
    - test-image--cpu--arm64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, '1566c8a14ea0') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cpu--arm64--engine--0 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cpu--arm64--engine--0
        path: .kiln/jobs/test--cpu--arm64--engine--0
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  test--cpu--arm64--engine--1:
    name: test cpu arm64 engine 1
    needs:
    - plan
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--system
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    - step--cpu--arm64--engine
    - step--cpu--arm64--test-tools
    - test-image--cpu--arm64
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && contains(needs.plan.outputs.due, 'a30d4d6d77ab') }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0
        submodules: recursive
        persist-credentials: false
    - run: |-
        make .venv/installed
        export PATH="$PWD/.venv/bin:$PATH"
        kiln lock --stack kiln.ci.yaml
        if [ -n "$REGISTRY_PASSWORD" ]; then
          docker login "${KILN_IMAGE_STORE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
        fi
        kiln pipeline job test--cpu--arm64--engine--1 --stack=kiln.ci.yaml --retries=2
      env:
        KILN_INPUT_VERSION: ${{ needs.plan.outputs.version }}
        KILN_INPUT_RELEASE: ${{ needs.plan.outputs.release }}
        KILN_INPUT_GPU_ARCHS: ${{ needs.plan.outputs.gpu_archs }}
        KILN_INPUT_FORCE: ${{ needs.plan.outputs.force }}
        AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
        AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
    - uses: actions/upload-artifact@v6
      if: ${{ always() }}
      with:
        name: test--cpu--arm64--engine--1
        path: .kiln/jobs/test--cpu--arm64--engine--1
        include-hidden-files: true
        if-no-files-found: ignore
        overwrite: true
  passed:
    needs:
    - plan
    - step--rocm--amd64--toolchain
    - step--rocm--amd64--system
    - step--rocm--amd64--amdsmi
    - step--rocm--amd64--msgspec
    - step--rocm--amd64--flash-attn
    - step--rocm--amd64--kernels
    - step--rocm--amd64--engine
    - step--rocm--amd64--test-tools
    - wheels--rocm--amd64
    - images--rocm--amd64
    - test-image--rocm--amd64
    - test--rocm--amd64--kernels
    - test--rocm--amd64--engine--0
    - test--rocm--amd64--engine--1
    - step--cuda--amd64--toolchain
    - step--cuda--amd64--system
    - step--cuda--amd64--msgspec
    - step--cuda--amd64--kernels
    - step--cuda--amd64--engine
    - step--cuda--amd64--test-tools
    - wheels--cuda--amd64
    - images--cuda--amd64
    - test-image--cuda--amd64
    - test--cuda--amd64--kernels
    - test--cuda--amd64--engine--0
    - test--cuda--amd64--engine--1
    - step--cpu--amd64--toolchain
    - step--cpu--amd64--system
    - step--cpu--amd64--msgspec
    - step--cpu--amd64--kernels
    - step--cpu--amd64--engine
    - step--cpu--amd64--test-tools
    - wheels--cpu--amd64
    - images--cpu--amd64
    - test-image--cpu--amd64
    - test--cpu--amd64--kernels
    - test--cpu--amd64--engine--0
    - test--cpu--amd64--engine--1
    - step--cpu--arm64--toolchain
    - step--cpu--arm64--system
    - step--cpu--arm64--msgspec
    - step--cpu--arm64--kernels
    - step--cpu--arm64--engine
    - step--cpu--arm64--test-tools
    - wheels--cpu--arm64
    - images--cpu--arm64
    - test-image--cpu--arm64
    - test--cpu--arm64--kernels
    - test--cpu--arm64--engine--0
    - test--cpu--arm64--engine--1
    if: ${{ always() }}
    runs-on: ubuntu-24.04
    steps:
    - run: test "$PASSED" = true
      env:
        PASSED: ${{ !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') && needs.plan.outputs.due != '' }}

# Written by: kiln pipeline github --stack=kiln.ci.yaml --retry
name: kiln ember retry
'on':
  workflow_run:
    workflows:
    - kiln ember
    types:
    - completed
permissions:
  actions: write
  checks: read
jobs:
  retry:
    if: github.event.workflow_run.conclusion == 'failure' && github.event.workflow_run.run_attempt < 3
    runs-on: ubuntu-24.04
    steps:
    - run: |
        lost='lost communication with the server|received a shutdown signal'
        failed='.jobs[] | select(.conclusion == "failure") | .id'
        for job in $(gh api --paginate "repos/$GH_REPO/actions/runs/$RUN/jobs" --jq "$failed"); do
          said=$(gh api "repos/$GH_REPO/check-runs/$job/annotations" --jq '.[].message')
          if grep -qE "$lost" <<<"$said"; then exec gh run rerun "$RUN" --failed; fi
        done
      env:
        GH_TOKEN: ${{ github.token }}
        GH_REPO: ${{ github.repository }}
        RUN: ${{ github.event.workflow_run.id }}

# Fails when a patch no longer fits the newest releases.
name: Upstream

on:
  schedule:
    - cron: 17 5 * * 1
  workflow_dispatch:

permissions:
  contents: read

jobs:
  patches:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Try the patches
        run: scripts/run patches --vllm latest --flashinfer latest --summary "$GITHUB_STEP_SUMMARY"

name: Tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: tests ${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install actionlint
        run: |
          GOBIN=$RUNNER_TEMP go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          sudo install "$RUNNER_TEMP/actionlint" /usr/local/bin

      - name: Test on small images
        if: github.event_name == 'pull_request'
        run: sudo scripts/test

      - name: Make room
        if: github.event_name == 'push'
        run: sudo rm -rf /usr/local/lib/android /opt/hostedtoolcache/CodeQL /usr/local/.ghcup /usr/share/dotnet

      - name: Test on the real images too
        if: github.event_name == 'push'
        run: sudo scripts/test --full

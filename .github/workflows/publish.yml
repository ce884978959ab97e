# Publishes Spark images from a runner with no GPU. docs/publishing.md shows how to call it.
name: Publish

on:
  workflow_call:
    inputs:
      to: &to
        description: The repository to publish to, as REGISTRY/REPO
        type: string
        required: true
      stacks: &stacks
        description: A JSON list with one job's recipes in each entry, separated by spaces
        type: string
        default: >-
          ["vllm-0.34 deepseek-v4-flash gemma4-26b gemma4-26b-bf16 glm47-4x glm47-flash gpt-oss-120b
          minimax-m27 nemotron3-nano nemotron3-super qwen3-coder-next qwen3-coder-next-int4
          qwen35-122b qwen35-122b-2x qwen35-122b-fast qwen35-122b-fp8 qwen35-122b-int4 qwen35-397b
          qwen35-397b-int4 qwen36-35b qwen36-35b-fp8 qwen38-27b", "vllm-0.36", "vllm-0.22"]
      runner: &runner
        description: An arm64 runner builds natively, and an x86 one cross-builds
        type: string
        default: ubuntu-24.04-arm
      platform: &platform
        description: linux/arm64 for a Spark, or linux/amd64
        type: string
        default: linux/arm64
      username: &username
        description: The registry's user, if that is not the one who started the run
        type: string
      trust: &trust
        description: Let imported recipes run their mods and whatever else they ask for, as --trust does
        type: boolean
        default: false
      sparkbuild:
        description: What pip installs, such as git+https://github.com/OWNER/sparkbuild@COMMIT
        type: string
        required: true
    secrets:
      REGISTRY_PASSWORD:
        description: The user's password or token. GitHub's own registry needs none
        required: false
  workflow_dispatch:
    inputs:
      to: *to
      stacks: *stacks
      runner: *runner
      platform: *platform
      username: *username
      trust: *trust

permissions: {}

jobs:
  publish:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 240
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        recipes: ${{ fromJSON(inputs.stacks) }}
    # So that an older commit cannot move the readable tags after a newer one.
    concurrency: publish ${{ inputs.to }} ${{ inputs.platform }} ${{ matrix.recipes }}
    env:
      TO: ${{ inputs.to }}
      PLATFORM: ${{ inputs.platform }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Make room
        if: runner.environment == 'github-hosted'
        run: |
          # In GiB. With less, a build on the classic store goes in turns, which takes longer.
          wanted=28
          if [[ $(docker info --format '{{.DriverStatus}}') == *io.containerd.snapshotter* ]]; then wanted=36; fi
          for unused in /usr/local/lib/android /opt/hostedtoolcache/CodeQL /usr/local/.ghcup /usr/share/dotnet /usr/share/swift; do
            if (($(df --block-size=1G --output=avail / | tail -n 1) < wanted)); then sudo rm -rf "$unused"; fi
          done

      - name: Emulate the other platform
        if: (runner.arch == 'X64') != (inputs.platform == 'linux/amd64')
        run: sudo apt-get update && sudo apt-get install --yes qemu-user-static

      - name: Install sparkbuild
        env:
          REQUIREMENT: ${{ inputs.sparkbuild || '.' }}
        run: |
          # uv brings Python 3.15, which a runner need not have.
          python3 -m venv "$RUNNER_TEMP/uv"
          "$RUNNER_TEMP/uv/bin/pip" install --quiet uv
          "$RUNNER_TEMP/uv/bin/uv" venv --no-project --seed --python 3.15 "$RUNNER_TEMP/sparkbuild"
          "$RUNNER_TEMP/sparkbuild/bin/pip" install --quiet -- "$REQUIREMENT"
          echo "$RUNNER_TEMP/sparkbuild/bin" >>"$GITHUB_PATH"

      - name: Log in
        env:
          USERNAME: ${{ inputs.username || github.actor }}
          # The run's own token goes to no other registry than GitHub's.
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (startsWith(inputs.to, 'ghcr.') && github.token) || '' }}
        run: |
          if [[ -z $PASSWORD ]]; then echo "Set the secret REGISTRY_PASSWORD." >&2; exit 1; fi
          docker login --username "$USERNAME" --password-stdin -- "${TO%%/*}" <<<"$PASSWORD"

      - name: Publish
        env:
          RECIPES: ${{ matrix.recipes }}
          TRUST: ${{ inputs.trust }}
        run: |
          read -ra recipes <<<"$RECIPES"
          options=("${recipes[@]/#/--recipe=}")
          if [[ $TRUST == true ]]; then options+=(--trust); fi
          sparkbuild publish "${options[@]}" --to "$TO" --platform "$PLATFORM" --prebuild --summary "$GITHUB_STEP_SUMMARY"

      - name: Log out
        if: always()
        run: docker logout -- "${TO%%/*}"

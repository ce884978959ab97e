#!/bin/bash
# Put a server that needs no GPU in vLLM's place.
set -eu
uv pip install --no-deps accelerate
install -m 755 server.py /usr/local/bin/vllm
# llama-benchy sends fields that only vLLM knows.
serving=/usr/local/lib/python3.12/dist-packages/transformers/cli
grep -rlF 'Unexpected fields' --include='*.py' "$serving" | xargs sed -i 's/if unexpected\w*:/if False:/'

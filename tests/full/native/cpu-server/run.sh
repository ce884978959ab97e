#!/bin/bash
# Put a server that needs no GPU in vLLM's place.
set -eu
uv pip install --no-deps accelerate
install -m 755 server.py /usr/local/bin/vllm

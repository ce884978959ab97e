#!/bin/bash
# Qwen3.5's template raises when an earlier tool call's arguments are not a map, as when a client
# encodes them twice. Older vLLM passes them on; this makes a map of them first.
set -euo pipefail

python3 mend.py

# yaml-language-server: $schema=schema.json
extends: vllm-0.34
description: Qwen3.5 397B in NVFP4 on four Sparks
model: nvidia/Qwen3.5-397B-A17B-NVFP4
build:
  modules: [moe-nvfp4, attention-256-fp8, sampling]
serve:
  args:
    tensor-parallel-size: 4
    disable-custom-all-reduce: true  # It needs NVLink, and looking for that can hang.
    gpu-memory-utilization: 0.8
    max-model-len: 262144
    max-num-batched-tokens: 8704  # Four cache blocks of 2,112, and the other sequences' tokens.
    max-num-seqs: 16
    kv-cache-dtype: fp8
    mm-processor-cache-gb: 1  # vLLM's 4 would come on top of its share of the memory.
    enable-prefix-caching: true
    enable-auto-tool-choice: true
    tool-call-parser: qwen3_coder
    reasoning-parser: qwen3

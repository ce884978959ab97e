# yaml-language-server: $schema=schema.json
extends: vllm-0.34
description: Gemma 4 26B in BF16 on one Spark
model: google/gemma-4-26B-A4B-it
build:
  modules: [moe-bf16, sampling]
serve:
  args:
    gpu-memory-utilization: 0.7
    max-model-len: 262144
    max-num-seqs: 8
    kv-cache-dtype: fp8
    mm-processor-cache-gb: 1  # vLLM's 4 would come on top of its share of the memory.
    enable-prefix-caching: true
    enable-auto-tool-choice: true
    tool-call-parser: gemma4
    reasoning-parser: gemma4

# yaml-language-server: $schema=schema.json
extends: vllm-0.34
description: Nemotron 3 Nano 30B in NVFP4 on one Spark
model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4
build:
  modules: [attention-128-fp8, fp4-gemm, moe-nvfp4, sampling]
serve:
  args:
    gpu-memory-utilization: 0.4
    max-model-len: 262144
    max-num-seqs: 16
    kv-cache-dtype: fp8
    enable-prefix-caching: true
    enable-auto-tool-choice: true
    tool-call-parser: qwen3_coder
    reasoning-parser: nemotron_v3

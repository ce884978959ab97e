# yaml-language-server: $schema=schema.json
extends: vllm-0.34
description: Nemotron 3 Super 120B in NVFP4 on one Spark
model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4
build:
  modules: [attention-128-fp8, fp8-block-gemm, fp8-gemm, moe-nvfp4, sampling]
serve:
  args:
    gpu-memory-utilization: 0.85
    max-model-len: 262144
    max-num-seqs: 4
    kv-cache-dtype: fp8
    speculative-config: {method: mtp, num_speculative_tokens: 3, moe_backend: triton}
    enable-prefix-caching: true
    enable-auto-tool-choice: true
    tool-call-parser: qwen3_coder
    reasoning-parser: nemotron_v3

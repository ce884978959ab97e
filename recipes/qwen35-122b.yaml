# yaml-language-server: $schema=schema.json
extends: vllm-0.34
description: Qwen3.5 122B in NVFP4 on one Spark
model: Sehyo/Qwen3.5-122B-A10B-NVFP4
build:
  modules: [moe-nvfp4, fp4-gemm, attention-256-fp8, sampling]
serve:
  args:
    gpu-memory-utilization: 0.8
    max-model-len: 32768
    max-num-batched-tokens: 4608  # A cache block of 4,288, and the other sequences' tokens.
    max-num-seqs: 8
    kv-cache-dtype: fp8
    mm-processor-cache-gb: 1  # vLLM's 4 would come on top of its share of the memory.
    # Its head is in BF16. On Triton, it needs none of FlashInfer's BF16 kernels compiled.
    speculative-config: {method: mtp, num_speculative_tokens: 3, moe_backend: triton}
    enable-prefix-caching: true
    enable-auto-tool-choice: true
    tool-call-parser: qwen3_coder
    reasoning-parser: qwen3

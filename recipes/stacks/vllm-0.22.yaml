# yaml-language-server: $schema=../schema.json
extends: vllm-0.34
description: An older vLLM, on our own ptr-array collective; its FlashInfer gets no K=64 tiles
build:
  vllm: 0.22.1
  flashinfer: 0.6.11.post2
  cutlass: 4.5.0
  patches:
    - cutlass/sm120-k64
    - cutlass/sm120-ptr-array-fp8
    - vllm/sm12x-grouped-fp8
    - vllm/w4a8-sm90-only

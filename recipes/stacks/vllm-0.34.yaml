# yaml-language-server: $schema=../schema.json
description: The newest vLLM that the Spark's 580 driver can run
build:
  vllm: 0.34.0
  flashinfer: 0.7.3
  cutlass: 4.9.0
  cuda: "13.0"
  base: debian:trixie-slim
  arch: sm_121f
  strategy: overlay
  patches:
    - cutlass/sm120-k64
    - cutlass/sm120-ptr-array-fp8
    - vllm/sm12x-grouped-fp8
    - flashinfer/sm120-k64-tiles
    - flashinfer/moe-parts

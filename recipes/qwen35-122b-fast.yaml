# yaml-language-server: $schema=schema.json
extends: qwen35-122b
description: Qwen3.5 122B on one Spark, reading fewer bytes. Its linear attention is in FP8, which changes the answers
serve:
  args:
    # The checkpoint left these layers in BF16. vLLM quantises them as they load.
    quantization-config:
      targets:
        '*.linear_attn.in_proj_qkvz': fp8_per_channel
        '*.linear_attn.out_proj': fp8_per_channel

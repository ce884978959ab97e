# yaml-language-server: $schema=../schema.json
extends: vllm-0.34
description: Needs driver 595 or newer, where Sparks come with 580
build:
  vllm: 0.36.0
  flashinfer: 0.7.6.post1

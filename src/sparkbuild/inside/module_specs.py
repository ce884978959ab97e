"""The FlashInfer modules that a recipe can name, and how FlashInfer describes each one."""

import importlib
import os
import re
from typing import Any

GENERATORS = {
    "moe": "fused_moe.gen_cutlass_fused_moe_sm120_module",
    "fp4-gemm": "gemm.gen_gemm_sm120_module_cutlass_fp4",
    "fp4-quantization": "fp4_quantization.gen_fp4_quantization_sm120f_module",
    "fp8-gemm": "gemm.gen_gemm_module",
    "fp8-block-gemm": "gemm.gen_gemm_sm120_module",
    "sampling": "sampling.gen_sampling_module",
    "topk": "topk.gen_topk_module",
    "page": "page.gen_page_module",
}
# For bf16 queries: the head's size, an FP8 cache, and a sliding window.
ATTENTION = re.compile(r"attention-(64|128|256|512)(-fp8)?(-window)?")


def choose_gpu(capability: int) -> None:
    """Before FlashInfer is imported. With no suffix, it picks the one that it would on the GPU."""
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "{}.{}".format(*divmod(capability, 10))


def spec_of(name: str) -> Any:
    if name in GENERATORS:
        module, _, function = GENERATORS[name].partition(".")
        return getattr(importlib.import_module(f"flashinfer.jit.{module}"), function)()
    import torch
    from flashinfer import aot

    [(head, fp8, window)] = ATTENTION.findall(name)
    cache = torch.float8_e4m3fn if fp8 else torch.bfloat16
    specs = aot.gen_fa2(torch.bfloat16, cache, int(head), int(head), bool(window), False)
    return next(spec for spec in specs if spec.name.startswith("batch_prefill"))

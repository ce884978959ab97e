"""The FlashInfer modules that a recipe can name."""

import re
from collections.abc import Iterable

MOE = "moe"
# Each has the kernels of one pair of number formats. They come with the patch flashinfer/moe-parts.
MOE_NVFP4 = "moe-nvfp4"
MOE_PARTS = (MOE_NVFP4, "moe-mxfp4", "moe-bf16")
GENERATORS = {
    MOE: "fused_moe.gen_cutlass_fused_moe_sm120_module",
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


def needed(names: Iterable[str]) -> list[str]:
    """Each once, and no part of the MoE module beside the whole."""
    distinct = set(names)
    if MOE in distinct:
        distinct.difference_update(MOE_PARTS)
    return sorted(distinct)

"""Checks that import torch and vLLM: CUDA is there, and the libraries load."""

import ctypes
import os

from sparkbuild.formats.checks import OUR_KERNEL_PATCH
from sparkbuild.formats.layout import OVERLAY
from sparkbuild.inside.verify import image
from sparkbuild.inside.verify.image import Found, require, require_none

NVFP4_OPS = ("cutlass_scaled_fp4_mm", "cutlass_fp4_group_mm", "scaled_fp4_quant")
OUR_OP = "_sparkbuild::grouped_fp8_mm"


def cuda_torch() -> Found:
    import torch

    cuda = torch.version.cuda
    require(cuda, f"torch {torch.__version__} was built without CUDA")
    require(cuda.startswith("13."), f"torch {torch.__version__} is for CUDA {cuda}, not 13")
    archs = torch._C._cuda_getArchFlags()
    summary = f"torch {torch.__version__} for CUDA {cuda}: {archs}"
    return summary, {"cuda": cuda, "archs": archs.split()}


def ops() -> Found:
    import torch
    from vllm.utils.flashinfer import has_flashinfer

    libraries = image.vllm_libraries()
    if any(patch.kernels for patch in image.patches()):
        libraries.append(OVERLAY)
    for library in libraries:
        # At once, so that a symbol which this torch lacks fails now and not in mid-request.
        ctypes.CDLL(str(library), os.RTLD_NOW)

    needed = [f"_C::{name}" for name in (*NVFP4_OPS, "cutlass_moe_mm")]
    if image.has_patch(OUR_KERNEL_PATCH):
        needed.append(OUR_OP)
    registered = set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))
    require_none([f"{name} has no CUDA kernel" for name in needed if name not in registered])
    capability = image.capability()
    supported = torch.ops._C.cutlass_scaled_mm_supports_fp4(capability)
    require(supported, f"vLLM was built without NVFP4 kernels for capability {capability}")
    require(
        has_flashinfer(), "vLLM would switch FlashInfer's kernels off: it finds no nvcc or ninja"
    )
    return f"{len(libraries)} libraries load; {', '.join(needed)} are registered", {"ops": needed}

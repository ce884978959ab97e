"""How FlashInfer describes each module that a recipe can name."""

import importlib
import os
from importlib.util import find_spec
from typing import Any

from sparkbuild.formats.module_names import ATTENTION, GENERATORS, MOE, MOE_PARTS


def choose_gpu(capability: int) -> None:
    """Before FlashInfer is imported. With no suffix, it picks the one that it would on the GPU."""
    major, minor = divmod(capability, 10)
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = f"{major}.{minor}"


def spec_of(name: str) -> Any:
    if name in MOE_PARTS:
        if not find_spec("flashinfer.jit.sparkbuild_moe"):  # The recipe lacks that patch.
            return spec_of(MOE)
        from flashinfer.jit import sparkbuild_moe

        return sparkbuild_moe.part_spec(name.removeprefix("moe-"))
    if name in GENERATORS:
        module, _, function = GENERATORS[name].partition(".")
        generate = getattr(importlib.import_module(f"flashinfer.jit.{module}"), function)
        return generate()
    import torch
    from flashinfer import aot

    [(head, fp8, window)] = ATTENTION.findall(name)
    cache = torch.float8_e4m3fn if fp8 else torch.bfloat16
    specs = aot.gen_fa2(torch.bfloat16, cache, int(head), int(head), bool(window), False)
    return next(spec for spec in specs if spec.name.startswith("batch_prefill"))

"""FlashInfer's SM120 MoE module, in parts. Installed as flashinfer.jit.sparkbuild_moe.

Most of the whole module is for other GPUs and other number formats. A part has the kernels for one
pair of formats, from the same sources and with the same flags.
"""

import dataclasses
import functools
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from flashinfer.jit import env
from flashinfer.jit.core import logger
from flashinfer.jit.fused_moe import gen_cutlass_fused_moe_sm120_module
from flashinfer.jit.gemm.cutlass import generate_kernels as generator

OWN_SOURCES = [env.FLASHINFER_CSRC_DIR / f"sparkbuild_moe_{job}.cu" for job in ("layer", "gemms")]
LAUNCHERS = "tensorrt_llm/kernels/cutlass_kernels/moe_gemm/launchers"
KERNELS_PER_UNIT = 8  # As in the whole module.
# The whole module's sources that OWN_SOURCES stand for, and those that only Hopper runs.
NOT_IN_A_PART = (
    "*.generated.cu",
    "moe_gemm_kernels_*.cu",
    "cutlass_fused_moe_instantiation.cu",
    "flashinfer_cutlass_fused_moe_binding.cu",
    "deepgemm_jit_setup.cu",
    "fp8_blockscale_gemm.cu",
)


@dataclass(frozen=True)
class Part:
    name: str
    activations: str  # In C++.
    weights: str


NVFP4 = Part("nvfp4", "Fp4Type", "Fp4Type")
MXFP4 = Part("mxfp4", "__nv_fp8_e4m3", "Fp4Type")
BF16 = Part("bf16", "__nv_bfloat16", "__nv_bfloat16")
PARTS = {part.name: part for part in (NVFP4, MXFP4, BF16)}

# By the types of the activations and the weights. FP4 comes packed in uint8 and in int64.
PART_FOR = {
    (torch.uint8, torch.int64): NVFP4,
    (torch.bfloat16, torch.int64): NVFP4,
    (torch.float8_e4m3fn, torch.int64): MXFP4,
    (torch.bfloat16, torch.bfloat16): BF16,
}

whole_spec = functools.cache(gen_cutlass_fused_moe_sm120_module)


def _kernels_of(part: Part) -> tuple[str, list[Any]]:
    """Those that FlashInfer generates for it, and the header that they need."""
    bf16 = generator.DataType.bf16
    if part is BF16:
        ampere = generator.generate_sm80_operations(True)
        return "fused_moe_gemm_launcher_sm80.inl", [each for each in ampere if each.dtype == bf16]
    activations = generator.e2m1 if part is NVFP4 else generator.DataType.e4m3
    kernels = []
    for kernel in generator.generate_sm120_operations(True):
        if kernel.act_type == activations and kernel.output_type == bf16:
            kernels.append(kernel)
    # The variants of one tile share a mainloop, which a unit instantiates once.
    kernels.sort(key=lambda kernel: kernel.cta_shape)
    return "moe_gemm_tma_ws_launcher.inl", kernels


def _generated_units(part: Part) -> list[Path]:
    header, kernels = _kernels_of(part)
    folder = env.FLASHINFER_GEN_SRC_DIR / f"sparkbuild_moe_{part.name}"
    units = []
    for number, some in enumerate(batched(kernels, KERNELS_PER_UNIT)):
        units.append(folder / f"{number}.generated.cu")
        generator.write_file([f"{LAUNCHERS}/{header}"], some, units[-1])
    return units


def part_spec(name: str) -> Any:
    part = PARTS[name]
    whole = whole_spec()
    shared = [unit for unit in whole.sources if not any(map(unit.match, NOT_IN_A_PART))]
    formats = [f"-DPART_ACTIVATIONS={part.activations}", f"-DPART_WEIGHTS={part.weights}"]
    return dataclasses.replace(
        whole,
        name=f"{whole.name}_{part.name}",
        sources=[*OWN_SOURCES, *_generated_units(part), *shared],
        extra_cuda_cflags=[*whole.extra_cuda_cflags, *formats],
        # If a changed FlashInfer needs code that we leave out, that shows as the part loads.
        extra_ldflags=[*whole.extra_ldflags, "-Wl,-z,now"],
    )


@functools.cache
def _load(part: Part | None) -> Any:
    spec = part_spec(part.name) if part else whole_spec()
    if not spec.is_compiled:
        logger.warning(f"sparkbuild: compiling {spec.name}, which this model needs. It is kept.")
    return spec.build_and_load()


class Module:
    """In the whole module's place. It loads nothing until it knows the number formats."""

    def init(self, activations: Any, weights: Any, output: Any, *options: Any) -> Any:
        formats = (activations, weights, output, *options)
        part = PART_FOR.get((activations, weights)) if output == torch.bfloat16 else None
        if part and not whole_spec().is_aot:
            try:
                return _load(part).init(*formats)
            except RuntimeError as error:  # It lacks this runner, or does not compile or load.
                logger.warning(f"sparkbuild: the whole MoE module is needed: {error}")
        return _load(None).init(*formats)

    def set_deepgemm_jit_include_dirs(self, folders: list[str]) -> None:
        """FlashInfer refuses DeepGEMM's formats on every GPU but Hopper."""

    def interleave_moe_weights_for_sm90_mixed_gemm(self, *arguments: Any) -> None:
        _load(None).interleave_moe_weights_for_sm90_mixed_gemm(*arguments)

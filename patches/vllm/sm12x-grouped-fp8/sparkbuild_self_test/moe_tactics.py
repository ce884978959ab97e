"""The K=64 tiles in FlashInfer's own MoE module, called as vLLM calls it.

A tactic is a place in the module's list of candidates for the layer's two GEMMs. That list repeats
all tiles for each variant of the kernel, and ours come last each time.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from . import moe_layer
from .moe_layer import INNER_SCALE, INPUT_SCALE, Case
from .results import Kernel

TILES = ("128x128x64", "128x256x64", "256x128x64")  # In the order of the list.
CONTROL_TILE = 1  # FlashInfer's own 128x128x128.


def _tactic_counts(has_tiles: bool) -> tuple[int, int]:
    """For each GEMM. Later runners are made as this one was, whatever the gate would say."""
    from flashinfer.fused_moe import core
    from vllm import sparkbuild_gate as gate

    made = []

    def make(init: Callable[..., Any], *formats: Any) -> Any:
        os.environ.pop(gate.K64_VARIABLE, None)
        if has_tiles:
            os.environ[gate.K64_VARIABLE] = "1"
        made.append(init(*formats))
        return made[-1]

    gate.make_moe_runner = make
    major, minor = torch.cuda.get_device_capability()
    core.get_cutlass_fused_moe_module(f"{major}{minor}").MoERunner.runner_dict.clear()
    _output(moe_layer.CASES[0], (-1, -1), quantised=True)
    return made[0].get_gemm1_tactic_count(), made[0].get_gemm2_tactic_count()


@functools.lru_cache(1)
def _problem(case: Case, device: int) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor]:
    """FlashInfer's arguments, the tokens, and the right output."""
    from flashinfer.fused_moe.core import ActivationType

    layer = moe_layer.make_layer(case, f"cuda:{device}")

    def for_each_expert(scale: float) -> torch.Tensor:
        return torch.full_like(layer.first_alphas, scale)

    arguments = {
        "token_selected_experts": layer.routes,
        "token_final_scales": layer.shares,
        "fc1_expert_weights": layer.first.codes.view(torch.int64),
        "fc2_expert_weights": layer.second.codes.view(torch.int64),
        "output_dtype": torch.bfloat16,
        "quant_scales": [
            for_each_expert(INPUT_SCALE),
            layer.first.blocked_scales().view(torch.int32),
            layer.first_alphas,
            for_each_expert(INNER_SCALE),
            layer.second.blocked_scales().view(torch.int32),
            layer.second_alphas,
        ],
        "activation_type": ActivationType[case.activation],
    }
    return arguments, layer.tokens, moe_layer.reference(layer)


def _output(case: Case, tactics: tuple[int, int], quantised: bool) -> torch.Tensor:
    """vLLM gives it `quantised` tokens. Others it quantises itself."""
    from flashinfer.fused_moe import cutlass_fused_moe

    arguments, tokens, _ = _problem(case, torch.cuda.current_device())
    output = torch.full_like(tokens, torch.nan)
    inputs = {"input": tokens}
    if quantised:
        packed = moe_layer.quantise(tokens, INPUT_SCALE)
        inputs = {"input": packed.codes, "input_sf": packed.blocked_scales()}
    cutlass_fused_moe(**inputs, **arguments, output=output, profile_ids=list(tactics))
    return output


def _run(tactics: tuple[int, int], quantised: bool, case: Case) -> tuple[float, float]:
    _, _, expected = _problem(case, torch.cuda.current_device())
    return moe_layer.errors(_output(case, tactics, quantised), expected)


def kernels(quantised: bool = True) -> dict[str, Kernel]:
    """Each tactic that we add, beside a control for the other GEMM; and the controls alone."""
    stock_counts = _tactic_counts(has_tiles=False)
    counts = _tactic_counts(has_tiles=True)
    first_variants = (counts[0] - stock_counts[0]) // len(TILES)
    if not first_variants:
        raise SystemExit("this FlashInfer lists no K=64 tiles")
    tiles = counts[0] // first_variants
    control = (CONTROL_TILE, counts[0] + CONTROL_TILE)

    named = {"control_k128": control}
    for tactic in range(sum(counts)):
        place = tactic % tiles - (tiles - len(TILES))
        if place < 0:
            continue
        if tactic < counts[0]:
            named[f"gemm1_{TILES[place]}_tactic_{tactic}"] = (tactic, control[1])
        else:
            named[f"gemm2_{TILES[place]}_tactic_{tactic}"] = (control[0], tactic)
    return {name: functools.partial(_run, pair, quantised) for name, pair in named.items()}

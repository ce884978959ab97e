"""in_flashinfer ACTION ARGUMENT...: what runs in a process that imports one copy of FlashInfer."""

import json
import sys
from collections.abc import Callable
from typing import Any

from sparkbuild.inside.module_specs import choose_gpu, spec_of

# Experts, those for each token, the hidden size and an expert's size, from each configuration.
# vLLM divides an expert's size among the nodes, and pads it to 128 where there is no gate.
SHIPPED_SHAPES = {
    "qwen35-122b": (256, 8, 3072, 1024, "Swiglu"),
    "qwen35-122b-2x": (256, 8, 3072, 512, "Swiglu"),
    "qwen35-397b": (512, 10, 4096, 256, "Swiglu"),
    "qwen36-35b": (256, 8, 2048, 512, "Swiglu"),
    "nemotron3-nano": (128, 6, 2688, 1920, "Relu2"),
    "nemotron3-super": (512, 22, 1024, 2688, "Relu2"),
}
BATCHES = (1, 16, 1024)


def describe(name: str, capability: str) -> None:
    choose_gpu(int(capability))
    spec = spec_of(name)
    spec.write_ninja()
    print(spec.jit_library_path)


def _pretend(capability: int) -> None:
    import torch

    choose_gpu(capability)
    torch.cuda.get_device_capability = lambda *_: divmod(capability, 10)
    from flashinfer.fused_moe import core

    core.get_compute_capability = torch.cuda.get_device_capability


def run_layer(capability: str) -> None:
    """The image's own self-test, and then its code on the shipped models' shapes."""
    _pretend(int(capability))
    from sparkbuild_self_test import moe_layer, moe_tactics
    from sparkbuild_self_test.results import verdict_on

    groups: dict[str, Any] = {"the self-test": moe_layer.CASES}
    for name, (experts, top_k, hidden, inner, activation) in SHIPPED_SHAPES.items():
        groups[name] = [
            moe_layer.Case(f"{tokens} tokens", tokens, experts, top_k, hidden, inner, activation)
            for tokens in BATCHES
        ]
    kernels = moe_tactics.kernels()
    verdicts = {
        name: verdict_on(kernels, cases, moe_layer.TOLERANCE) for name, cases in groups.items()
    }
    unquantised = moe_tactics.kernels(quantised=False)
    verdicts["bf16 tokens"] = verdict_on(unquantised, moe_layer.CASES, moe_layer.TOLERANCE)
    print(json.dumps(verdicts))


def list_tactics(capability: str, *libraries: str) -> None:
    """For each library and pair of formats, how many tactics each GEMM has, or why none."""
    _pretend(int(capability))
    import torch
    import tvm_ffi
    from flashinfer.jit.sparkbuild_moe import PART_FOR

    options = (False, False, False, False, True, False)  # As vLLM leaves them.
    found: dict[str, dict[str, Any]] = {}
    for library in libraries:
        module = tvm_ffi.load_module(library)
        found[library] = {}
        for (activations, weights), part in PART_FOR.items():
            try:
                runner = module.init(activations, weights, torch.bfloat16, *options)
            except RuntimeError:  # The part refuses these formats.
                continue
            counts = [runner.get_gemm1_tactic_count(), runner.get_gemm2_tactic_count()]
            found[library][f"moe-{part.name}"] = counts
    print(json.dumps(found))


ACTIONS: dict[str, Callable[..., None]] = {
    "describe": describe,
    "run_layer": run_layer,
    "list_tactics": list_tactics,
}

if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    ACTIONS[action](*arguments)

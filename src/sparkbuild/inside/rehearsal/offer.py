"""Finding the large layers that a checkpoint left in 16 bits, and rehearsing them in FP8."""

import json
import multiprocessing
import os
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear

from sparkbuild.inside.rehearsal import engine, settings, targets, weights

# Scales by channel need no calibration, and have a CUTLASS kernel on SM12x.
SCHEME = "fp8_per_channel"
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
NARROWEST = 256  # Narrower layers are gates and routers, where a small error changes much.
ABSORBED = "kv_b_proj"  # Latent attention decodes with a 16-bit copy of it.
LEAST_SAVING = 0.05  # Of a token's bytes.
SECONDS_ALLOWED = 240


def _has_sixteen_bits(weight: object) -> bool:
    return getattr(weight, "dtype", None) in SIXTEEN_BITS


def _experts_read(layer: nn.Module) -> float:
    if not _has_sixteen_bits(layer.w13_weight):
        return 0
    config = layer.moe_config
    size = layer.w13_weight.nbytes + layer.w2_weight.nbytes
    return float(size * config.experts_per_token / config.num_experts)


def _linear_read(layer: nn.Module) -> float:
    if isinstance(layer, ReplicatedLinear) or layer.prefix.endswith(ABSORBED):
        return 0
    weight: Any = getattr(layer, "weight", None)
    if not _has_sixteen_bits(weight) or weight.dim() != 2:  # A convolution has three.
        return 0
    return float(weight.nbytes) if min(layer.input_size, layer.output_size) >= NARROWEST else 0


def _layers(worker: Any) -> dict[str, float]:
    """By vLLM's name for each, the bytes that a token reads of it. 0 if it is to stay as it is."""
    models = weights.models_of(worker.model_runner)
    for_text = set(weights.language_model(models[0]).modules())
    is_quantised = worker.vllm_config.quant_config is not None
    found: dict[str, float] = {}
    for layer in (module for model in models for module in model.modules()):
        # A model's code keeps some layers from every quantisation.
        is_kept = is_quantised and getattr(layer, "quant_config", None) is None
        is_open = layer in for_text and not is_kept
        if isinstance(layer, LinearBase):
            found.setdefault(layer.prefix, _linear_read(layer) if is_open else 0)
        elif hasattr(layer, "w13_weight") and hasattr(layer, "layer_name"):
            found.setdefault(layer.layer_name, _experts_read(layer) if is_open else 0)
    return found


def _layers_if_known(worker: Any) -> dict[str, float]:
    """A fork's layers may be made otherwise, which should not cost it its rehearsal."""
    try:
        return _layers(worker)
    except AttributeError:
        return {}


def _bytes_read(stages: Sequence[dict[str, Any]]) -> float:
    return float(sum(sum(stage["read"].values()) for stage in stages))


def _args(config: Any, executor: engine.Stages) -> dict[str, Any]:
    """As a recipe has them. Empty if too little would be saved."""
    if getattr(config.model_config, "quantization_config", None):  # The user has chosen.
        return {}
    wanted: dict[str, float] = {}
    others: list[str] = []
    for layers in executor.collective_rpc(_layers_if_known):
        wanted |= {name: size for name, size in layers.items() if size}
        others += [name for name, size in layers.items() if not size]
    total = _bytes_read(executor.weights)
    patterns = targets.patterns(wanted, others, total)
    if sum(patterns.values()) / 2 < LEAST_SAVING * total:
        return {}
    args = {"quantization-config": {"targets": dict.fromkeys(patterns, SCHEME)}}
    # Without a checkpoint's own method to add to, vLLM would ignore the targets.
    return args if config.quant_config else {"quantization": "online", **args}


def _rehearse(words: list[str], line: Connection) -> None:
    # The host reads the backends from our output, and these are not the ones that it asked about.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    try:
        line.send(engine.describe(engine.Stages(settings.configure(words))))
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(0)


class Trial:
    """A second rehearsal, which runs beside the rest of the first."""

    def __init__(self, words: Sequence[str], executor: engine.Stages) -> None:
        self._args = _args(executor.vllm_config, executor)
        if not self._args:
            return
        flags = [
            f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"
            for flag, value in self._args.items()
        ]
        processes = multiprocessing.get_context("fork")
        self._line, theirs = processes.Pipe()
        processes.Process(target=_rehearse, args=([*words, *flags], theirs)).start()
        theirs.close()

    def _found(self) -> dict[str, Any] | None:
        with suppress(EOFError):  # vLLM refuses the setting.
            if self._args and self._line.poll(SECONDS_ALLOWED):
                return dict(self._line.recv())
        return None

    def offer(self, without: dict[str, Any]) -> dict[str, Any] | None:
        """Only if vLLM takes the setting, runs the model as far as before, and reads less."""
        found = self._found()
        if not found or set(found["untried"]) - set(without["untried"]):
            return None
        read = _bytes_read(found["stages"])
        if read > (1 - LEAST_SAVING) * _bytes_read(without["stages"]):
            return None
        return {"args": self._args, "read": read}

"""The size of a worker's weights, and how much of them one token reads. Sizes are in bytes."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

Sizes = dict[int, int]  # By storage, so that tied weights count once.


def models_of(runner: Any) -> list[nn.Module]:
    """The model, and then its speculative head if it has one."""
    drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    draft = getattr(drafter, "model", None)
    if draft is None:
        return [runner.get_model()]
    return [runner.get_model(), draft.unwrap() if hasattr(draft, "unwrap") else draft]


def _sizes(tensors: Iterator[object]) -> Sizes:
    storages = [
        each.untyped_storage()
        for each in tensors
        if isinstance(each, torch.Tensor) and each.is_meta
    ]
    return {storage._cdata: storage.nbytes() for storage in storages}


def _held(model: nn.Module) -> Sizes:
    """Layers also keep repacked weights and tables as plain attributes."""
    held = _sizes(model.parameters()) | _sizes(model.buffers())
    for module in model.modules():
        held |= _sizes(iter(vars(module).values()))
    return held


def _part(name: str, module: nn.Module, outer: str) -> str:
    """What a module belongs to. `outer` is the part of the module that has it."""
    if isinstance(module, ParallelLMHead):
        return "lm_head"
    if "shared_expert" in name:
        return "shared_experts"
    if isinstance(module, MambaBase):
        return "linear_attention"
    attends = any(
        isinstance(child, AttentionLayerBase) and not isinstance(child, MambaBase)
        for child in module.children()
    )
    if attends or name.endswith(("self_attn", "attention")):
        return "attention" if outer == "other" else outer
    return "mlp" if name.endswith(("mlp", "feed_forward")) else outer


def _read(module: nn.Module, part: str, seen: set[int]) -> Iterator[tuple[str, float]]:
    is_table = isinstance(module, VocabParallelEmbedding | nn.Embedding)
    if is_table and not isinstance(module, ParallelLMHead):  # A token reads one row of it.
        return
    share = 1.0
    own_part = part
    experts = getattr(module, "moe_config", None)
    for name, parameter in module.named_parameters(recurse=False):
        if experts is not None and name.startswith(("w1", "w2", "w3")):
            share = experts.experts_per_token / experts.num_experts
            own_part = "experts"
        for storage, size in _sizes(iter([parameter])).items():
            if storage not in seen:
                seen.add(storage)
                yield own_part, size * share
    for name, child in module.named_children():
        yield from _read(child, _part(name, child, part), seen)


def language_model(model: nn.Module) -> nn.Module:
    """What a token of text passes through, so not the towers for images and sound."""
    return model.get_language_model() if hasattr(model, "get_language_model") else model


def _read_by_a_token(model: nn.Module) -> dict[str, float]:
    seen: set[int] = set()
    read: Counter[str] = Counter()
    for part, size in _read(model, "other", seen):
        read[part] += round(size)
    # A model with tied weights may use its table of embeddings itself as the head.
    head = getattr(model, "lm_head", None)
    if isinstance(head, VocabParallelEmbedding) and not read["lm_head"]:
        read["lm_head"] = sum(_sizes(head.parameters()).values())
    return {part: size for part, size in read.items() if size}


def describe(worker: Any) -> dict[str, Any]:
    """Before the cache is laid out, as the layers then hold that too."""
    model, *drafts = models_of(worker.model_runner)
    own = _held(model)
    held = dict(own)
    for draft in drafts:
        held |= _held(draft)
    return {
        "weights": sum(held.values()),
        "speculative_weights": sum(held.values()) - sum(own.values()),
        "read": _read_by_a_token(language_model(model)),
    }

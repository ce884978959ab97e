"""Which of FlashInfer's modules and of our kernels a model uses, seen by running it on no data."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from sparkbuild.formats.module_names import ATTENTION, GENERATORS, MOE, MOE_PARTS
from sparkbuild.formats.rehearsal import FP8_GROUPED_GEMM, K64_TILES
from sparkbuild.inside import module_specs
from sparkbuild.inside.rehearsal import dry_run, tensors
from sparkbuild.inside.rehearsal.gpu import always, nothing

K64_VARIABLE = "SPARKBUILD_K64_TILES"  # Our patch sets it before it makes a MoE runner.
PACKED_FP4 = (torch.uint8, torch.int64)  # As FlashInfer's MoE is given activations and weights.
FP4_BY_FP4 = "nvfp4 x nvfp4"
WITH_TILES = "the K=64 tiles"

# The functions that were called in each module, by FlashInfer's name for the module.
loaded: dict[str, set[str]] = defaultdict(set)


def _number_format(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Uncompiled:
    """Stands for a module, and notes which of its functions are called."""

    def __init__(self, called: set[str]) -> None:
        self._called = called

    def __getattr__(self, function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(function)

        def call(*_: object, **__: object) -> "Uncompiled":
            if not function.startswith(("set_", "get_")):  # Those are no kernels.
                self._called.add(function)
            return self

        return call

    def __call__(self, *_: object, **__: object) -> None:
        """A module of CuTe DSL is a single function."""

    def __index__(self) -> int:
        """For a function that gives a count or a size."""
        return 1

    def init(self, activations: Any, weights: Any, output: Any, *_: object) -> "Uncompiled":
        """The MoE module has a set of kernels for each choice of number formats."""
        inputs = f"{_number_format(activations)} x {_number_format(weights)}"
        if activations in PACKED_FP4 and weights in PACKED_FP4:
            inputs = FP4_BY_FP4
        self._called.add(f"{inputs} to {_number_format(output)}")
        if inputs == FP4_BY_FP4 and os.environ.get(K64_VARIABLE):
            self._called.add(WITH_TILES)
        return Uncompiled(set())


def _skip_cute_dsl() -> None:
    """Its kernels are small, and the server compiles them as it starts."""
    from cutlass import cute

    type(cute.compile).__call__ = always(nothing)
    cute.runtime.from_dlpack = always(Uncompiled(set()))


def install() -> None:
    from flashinfer.jit.core import JitSpec

    for kind in (JitSpec, *JitSpec.__subclasses__()):
        kind.build_and_load = lambda spec: Uncompiled(loaded[spec.name])
    _skip_cute_dsl()


def _attention_modules(config: Any) -> Iterator[str]:
    """A run with no data skips attention, so these follow from the layers that FlashInfer has."""
    for layer in config.compilation_config.static_forward_context.values():
        attention: Any = getattr(layer, "impl", None)
        if type(attention).__name__ != "FlashInferImpl":
            continue
        name = f"attention-{attention.head_size}"
        if attention.kv_cache_dtype not in ("auto", "bfloat16"):
            name += "-" + attention.kv_cache_dtype.removesuffix("_e4m3")
        if attention.window_left >= 0:
            name += "-window"
        if attention.logits_soft_cap:
            name += "-soft-cap"
        if attention.sinks is not None:
            name += "-sinks"
        if config.model_config.dtype != torch.bfloat16:
            name += f"-{_number_format(config.model_config.dtype)}"
        yield name


def _samples_with_flashinfer(runner: Any) -> bool:
    sampler = getattr(runner, "sampler", None)
    if older := getattr(sampler, "topk_topp_sampler", None):
        return bool(older.forward.__name__ == "forward_cuda")
    return bool(getattr(sampler, "use_flashinfer", False))


def _by_recipe_name() -> tuple[dict[str, list[str]], list[str]]:
    """The modules that a recipe can name, with their kernels, and the others."""
    left = dict(loaded)
    named = {}
    # The MoE module comes last, as describing it takes a while.
    quick = [name for name in GENERATORS if name != MOE]
    for name in [*quick, MOE, *MOE_PARTS]:
        if not left:
            break
        with suppress(AttributeError):  # An older FlashInfer lacks some.
            called = left.pop(module_specs.spec_of(name).name, None)
            if called is not None:
                named[name] = sorted(called - {WITH_TILES})
    # A module of CuTe DSL has each of its kernels after a slash.
    return named, sorted({name.partition("/")[0] for name in left})


def describe(worker: Any) -> dict[str, Any]:
    config = worker.vllm_config
    untried = dry_run.run(worker)
    modules, others = _by_recipe_name()
    for name in sorted(set(_attention_modules(config))):
        if ATTENTION.fullmatch(name):
            modules[name] = []
        else:
            others.append(name)
    if _samples_with_flashinfer(worker.model_runner):
        modules.setdefault("sampling", [])

    ours = []
    if "_sparkbuild::grouped_fp8_mm" in tensors.called:
        ours.append(FP8_GROUPED_GEMM)
    if any(WITH_TILES in called for called in loaded.values()):
        ours.append(K64_TILES)
    return {"modules": modules, "other_modules": others, "our_kernels": ours, "untried": untried}

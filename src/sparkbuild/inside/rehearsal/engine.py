"""vLLM's own engine, up to the point where it has laid out its cache."""

from typing import Any

from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from sparkbuild.inside.rehearsal import kernels, weights
from sparkbuild.inside.rehearsal.stage import Stage

# What the cache is given. It is more than any sequence needs, as the host decides what fits.
CACHE_BYTES = 1 << 40
SHORTEST_POWER = 8  # Of two, among the contexts whose cache is worked out.


class CacheIsLaidOut(Exception):
    """What would follow needs a real GPU."""


class Stages(UniProcExecutor):  # type: ignore[misc]
    """An executor with one worker for each stage of the pipeline."""

    def _init_executor(self) -> None:
        # That cache is mapped through the driver, page by page. It needs as much as the plain one.
        self.vllm_config.cache_config.enable_extensible_kv_cache = False
        parallel = self.vllm_config.parallel_config
        ranks_in_a_stage = parallel.world_size // parallel.pipeline_parallel_size
        first_ranks = range(0, parallel.world_size, ranks_in_a_stage)
        self.stages = [Stage(self.vllm_config, rank) for rank in first_ranks]
        self.weights = self.collective_rpc(weights.describe)

    def collective_rpc(
        self, method: Any, timeout: object = None, args: Any = (), kwargs: Any = None, **_: object
    ) -> list[Any]:
        if method == "compile_or_warm_up_model":
            raise CacheIsLaidOut
        if method == "determine_available_memory":
            return [CACHE_BYTES] * len(self.stages)
        if method == "initialize_from_config":
            [self.caches] = args
            pairs = zip(self.stages, self.caches, strict=True)
            return [stage.call(_initialize_cache, cache) for stage, cache in pairs]
        return [stage.call(method, *args, **(kwargs or {})) for stage in self.stages]


def _initialize_cache(worker: Any, cache: Any) -> None:
    worker.initialize_from_config(cache)


def _sequence_bytes(worker: Any, cache: Any) -> dict[int, int]:
    """By vLLM's own count of how many fit, at the server's context and at each power of two."""
    config = worker.vllm_config
    if not cache.kv_cache_groups:  # An encoder keeps nothing.
        return {config.model_config.max_model_len: 0}
    context = config.model_config.max_model_len
    shorter = [1 << power for power in range(SHORTEST_POWER, context.bit_length())]
    sizes = {}
    for length in (*shorter, context):
        config.model_config.max_model_len = length
        fitting = get_max_concurrency_for_kv_cache_config(config, cache)
        sizes[length] = round(_pool_bytes(cache) / fitting)
    return sizes


def _pool_bytes(cache: Any) -> int:
    tensors = cache.kv_cache_tensors
    sizes = [tensor.size for tensor in tensors]
    # Newer releases make one allocation, and each tensor says where in that it lies.
    return int(max(sizes) if hasattr(tensors[0], "offset") else sum(sizes))


def _choices(worker: Any) -> dict[str, Any]:
    """A worker settles these in its own copy of the configuration."""
    config = worker.vllm_config
    return {
        "block_size": config.cache_config.block_size,
        "cudagraph_mode": config.compilation_config.cudagraph_mode.name,
    }


def _start(executor: Stages) -> None:
    keeps_statistics = False  # Releases differ in its name.
    try:
        EngineCore(executor.vllm_config, lambda _: executor, keeps_statistics)
    except CacheIsLaidOut:
        return
    raise RuntimeError("this vLLM's engine starts in a way that we do not know")


def _merged(found: list[dict[str, Any]]) -> dict[str, Any]:
    """The kernels of all the stages."""
    modules: dict[str, list[str]] = {}
    for stage in found:
        for name, called in stage["modules"].items():
            modules[name] = sorted({*modules.get(name, ()), *called})
    merged: dict[str, Any] = {"modules": modules}
    for key in ("other_modules", "our_kernels", "untried"):
        merged[key] = sorted({each for stage in found for each in stage[key]})
    return merged


def describe(executor: Stages) -> dict[str, Any]:
    config = executor.vllm_config
    _start(executor)
    stages = []
    for stage, held, cache in zip(executor.stages, executor.weights, executor.caches, strict=True):
        stages.append(held | {"sequence": stage.call(_sequence_bytes, cache)})
    caches_linear_states = (
        config.model_config.is_hybrid and config.cache_config.enable_prefix_caching
    )
    return {
        "stages": stages,
        "context": config.model_config.max_model_len,
        "chunk": config.scheduler_config.max_num_batched_tokens,
        "sequences": config.scheduler_config.max_num_seqs,
        "chunks_end_on_blocks": caches_linear_states,
        **executor.stages[0].call(_choices),
        **_merged(executor.collective_rpc(kernels.describe)),
    }

"""A rehearsal's findings for each node, as JSON, and beside another rehearsal's."""

from typing import Any

from sparkbuild.launch import memory
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.memory import GIB, Machine, MemoryPlan
from sparkbuild.launch.rehearsal import reads
from sparkbuild.launch.rehearsal.result import GB, SPARK_CAPABILITY, Rehearsal, Stage

# What `upgrade` compares.
COMPARED = (
    "cudagraph_mode",
    "our_kernels",
    "weights_gib",
    "kv_gib_per_sequence",
    "block_size",
    "full_sequences",
    "gb_per_token",
)


def machine_of(rehearsal: Rehearsal) -> Machine:
    if rehearsal.capability == SPARK_CAPABILITY:
        return memory.SPARK
    return Machine(rehearsal.gpu_memory, rehearsal.gpu_memory, unified=False)


def node_plans(deployment: Deployment, rehearsal: Rehearsal) -> list[tuple[Stage, MemoryPlan]]:
    """By rank. vLLM numbers the nodes of a stage together, and then the next stage's."""
    settings = deployment.settings
    machine = machine_of(rehearsal)
    replicas = int(settings.get("data-parallel-size", 1))
    nodes_in_a_stage = deployment.placement.size // replicas // len(rehearsal.stages)
    plans = []
    for stage in rehearsal.stages:
        plan = memory.plan_stage(stage, rehearsal.context, [], settings, machine)
        plans += [(stage, plan)] * nodes_in_a_stage
    return plans * replicas


def _gib(size: float | None) -> float:
    return round((size or 0) / GIB, 4)


def as_json(deployment: Deployment, rehearsal: Rehearsal) -> dict[str, Any]:
    """The sizes at the top are those of the fullest node."""
    fullest = memory.plan_memory([], deployment.settings, machine_of(rehearsal), rehearsal)
    nodes = [
        {
            "weights_gib": _gib(stage.weights),
            "speculative_weights_gib": _gib(stage.speculative_weights),
            "kv_gib_per_sequence": _gib(plan.kv_per_sequence),
            "full_sequences": plan.full_sequences,
        }
        for stage, plan in node_plans(deployment, rehearsal)
    ]
    by_part = {part: round(size / GB, 3) for part, size in rehearsal.read_by_part.items()}
    return {
        "rehearsed": True,
        "accepted": True,
        "model": deployment.assets[0].source,
        "image": deployment.image,
        "vllm": rehearsal.vllm,
        "gpu": rehearsal.gpu,
        "backends": rehearsal.backends,
        "cudagraph_mode": rehearsal.cudagraph_mode,
        "our_kernels": rehearsal.our_kernels,
        "modules": sorted(rehearsal.modules),
        "module_kernels": rehearsal.modules,
        "other_modules": rehearsal.other_modules,
        "untried": rehearsal.untried,
        "fits": not fullest.obstacles,
        "max_model_len": fullest.context,
        "block_size": rehearsal.block_size,
        "weights_gib": _gib(fullest.weights),
        "kv_gib_per_sequence": _gib(fullest.kv_per_sequence),
        "full_sequences": fullest.full_sequences,
        "nodes": nodes,
        **reads.as_json(reads.from_rehearsal(rehearsal)),
        "gb_per_token_by_part": by_part,
        "warnings": rehearsal.warnings,
    }


def comparable(deployment: Deployment, rehearsal: Rehearsal) -> dict[str, Any]:
    """What may change from one stack to another."""
    if not rehearsal.accepted:
        return {"outcome": f"{rehearsal.outcome}: {rehearsal.message}"}
    whole = as_json(deployment, rehearsal)
    backends = {f"{kind}_backends": names for kind, names in rehearsal.backends.items()}
    return {"outcome": rehearsal.outcome, **backends, **{key: whole[key] for key in COMPARED}}

"""`plan`."""

from collections.abc import Mapping
from typing import Annotated

from typer import Option, Typer

from sparkbuild import terminal
from sparkbuild.cli.options import common, servers
from sparkbuild.errors import PrerequisiteError, SparkbuildError
from sparkbuild.launch.options import Options
from sparkbuild.terminal import gibibytes
lazy from sparkbuild.launch import assets, hub, memory
lazy from sparkbuild.launch.decision import decide
lazy from sparkbuild.launch.deployment import Deployment
lazy from sparkbuild.launch.memory import GIB, MemoryPlan
lazy from sparkbuild.launch.rehearsal import before_launch, reads
lazy from sparkbuild.launch.shape import Model
lazy from sparkbuild.node.models import whole_commits

app = Typer()


def memory_json(plan: MemoryPlan, ways: list[str]) -> dict[str, object]:
    sizes = {
        "total_gib": plan.machine.total,
        "available_gib": plan.machine.available,
        "budget_gib": plan.budget,
        "weights_gib": plan.weights,
        "workspace_gib": plan.workspace,
        "kv_cache_gib": max(plan.cache, 0),
        "kv_gib_per_sequence": plan.kv_per_sequence,
        "state_gib_per_sequence": plan.state_per_sequence,
        "speculative_gib_per_sequence": plan.speculative_per_sequence,
        "load_peak_gib": plan.load_peak,
        "headroom_gib": plan.headroom,
    }
    in_gib = {key: None if size is None else round(size / GIB, 3) for key, size in sizes.items()}
    return {
        "fits": not plan.obstacles,
        "obstacles": [obstacle.cause for obstacle in plan.obstacles],
        "suggestions": ways,
        "max_model_len": plan.context,
        "full_sequences": plan.full_sequences,
        **in_gib,
    }


def _from_the_hub(asset: assets.Asset, token: str | None) -> Model:
    try:
        return hub.look_up(asset, token).model
    except SparkbuildError as error:
        cached = whole_commits(asset.wanted(on_this_machine=True, hashed=False))
        error.remedy = f"{error.remedy} {assets.pin_advice(asset, cached)}".strip()
        raise


def _models(deployment: Deployment) -> list[Model]:
    known = assets.known_models(deployment.assets)
    first = deployment.assets[0]
    if deployment.rehearsal and known[0] is None:  # It needs no hub: only the load peak is lost.
        return []
    if deployment.rehearsal:
        return [model for model in known if model]
    if known[0] is None and first.is_local:
        raise assets.incomplete(first)
    if known[0] is None:
        weighty = [asset for asset in deployment.assets if "weights" in asset.needs]
        token = assets.hub_token(deployment.secrets)
        known = [
            model or _from_the_hub(asset, token)
            for model, asset in zip(known, weighty, strict=True)
        ]
    if not all(known):
        terminal.notice("The draft model is not downloaded, and so is not counted.")
    return [model for model in known if model]


def _machine(total_gib: float | None, available_gib: float | None) -> memory.Machine:
    total = total_gib * GIB if total_gib else memory.SPARK.total
    if available_gib is None:  # Its system is taken to need as much as a Spark's.
        system = memory.SPARK.total - memory.SPARK.available
        available = max(total - system, 0)
    else:
        available = available_gib * GIB
    return memory.Machine(total, min(total, available))


def _host_share(plan: MemoryPlan) -> float:
    return plan.machine.total - plan.machine.available + plan.processes


def _draw_bars(plan: MemoryPlan) -> None:
    rows = {
        "serving": {
            "weights": plan.weights,
            "workspace": plan.workspace,
            "KV cache": max(plan.cache, 0),
        },
        "loading": {"weights": plan.weights, "load peak": plan.load_extra},
    }
    for parts in rows.values():
        parts["host"] = _host_share(plan)
        parts["free"] = max(plan.machine.total - sum(parts.values()), 0)
    longest = max(sum(parts.values()) for parts in rows.values())
    terminal.bars([(name, list(parts.items())) for name, parts in rows.items()], longest)


def _one_sequence(plan: MemoryPlan) -> tuple[str, str]:
    """Its size, and what that is for."""
    if plan.kv_per_sequence is None:
        return "", "unknown to our arithmetic; 'sparkbuild rehearse' asks vLLM"
    remark = f"for {plan.context:,} tokens"
    extras = {"linear state": plan.state_per_sequence, "speculation": plan.speculative_per_sequence}
    for name, size in extras.items():
        if size:
            remark += f", and {size / GIB:.2f} GiB for {name}"
    return gibibytes(plan.kv_per_sequence), remark


def _draw(deployment: Deployment, plan: MemoryPlan, origin: str) -> None:
    model = deployment.assets[0].source
    size = deployment.placement.size
    nodes = f"each of {size} nodes" if size > 1 else "one node"
    terminal.result(f"{model} on {nodes} of {gibibytes(plan.machine.total)}, from {origin}\n")
    _draw_bars(plan)
    terminal.result("")
    holds = f"holds {plan.full_sequences} full sequences" if plan.context else ""
    watchdog = f"the watchdog acts at {gibibytes(memory.WATCHDOG_FLOOR)}"
    rows = [
        ["Weights", gibibytes(plan.weights), ""],
        ["Workspace", gibibytes(plan.workspace), "activations and CUDA graphs"],
        ["KV cache", gibibytes(max(plan.cache, 0)), holds],
        ["One sequence", *_one_sequence(plan)],
        ["Load peak", gibibytes(plan.load_peak), "the weights, and what the loader holds"],
        ["Host", gibibytes(_host_share(plan)), "the system, and vLLM's own processes"],
        ["Headroom", gibibytes(plan.headroom), f"at the worse of the two; {watchdog}"],
    ]
    terminal.table(["Memory", "Size", ""], rows)


def _show_reads(deployment: Deployment) -> None:
    found = reads.of(deployment)
    if found is None:
        terminal.result(
            "\n'sparkbuild rehearse', with the same options, finds the bytes that a token reads, "
            "and so the ceiling on speed."
        )
        return
    terminal.result(f"\nA token reads {found.gb_per_token:.3g} GB, by {found.source}.")
    if found.ceiling:
        terminal.result(
            f"By arithmetic, a Spark's ceiling is then {found.ceiling:,.0f} tokens a second, "
            "for one sequence without speculation."
        )
    if found.offered_args:
        terminal.result(f"\n{reads.offer_text(found)}")


def show_plan(
    deployment: Deployment,
    machine: memory.Machine,
    as_json: bool,
    more_json: Mapping[str, object] = frozendict(),
) -> None:
    """Raises, after it has printed, if the model does not fit."""
    rehearsal = deployment.rehearsal
    models = _models(deployment)
    if models and (refusal := deployment.architecture_refusal(models[0].config)):
        raise refusal
    if models and (refusal := deployment.context_refusal(models[0])):
        raise refusal
    result = deployment.memory_plan(models, machine)
    ways = deployment.ways_to_fit(models, machine)
    source = "a rehearsal" if rehearsal else models[0].origin
    if as_json:
        facts = {
            "model": deployment.assets[0].source,
            "source": source,
            "nodes": deployment.placement.size,
            **reads.as_json(reads.of(deployment)),
            **more_json,
        }
        terminal.result_json(facts | memory_json(result, ways))
    else:
        _draw(deployment, result, source if rehearsal else f"arithmetic on {source}")
        if not result.obstacles:
            terminal.result("\nIt fits.")
        _show_reads(deployment)
    if result.obstacles:
        cause = result.obstacles[0].cause
        raise PrerequisiteError(f"it does not fit: {cause}", memory.advice(ways))


@app.command(
    rich_help_panel="Serving",
    epilog="Example: sparkbuild plan -r qwen35-122b --max-model-len 262144",
)
def plan(
    vllm: servers.VllmFlags = (),
    recipe: servers.Recipe = None,
    solo: servers.Solo = False,
    nodes: servers.Nodes = (),
    tp: servers.TensorParallel = None,
    gpu_mem: servers.GpuMemory = None,
    max_model_len: servers.MaxModelLen = None,
    total_gib: Annotated[
        float | None,
        Option("--total-gib", description="A node's memory. Default: a Spark's.", ge=1, le=1e6),
    ] = None,
    available_gib: Annotated[
        float | None, Option("--available-gib", description="How much of it is available.", ge=0)
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Show how a recipe uses each node's memory, and which settings fit."""
    shorthands = servers.shorthands(tp=tp, gpu_mem=gpu_mem, max_model_len=max_model_len)
    options = Options(recipe=recipe, solo=solo, nodes=nodes, shorthands=shorthands, vllm=vllm)
    deployment = before_launch.as_remembered(decide(options))
    show_plan(deployment, _machine(total_gib, available_gib), as_json)

"""`rehearse`."""

from collections.abc import Iterator

from typer import Typer

from sparkbuild import terminal
from sparkbuild.cli.options import builds, common, servers
from sparkbuild.errors import HostError, PrerequisiteError
from sparkbuild.formats.rehearsal import BROKEN, FP8_GROUPED_GEMM, K64_TILES
from sparkbuild.launch.options import Options
from sparkbuild.terminal import gibibytes
lazy from sparkbuild.cli.plan import show_plan
lazy from sparkbuild.image.options import BuildOptions
lazy from sparkbuild.launch import assets, choices, memory
lazy from sparkbuild.launch.decision import decide
lazy from sparkbuild.launch.deployment import Deployment
lazy from sparkbuild.launch.rehearsal import (
    answers,
    before_launch,
    by_itself,
    reads,
    refusal,
    summary,
)
lazy from sparkbuild.launch.rehearsal.result import BANDWIDTH, GB, Rehearsal
lazy from sparkbuild.recipe import consent

OUR_KERNELS = {
    FP8_GROUPED_GEMM: "the FP8 grouped GEMM",
    K64_TILES: "the K=64 tiles, wherever FlashInfer's tuner prefers them",
}

app = Typer()


def _our_kernels(rehearsal: Rehearsal) -> str:
    if rehearsal.our_kernels:
        return "reached: " + "; ".join(OUR_KERNELS[name] for name in rehearsal.our_kernels)
    return "unknown" if rehearsal.untried else "not reached by this model"


def _choices(rehearsal: Rehearsal) -> Iterator[list[str]]:
    backends = rehearsal.backends
    yield ["Attention", ", ".join(backends["attention"]) or "none named"]
    yield ["MoE", ", ".join(backends["moe"]) or "none named"]
    yield ["Dense", ", ".join(backends["dense"]) or "none named, as with unquantised layers"]
    yield ["CUDA graphs", rehearsal.cudagraph_mode]
    yield ["sparkbuild's kernels", _our_kernels(rehearsal)]
    yield ["Cache block", f"{rehearsal.block_size:,} tokens"]
    for name, kernels in rehearsal.modules.items():
        yield ["FlashInfer module", f"{name}: {', '.join(kernels)}" if kernels else name]
    for name in rehearsal.other_modules:
        yield ["FlashInfer module", f"{name}, which the server compiles as it starts"]


def _nodes(deployment: Deployment, rehearsal: Rehearsal) -> Iterator[list[str]]:
    plans = summary.node_plans(deployment, rehearsal)
    for node, (stage, plan) in enumerate(plans):
        weights = gibibytes(stage.weights)
        if stage.speculative_weights:
            weights += f", of which {gibibytes(stage.speculative_weights)} speculate"
        sequence = f"{(plan.kv_per_sequence or 0) / memory.GIB:.2f} GiB for {plan.context:,} tokens"
        fitting = f"{plan.full_sequences:,}" if plan.kv_per_sequence else "any number"
        yield [str(node), weights, sequence, fitting]


def _show_reads(rehearsal: Rehearsal) -> None:
    rows = [[part, f"{size / GB:.2f}"] for part, size in rehearsal.read_by_part.items()]
    rows.append(["in all", f"{rehearsal.gb_per_token:.2f}"])
    terminal.table(["One token reads", "GB"], rows)
    if rehearsal.ceiling:
        bandwidth = BANDWIDTH[rehearsal.capability] // GB
        terminal.result(
            f"\nAt {bandwidth} GB/s, one sequence cannot pass {rehearsal.ceiling:,.0f} tokens a "
            "second without speculation. That is a ceiling, not a measurement."
        )
    if rehearsal.offer:
        terminal.result(f"\n{reads.offer_text(reads.from_rehearsal(rehearsal))}")


def _show(deployment: Deployment, rehearsal: Rehearsal) -> None:
    model = deployment.assets[0].source
    terminal.result(f"vLLM {rehearsal.vllm} accepts {model} on an {rehearsal.gpu}.\n")
    terminal.table(["It chooses", ""], _choices(rehearsal))
    terminal.result("")
    headings = ["Node", "Weights", "Cache for one sequence", "Full sequences"]
    terminal.table(headings, _nodes(deployment, rehearsal))
    terminal.result("")
    _show_reads(rehearsal)


def _warn(deployment: Deployment, rehearsal: Rehearsal) -> None:
    for warning in rehearsal.warnings:
        terminal.notice(warning)
    block = rehearsal.block_size if rehearsal.chunks_end_on_blocks else None
    if advice := choices.chunk_advice(deployment, block):
        terminal.notice(advice)
    for failure in rehearsal.untried:
        terminal.notice(f"Not all of the model could be run, so it may use more kernels: {failure}")
    machine = summary.machine_of(rehearsal)
    if obstacles := deployment.memory_plan([], machine).obstacles:
        models = [model for model in assets.known_models(deployment.assets) if model]
        advice = memory.advice(deployment.ways_to_fit(models, machine))
        terminal.notice(f"It does not fit: {obstacles[0].cause}. {advice}")


def _fall_back(deployment: Deployment, why: str, as_json: bool) -> None:
    terminal.notice(f"This model cannot be rehearsed: {why}")
    terminal.notice("What follows is sparkbuild's arithmetic, and not vLLM's answer.")
    more = {"rehearsed": False, "accepted": None, "message": why}
    show_plan(deployment, memory.SPARK, as_json, more)


def _rehearsal(deployment: Deployment, building: BuildOptions) -> Rehearsal:
    try:
        question = answers.ask(deployment)
    except (HostError, PrerequisiteError) as error:
        if not assets.known_models(deployment.assets)[0]:  # Then there is no arithmetic either.
            raise
        return Rehearsal(outcome=BROKEN, message=str(error))
    rehearsal = by_itself.rehearse(question, building)
    if not rehearsal.accepted:
        terminal.notice(f"All that vLLM said is in {answers.log_file()}")
    return rehearsal


@app.command(
    rich_help_panel="Serving",
    epilog="Example: sparkbuild rehearse -r qwen35-122b -- --moe-backend marlin",
)
def rehearse(
    vllm: servers.VllmFlags = (),
    recipe: servers.Recipe = None,
    solo: servers.Solo = False,
    nodes: servers.Nodes = (),
    tp: servers.TensorParallel = None,
    gpu_mem: servers.GpuMemory = None,
    max_model_len: servers.MaxModelLen = None,
    mounts: servers.Mounts = (),
    image: servers.Image = None,
    env: servers.Env = (),
    mods: servers.Mods = (),
    mods_dir: common.ModsDir = (),
    ray: servers.Ray = False,
    trusted: common.Trust = False,
    base: builds.Base = None,
    network_mode: builds.NetworkMode = None,
    pull_from: builds.PullFrom = None,
    verify: builds.Verify = True,
    as_json: common.Json = False,
) -> None:
    """Ask the image's own vLLM what it will do with a model, with no GPU and no weights."""
    options = Options(
        recipe=recipe,
        solo=solo,
        nodes=nodes,
        image=image,
        platform=by_itself.NATIVE_PLATFORM,
        base=base,
        mods=mods,
        env=env,
        mounts=mounts,
        ray=ray,
        shorthands=servers.shorthands(tp=tp, gpu_mem=gpu_mem, max_model_len=max_model_len),
        vllm=vllm,
    )
    deployment = decide(options)
    consent.require(deployment.recipe, serving=True, trusted=trusted)
    building = BuildOptions(network_mode, verify, builds.repository_of(pull_from))
    rehearsal = _rehearsal(deployment, building)
    if rehearsal.refused:
        error = refusal.error_for(deployment, rehearsal.message)
        if as_json:
            answer = {"rehearsed": True, "accepted": False, "message": rehearsal.message}
            terminal.result_json(error.as_json() | answer)
        raise error
    if not rehearsal.accepted:
        _fall_back(deployment, rehearsal.message, as_json)
        return
    deployment = before_launch.following(deployment, rehearsal)
    if as_json:
        terminal.result_json(summary.as_json(deployment, rehearsal))
    else:
        _show(deployment, rehearsal)
    _warn(deployment, rehearsal)

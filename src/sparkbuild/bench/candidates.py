"""The values that a search tries for one setting, and which of them a rehearsal finds valid."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sparkbuild import terminal
from sparkbuild.bench import contenders
from sparkbuild.bench.contenders import SPECULATION, SPECULATIVE_TOKENS, Entrant
from sparkbuild.errors import UsageError
from sparkbuild.launch import arguments, choices
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.rehearsal import summary
from sparkbuild.launch.rehearsal.before_launch import CHUNK
from sparkbuild.launch.rehearsal.result import Rehearsal

DEPTH = "speculation"
# In the order of the search. Speculation comes last, as its best depth depends on the kernels.
SETTINGS = {
    "moe": "moe-backend",
    "dense": "linear-backend",
    "attention": "attention-backend",
    DEPTH: SPECULATIVE_TOKENS,
}
# vLLM also lists those for other makers' GPUs, for NVLink, and for checking its numbers.
FOR_BOTH = (
    *("cutlass", "flashinfer_cutlass", "flashinfer_cutedsl", "flashinfer_trtllm"),
    *("flashinfer_b12x", "b12x", "marlin", "humming", "triton", "deep_gemm"),
)
BACKENDS = {
    "moe": FOR_BOTH,
    "dense": (*FOR_BOTH, "flashinfer_cudnn", "torch"),
    "attention": ("FLASHINFER", "FLASH_ATTN", "TRITON_ATTN", "TRITON_FLASHINFER", "B12X"),
}
LATENT_ATTENTION = ("TRITON_MLA", "FLASHINFER_MLA", "FLASH_ATTN_MLA", "CUTLASS_MLA", "FLASHMLA")
DEEPEST = 5  # Or one more than the recipe's.

# It gives the entrant's deployment, with what vLLM made of it.
Rehearse = Callable[[Entrant], tuple[Deployment, Rehearsal]]


@dataclass
class Field:
    """The entrants for one setting. The first is the recipe as it stands."""

    entrants: list[Entrant]
    left_out: dict[str, str] = field(default_factory=dict)  # Why, by label.


def _speculation(deployment: Deployment) -> dict[str, object]:
    return arguments.as_map(deployment.settings.get(SPECULATION))


def _depth(deployment: Deployment) -> int:
    return int(str(_speculation(deployment).get("num_speculative_tokens", 0)))


def why_not(kind: str, deployment: Deployment, rehearsal: Rehearsal) -> str | None:
    """Why there is nothing to search of this kind."""
    flag = SETTINGS[kind].partition(".")[0]
    if flag in deployment.typed:
        return f"the command line sets --{flag}"
    if kind == DEPTH:
        return None if _depth(deployment) else f"the recipe has no {SPECULATION} with a depth"
    if flag not in deployment.recipe.locked[1].vllm.flags:
        return f"this vLLM has no --{flag}"
    return None if rehearsal.backends.get(kind) else f"vLLM names no {kind} backend for this model"


def _values(kind: str, deployment: Deployment, rehearsal: Rehearsal) -> list[str]:
    if kind == DEPTH:
        own = _depth(deployment)
        depths = {*range(DEEPEST + 1), own - 1, own + 1} - {own}
        return [str(depth) for depth in sorted(depths)]
    is_latent = kind == "attention" and any("MLA" in name for name in rehearsal.backends[kind])
    names = LATENT_ATTENTION if is_latent else BACKENDS[kind]
    interface = deployment.recipe.locked[1].vllm
    return [name for name in names if interface.accepts(SETTINGS[kind], name)]


def _changed(standing: Entrant, deployment: Deployment, kind: str, value: str) -> Entrant:
    entrant = contenders.with_flag(standing, SETTINGS[kind], value)
    if kind == DEPTH:
        return entrant
    speculation = _speculation(deployment)
    if kind == "moe" and speculation and "moe_backend" not in speculation:
        # The head would inherit the backend, and is often in another number format.
        entrant = contenders.with_flag(entrant, f"{SPECULATION}.moe_backend", "auto")
    return contenders.without_expectation(entrant, kind)


def _with_whole_blocks(entrant: Entrant, deployment: Deployment, rehearsal: Rehearsal) -> Entrant:
    """The cache's block grows with the depth, and a step that cannot hold it is slow."""
    if not rehearsal.chunks_end_on_blocks or CHUNK not in deployment.settings:
        return entrant
    least = choices.whole_blocks(deployment, rehearsal.block_size)
    return contenders.with_flag(entrant, CHUNK, str(least)) if deployment.chunk < least else entrant


def _fault(rehearsal: Rehearsal, standing: Rehearsal) -> str | None:
    if rehearsal.refused:
        return f"vLLM refuses it: {rehearsal.message}"
    if not rehearsal.accepted:
        return f"it cannot be rehearsed: {rehearsal.message}"
    if rehearsal.cudagraph_mode == choices.NO_GRAPHS != standing.cudagraph_mode:
        return "vLLM would turn its CUDA graphs off"
    return None


def _misfit(deployment: Deployment, rehearsal: Rehearsal) -> str | None:
    plan = replace(deployment, rehearsal=rehearsal).memory_plan([], summary.machine_of(rehearsal))
    if plan.obstacles and "memory" not in deployment.policy.ignore:
        return f"it does not fit: {plan.obstacles[0].cause}"
    return None


def _chosen(rehearsal: Rehearsal, kind: str) -> frozenset[str]:
    return frozenset(map(choices.backend_name, rehearsal.backends.get(kind, ())))


def _label(kind: str, value: object) -> str:
    return f"{'speculative-tokens' if kind == DEPTH else SETTINGS[kind]}={value}"


def field_for(standing: Entrant, kind: str, rehearse: Rehearse) -> Field:
    deployment, usual = rehearse(standing)
    own = _depth(deployment) if kind == DEPTH else deployment.settings.get(SETTINGS[kind], "auto")
    found = Field([replace(standing, label=_label(kind, own))])
    # vLLM takes a backend that has no kernel for a layer, and then chooses by itself.
    seen = {_chosen(usual, kind): _label(kind, own)}
    # The made-up GPU may be a smaller one of its family than the user has.
    knows_the_memory = not _misfit(deployment, usual)
    for value in _values(kind, deployment, usual):
        label = _label(kind, value)
        if label == _label(kind, own):
            continue
        terminal.notice(f"Rehearsing {label}.")
        try:
            entrant = replace(_changed(standing, deployment, kind, value), label=label)
            changed, rehearsal = rehearse(entrant)
        except UsageError as error:  # Such as a package that the image lacks.
            found.left_out[label] = str(error)
            continue
        fault = _fault(rehearsal, usual)
        if not fault and knows_the_memory:
            fault = _misfit(changed, rehearsal)
        if fault:
            found.left_out[label] = fault
        elif kind != DEPTH and seen.setdefault(_chosen(rehearsal, kind), label) != label:
            found.left_out[label] = f"it gets the kernels of {seen[_chosen(rehearsal, kind)]}"
        else:
            found.entrants.append(_with_whole_blocks(entrant, changed, rehearsal))
    return found

"""The bytes that a deployment reads for each token, as far as that is known with no engine."""

import hashlib
import json
import re
from dataclasses import dataclass

from sparkbuild.launch import arguments
from sparkbuild.launch.arguments import Settings
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.rehearsal.result import GB, SPARK_CAPABILITY, Rehearsal, ceiling_of
from sparkbuild.recipe import catalog, figures
lazy from sparkbuild.recipe import writer

COST = "That changes the answers, and 'sparkbuild bench --against' shows by how much."
# These leave the model's weights, and their division among the nodes, as they are.
NO_BEARING = re.compile(
    r"gpu-memory-utilization.*|max-model-len|max-num-(seqs|batched-tokens)|block-size"
    r"|kv-cache-(dtype|memory-bytes)|enable-(prefix-caching|chunked-prefill|auto-tool-choice)"
    r"|(tool-call|reasoning)-parser|chat-template|served-model-name|mm-processor-cache-gb"
    r"|speculative-config|disable-custom-all-reduce|enforce-eager|seed|ssl-.*"
)


@dataclass(frozen=True)
class Reads:
    gb_per_token: float
    ceiling: float | None  # Only for a GB10.
    source: str
    offered_args: Settings | None  # They quantise the large layers that are in 16 bits.
    offered_gb_per_token: float | None

    @property
    def offered_ceiling(self) -> float | None:
        if not (self.ceiling and self.offered_gb_per_token):
            return None
        return self.ceiling * self.gb_per_token / self.offered_gb_per_token


def from_rehearsal(rehearsal: Rehearsal) -> Reads:
    offer = rehearsal.offer
    return Reads(
        gb_per_token=rehearsal.gb_per_token,
        ceiling=rehearsal.ceiling,
        source="a rehearsal",
        offered_args=offer.args if offer else None,
        offered_gb_per_token=offer.read / GB if offer else None,
    )


def fingerprint(deployment: Deployment) -> str:
    """Equal for deployments that read the same weights. The command line counts."""
    recipe = deployment.recipe
    build = recipe.settings.build.model_dump(mode="json", include={"vllm", "flashinfer", "arch"})
    flags = {
        flag: arguments.as_map(value) or str(value)  # The command line has only text.
        for flag, value in deployment.settings.items()
        if not NO_BEARING.fullmatch(flag)
        and not (flag.endswith("-parallel-size") and str(value) == "1")
    }
    variables = {name: text for name, text in deployment.env.items() if name.startswith("VLLM_")}
    mods = [mod.name for mod in (*recipe.mods, *deployment.image_choice.mods)]
    others_code = [name for name in mods if name not in catalog.shipped_mods()]
    model = deployment.assets[0].source
    deciding = [model, build, flags, variables, others_code, deployment.foreign_image]
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


def _from_the_catalogue(deployment: Deployment) -> Reads | None:
    wanted = fingerprint(deployment)
    for name, each in figures.recorded().items():
        if each.reads_fingerprint != wanted:
            continue
        kind = "assembled from published parts" if each.assembled else "that others have published"
        return Reads(
            gb_per_token=each.gb_per_token,
            ceiling=ceiling_of(each.gb_per_token, SPARK_CAPABILITY),
            source=f"our rehearsal of {name}, with a configuration {kind}",
            offered_args=each.offered_args,
            offered_gb_per_token=each.offered_gb_per_token,
        )
    return None


def of(deployment: Deployment) -> Reads | None:
    """From its own rehearsal, or else from that of a shipped recipe that reads the same."""
    if deployment.rehearsal:
        return from_rehearsal(deployment.rehearsal)
    return _from_the_catalogue(deployment)


def _speed_json(gb_per_token: float | None, ceiling: float | None) -> dict[str, float | None]:
    return {
        "gb_per_token": None if gb_per_token is None else round(gb_per_token, 3),
        "ceiling_tokens_per_second": round(ceiling, 1) if ceiling else None,
    }


def as_json(reads: Reads | None) -> dict[str, object]:
    if reads is None:
        return {**_speed_json(None, None), "gb_per_token_source": None, "fewer_bytes": None}
    offer = None
    if reads.offered_args:
        speed = _speed_json(reads.offered_gb_per_token, reads.offered_ceiling)
        offer = {"args": reads.offered_args, **speed}
    speed = _speed_json(reads.gb_per_token, reads.ceiling)
    return {**speed, "gb_per_token_source": reads.source, "fewer_bytes": offer}


def _saving(reads: Reads) -> str:
    saving = f"a token reads {reads.offered_gb_per_token:.3g} GB, not {reads.gb_per_token:.3g}"
    if reads.offered_ceiling:
        saving += f", for a ceiling of {reads.offered_ceiling:,.0f}"
    return f"Large layers are in 16 bits. With those in FP8, {saving}."


def offer_text(reads: Reads) -> str:
    """What the setting saves and what it costs, and then its lines as a recipe has them."""
    setting = writer.as_yaml({"serve": {"args": reads.offered_args}}).rstrip()
    return f"{_saving(reads)}\n{COST} To try it, add:\n\n{setting}"


def offer_remarks(reads: Reads) -> list[str]:
    """The same, for the comments of a recipe."""
    if not reads.offered_args:
        return []
    lines = [writer.line(flag, value, depth=1) for flag, value in reads.offered_args.items()]
    return [_saving(reads), f"{COST} To try it, add under args:", *lines]

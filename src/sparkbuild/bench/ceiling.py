"""How near decoding came to what a Spark's memory allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sparkbuild.bench.results import Ceiling
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.rehearsal import reads

SPARKS_GPU = "GB10"


@dataclass(frozen=True)
class Share:
    sequences: int  # That one step serves.
    tokens_per_step: float  # For each sequence. Speculation makes it more than one.
    ceiling_tokens_per_second: float
    reached: float


def are_sparks(machines: Sequence[Mapping[str, str]]) -> bool:
    return bool(machines) and all(SPARKS_GPU in machine["gpu"] for machine in machines)


def of(deployment: Deployment, machines: Sequence[Mapping[str, str]]) -> Ceiling | None:
    found = reads.of(deployment)
    if not (found and found.ceiling and are_sparks(machines)):
        return None
    settings = deployment.settings
    replicas = int(settings.get("data-parallel-size", 1))
    sequences = settings.get("max-num-seqs")
    return Ceiling(
        gb_per_token=found.gb_per_token,
        tokens_per_second=found.ceiling,
        source=found.source,
        most_sequences=int(sequences) * replicas if sequences else None,
    )


def share(ceiling: Ceiling, speed: float, concurrency: int, acceptance: Sequence[float]) -> Share:
    """A step reads at least one token's weights, however many tokens it gives."""
    sequences = min(concurrency, ceiling.most_sequences or concurrency)
    tokens_per_step = 1 + sum(acceptance)
    most = ceiling.tokens_per_second * sequences * tokens_per_step
    return Share(sequences, tokens_per_step, most, speed / most)

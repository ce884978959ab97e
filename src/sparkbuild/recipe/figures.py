"""What rehearsals found for the shipped recipes. scripts/rehearse_catalogue.py writes the file."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from typing import Any

from sparkbuild import paths
from sparkbuild.recipe.model import Settings

FILE = paths.DATA / "recipes/figures.json"


@dataclass(frozen=True)
class Figures:
    """For each node."""

    fingerprint: str  # Of the settings that were rehearsed.
    weights_gib: float
    kv_gib_per_sequence: float
    memory_gib: float  # The least that serves: the weights, the workspace and one full sequence.
    ceiling_tokens_per_second: float
    reads_fingerprint: str  # Of the fewer settings on which the next three depend.
    gb_per_token: float
    offered_args: dict[str, Any] | None  # They quantise the large layers that are in 16 bits.
    offered_gb_per_token: float | None
    source: str  # Of the model's configuration.
    assembled: bool  # From parts that the source gives, and not the checkpoint's own file.


def fingerprint(settings: Settings) -> str:
    """Equal for recipes to which a rehearsal gives the same figures."""
    build = settings.build.model_dump(mode="json", include={"vllm", "flashinfer", "arch"})
    serve = settings.serve
    args = {flag: value for flag, value in serve.args.items() if flag != "gpu-memory-utilization"}
    deciding = [settings.model, build, args, serve.env, serve.image]
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


@cache
def recorded() -> dict[str, Figures]:
    """By the recipe's name."""
    return {name: Figures(**entry) for name, entry in json.loads(FILE.read_bytes()).items()}


def of(settings: Settings) -> Figures | None:
    """A user's recipe has them too, as long as it serves as one of ours does."""
    wanted = fingerprint(settings)
    return next((each for each in recorded().values() if each.fingerprint == wanted), None)

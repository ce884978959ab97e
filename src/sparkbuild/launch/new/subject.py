"""All that can be learnt of the model that the user named."""

import re
from dataclasses import dataclass
from pathlib import Path

from sparkbuild import terminal
from sparkbuild.errors import (
    HostError,
    PrerequisiteError,
    SparkbuildError,
    UsageError,
    did_you_mean,
)
from sparkbuild.launch import assets
from sparkbuild.launch.new import checkpoint, matching
from sparkbuild.launch.new.checkpoint import Checkpoint
from sparkbuild.launch.new.matching import Match
from sparkbuild.launch.new.upstream import Upstream
from sparkbuild.launch.shape import Model
from sparkbuild.recipe.serve_rules import token_count

GB = 10**9
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# The maintainers' vram_minimum_gb is 1.2 times the parameters' bits.
THEIR_MARGIN = 1.2
# Scales, and the layers that a quantiser leaves alone, come on top. By the bits of a weight.
OVERHEAD = {4: 1.3, 8: 1.05}


@dataclass(frozen=True)
class Subject:
    source: str  # A repository, or a folder's absolute path.
    checkpoint: Checkpoint | None  # None if its files could not be seen.
    match: Match | None

    @property
    def model(self) -> Model | None:
        """For the memory plan. None if nothing says how large it is."""
        if self.checkpoint and self.checkpoint.model.weight_bytes:
            return self.checkpoint.model
        size = _listed_size(self.source, self.match) if self.match else 0
        config = self.checkpoint.config if self.checkpoint else {}
        return Model(config, size, "vLLM's figure for its size") if size else None


def _listed_size(source: str, match: Match) -> int:
    """In bytes, or 0 if it cannot be told."""
    variant = match.entry.variant
    listed_bits = matching.bits_in(variant.precision)
    if not (match.is_exact or (listed_bits and match.found_by != matching.BY_ARCHITECTURE)):
        return 0
    bits = listed_bits
    size = variant.vram_minimum_gb * GB / THEIR_MARGIN
    if not match.is_exact:
        bits = matching.bits_in(source) or listed_bits
        size *= bits / listed_bits
    # Some of their figures are from the real files, and so include the overhead already.
    overhead = OVERHEAD.get(bits, 1)
    count = token_count(match.entry.recipe.model.parameter_count.lower().replace("b", "g"))
    bare = min(size, count * bits / 8) if count else size
    return int(max(size, bare * overhead))


def source_of(typed: str) -> str:
    path = Path(typed).expanduser() if typed.startswith("~/") else Path(typed)
    if typed and path.is_dir():
        return str(path.resolve())
    if path.is_file():
        raise UsageError(f"{typed} is a file", "Name the model's folder, or its id on the hub.")
    if HUB_ID.fullmatch(typed):
        return typed
    if typed.startswith(("/", ".", "~")):
        raise UsageError(f"there is no folder {typed}", "Check the path.")
    remedy = "Write its id on the hub, such as openai/gpt-oss-20b, or a folder's path."
    raise UsageError(f"{typed[:200]!r} is not a model's name", remedy)


def _from_the_hub(source: str, revision: str, upstream: Upstream) -> Checkpoint | None:
    """Only the hub's word that it has no such model is an error, and not for one in the list."""
    if assets.hub_is_switched_off():
        return None
    try:
        return checkpoint.on_the_hub(source, revision, assets.hub_token({}))
    except (HostError, PrerequisiteError) as error:
        names = [entry.name for entry in matching.entries(upstream)]
        is_listed = source.lower() in map(str.lower, names)
        if isinstance(error, PrerequisiteError) and not is_listed:
            raise _with_similar_name(error, source, names) from None
        terminal.notice(f"notice: {error}, so the recipe is written without seeing its files.")
        return None


def _with_similar_name(error: SparkbuildError, source: str, names: list[str]) -> SparkbuildError:
    if "Check the name" in error.remedy and names:
        error.remedy = f"{did_you_mean(source, names, ' ')} {error.remedy}".strip()
    return error


def examine(source: str, revision: str, upstream: Upstream) -> Subject:
    found = checkpoint.on_this_machine(source, revision)
    found = found or _from_the_hub(source, revision, upstream)
    return Subject(source, found, matching.find(source, found, upstream))

"""What a rehearsal found. Sizes are in bytes."""

from pydantic import BaseModel, ConfigDict, JsonValue

from sparkbuild.formats.rehearsal import ACCEPTED, REFUSED

GB = 10**9
SPARK_CAPABILITY = 121
# Bytes a second, from NVIDIA's data sheet. Other GPUs of one capability differ, and so have none.
BANDWIDTH = {SPARK_CAPABILITY: 273 * GB}


def ceiling_of(gb_per_token: float, capability: int) -> float | None:
    """The tokens a second that the memory's speed allows one sequence, with no speculation."""
    if capability not in BANDWIDTH or not gb_per_token:
        return None
    return BANDWIDTH[capability] / GB / gb_per_token


class Stage(BaseModel):
    """Each node of one stage of the pipeline. Without pipeline parallelism there is one stage."""

    model_config = ConfigDict(defer_build=True)  # Most commands import this and never use it.

    weights: int  # With the speculative head's.
    speculative_weights: int
    sequence: dict[int, int]  # The cache that one sequence takes, by its length in tokens.
    read: dict[str, float]  # The weights that one token reads, by part.


class Offer(BaseModel):
    """Settings that quantise the large 16-bit layers as they load. vLLM was rehearsed with them."""

    model_config = Stage.model_config

    args: dict[str, JsonValue]
    read: float  # By one token, with them.


class Rehearsal(BaseModel):
    model_config = Stage.model_config

    outcome: str
    message: str = ""  # Why it was refused, or broke.
    capability: int = 0
    gpu: str = ""
    gpu_memory: int = 0
    vllm: str = ""
    stages: list[Stage] = []
    context: int = 0
    block_size: int = 0
    chunks_end_on_blocks: bool = False  # As with linear attention and prefix caching.
    chunk: int = 0  # The most tokens in one step.
    sequences: int = 0  # The most at once.
    cudagraph_mode: str = ""
    backends: dict[str, list[str]] = {}
    warnings: list[str] = []
    our_kernels: list[str] = []
    modules: dict[str, list[str]] = {}  # FlashInfer's that a recipe can name, with their kernels.
    other_modules: list[str] = []  # Under FlashInfer's own names. The server compiles them.
    untried: list[str] = []  # Layers that could not be called, and so may load more modules.
    offer: Offer | None = None

    @property
    def accepted(self) -> bool:
        return self.outcome == ACCEPTED

    @property
    def refused(self) -> bool:
        return self.outcome == REFUSED

    @property
    def read_by_part(self) -> dict[str, float]:
        """A token passes through the stages in turn, and through a stage's nodes at once."""
        parts: dict[str, float] = {}
        for stage in self.stages:
            for part, size in stage.read.items():
                parts[part] = parts.get(part, 0) + size
        return dict(sorted(parts.items(), key=lambda item: -item[1]))

    @property
    def gb_per_token(self) -> float:
        return sum(self.read_by_part.values()) / GB

    @property
    def ceiling(self) -> float | None:
        return ceiling_of(self.gb_per_token, self.capability)

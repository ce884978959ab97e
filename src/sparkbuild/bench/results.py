"""What a benchmark has measured so far, as it is saved."""

from datetime import datetime
from pathlib import Path
from statistics import geometric_mean
from typing import Literal

from pydantic import BaseModel, ValidationError

from sparkbuild import paths
from sparkbuild.errors import UsageError

FILE = "results.json"
METRICS = ("prefill", "decode")


class Workload(BaseModel):
    prompt_tokens: list[int]
    output_tokens: int
    concurrency: list[int]
    runs: int  # Of each case in each start, after one to warm up.
    rounds: int


class Contender(BaseModel):
    label: str
    model: str
    image: str
    versions: dict[str, str]
    settings: str  # A hash, because they may hold secrets.


class Case(BaseModel):
    prompt_tokens: int
    concurrency: int
    prefill: list[float]  # Tokens a second, for all requests together, in each run.
    decode: list[float]


class Passage(BaseModel):
    """How a server scored one passage of the fixed text."""

    tokens: str  # A checksum, which is equal where the tokenizers agree.
    logprob: float  # Of all its tokens.
    likeliest: list[str]  # At each place, the token that the server would have chosen.


class Answers(BaseModel):
    passages: list[Passage] = []
    why_not: str = ""  # If there are none.


class Ceiling(BaseModel):
    gb_per_token: float
    tokens_per_second: float  # For one sequence, with no speculation.
    source: str
    most_sequences: int | None  # That the server takes at once, if its settings say.


class MeasuredStart(BaseModel):
    """One server's turn."""

    backends: dict[str, list[str]]
    reach: str  # Whether the workload gets to the patched kernels.
    output: str
    cases: list[Case]
    acceptance: list[float]  # Of speculative tokens, by position.
    rehearsal: list[dict[str, object]] = []  # How the start compares with it.
    ceiling: Ceiling | None = None  # Only on Sparks.
    answers: Answers | None = None  # Only in one round, and only if the precision may differ.


class Results(BaseModel):
    format: Literal[1] = 1
    started: datetime
    tools: dict[str, str]
    text: str  # What the prompts are cut from.
    machines: list[dict[str, str]] = []
    workload: Workload
    contenders: list[Contender]  # The others are compared with the first.
    rounds: list[list[MeasuredStart]] = []  # Only whole ones, each in the contenders' order.
    precision: list[str] = []  # What differs between the contenders, and may change their numbers.
    failed: dict[str, str] = {}  # In a search: why a server is no longer a contender, by its label.

    @property
    def finished(self) -> bool:
        is_walkover = bool(self.failed) and len(self.contenders) == 1
        return is_walkover or len(self.rounds) >= self.workload.rounds

    def continues(self, earlier: Results) -> bool:
        same = {"tools", "text", "workload"}
        standing = [each for each in self.contenders if each.label not in earlier.failed]
        if standing != earlier.contenders:
            return False
        return self.model_dump(include=same) == earlier.model_dump(include=same)

    def drop(self, label: str, why: str) -> None:
        index = [contender.label for contender in self.contenders].index(label)
        del self.contenders[index]
        for starts in self.rounds:
            del starts[index]
        self.failed[label] = why

    def samples(self, contender: int, case: int, metric: str) -> list[float]:
        """One for each start; with a single start, its runs."""
        runs: list[list[float]] = [
            getattr(starts[contender].cases[case], metric) for starts in self.rounds
        ]
        if len(runs) == 1:
            return runs[0]
        return [geometric_mean(of_one_start) for of_one_start in runs]

    def save(self, folder: Path) -> None:
        paths.write(folder / FILE, self.model_dump_json(indent=1))


def read(folder: Path) -> Results:
    try:
        return Results.model_validate_json((folder / FILE).read_bytes())
    except ValidationError:
        raise UsageError(
            f"{folder / FILE} is not a benchmark's", "Choose another folder."
        ) from None

"""The problems that every GEMM must get right, and how its output is judged."""

from dataclasses import dataclass

import torch

# For any one element, as a share of its own size plus a typical one's. Rounding to bf16 gives up to
# 0.004, and a lost tile or a wrong scale gives about 1.
TOLERANCE = 0.02
GUARD_ROWS = 4
OUTPUTS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Case:
    name: str
    rows: tuple[int, ...]  # For each expert.
    n: int
    k: int


CASES = (
    Case("one K tile", (128,), 128, 64),
    Case("two K tiles", (40,), 256, 128),
    Case("part of a K tile", (130, 7), 136, 96),
    Case("an odd number of K tiles", (150, 33), 384, 704),
    Case("many K tiles", (100, 29), 256, 2816),
    Case("many K tiles and few rows", (9, 35), 256, 2816),
    Case("ragged groups", (1, 127, 128, 129, 300, 31, 257), 272, 320),
    Case("empty experts", (0, 0, 90, 0, 0, 5, 140, 0), 256, 192),
    Case("one routed row", (0, 1, 0), 128, 256),
    # vLLM exchanges M and N up to the first of these.
    Case("64 routed rows", (33, 0, 30, 1), 256, 256),
    Case("65 routed rows", (33, 0, 30, 2), 256, 256),
    # Far more tiles than any GPU has SMs, so that each block replaces its descriptors.
    Case("many groups for each block", tuple(i * 7 % 11 for i in range(256)), 384, 192),
    Case("many groups and few rows", (1, 1, 1, 0) * 21, 1280, 192),
)


def generator(case: Case) -> torch.Generator:
    return torch.Generator().manual_seed(CASES.index(case))


def blank_output(rows: int, n: int, output: str) -> torch.Tensor:
    """NaN shows what a kernel did not write, and in the last rows what it should not have."""
    return torch.full((rows + GUARD_ROWS, n), torch.nan, dtype=OUTPUTS[output], device="cuda")


def errors(outputs: list[torch.Tensor], reference: torch.Tensor) -> tuple[float, float]:
    """The relative error of the whole, and of the worst element."""
    if not torch.cat([each[-GUARD_ROWS:] for each in outputs]).isnan().all():
        raise ArithmeticError("it wrote past the end of its output")
    difference = torch.cat([each[:-GUARD_ROWS] for each in outputs]).cpu().float() - reference
    if not difference.isfinite().all():
        raise ArithmeticError("some of its output is missing or not finite")
    typical = reference.square().mean().sqrt()
    worst = (difference.abs() / (reference.abs() + typical)).max()
    return float(difference.norm() / reference.norm()), float(worst)

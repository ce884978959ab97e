"""The FP8 grouped GEMM, called as vLLM's MoE layer calls it."""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate, product

import torch

from .cases import GUARD_ROWS, OUTPUTS, Case, blank_output, errors, generator

MOST_SWAPPED_ROWS = 64


@functools.lru_cache(1)
def _operands(case: Case) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A and B on the GPU, and their product before scaling."""
    random = generator(case)
    a, b = (
        torch.randn(shape, generator=random).to(torch.float8_e4m3fn)
        for shape in ((sum(case.rows), case.k), (len(case.rows), case.n, case.k))
    )
    groups = zip(a.float().split(case.rows), b.float(), strict=True)
    return a.cuda(), b.cuda(), torch.cat([rows @ weights.T for rows, weights in groups])


def _run(output: str, per_token: bool, per_channel: bool, case: Case) -> tuple[float, float]:
    a, b, unscaled = _operands(case)
    random, rows, experts = generator(case), sum(case.rows), len(case.rows)
    a_scales = 0.25 + torch.rand(rows if per_token else 1, 1, generator=random)
    b_scales = 0.25 + torch.rand(experts, case.n if per_channel else 1, generator=random)
    reference = unscaled * a_scales * b_scales.repeat_interleave(torch.tensor(case.rows), 0)

    swapped = rows <= MOST_SWAPPED_ROWS
    sizes = [(case.n, m, case.k) if swapped else (m, case.n, case.k) for m in case.rows]
    out = blank_output(rows, case.n, output)
    torch.ops._sparkbuild.grouped_fp8_mm(
        *(out[:-GUARD_ROWS], a, b.transpose(1, 2), a_scales.cuda(), b_scales.cuda()),
        torch.tensor([0, *accumulate(case.rows[:-1])], device="cuda"),
        torch.tensor(sizes, dtype=torch.int32, device="cuda"),
        *(torch.full((experts,), stride, device="cuda") for stride in (case.k, case.k, case.n)),
        *(per_token, per_channel),
    )
    return errors([out], reference)


def kernels(library: str) -> Iterator[tuple[str, Callable[[Case], tuple[float, float]]]]:
    torch.ops.load_library(library)
    if hasattr(torch.ops._sparkbuild, "grouped_fp8_mm"):
        for output, per_token, per_channel in product(OUTPUTS, (False, True), (False, True)):
            scales = (
                f"{'token' if per_token else 'tensor'}_{'channel' if per_channel else 'tensor'}"
            )
            yield (
                f"fp8_grouped_{scales}_{output}",
                functools.partial(_run, output, per_token, per_channel),
            )

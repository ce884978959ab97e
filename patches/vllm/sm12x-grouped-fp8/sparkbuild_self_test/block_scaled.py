"""The NVFP4, MXFP4 and MXFP8 GEMMs of block_scaled_gemm.cuh, whichever a library has."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from .cases import OUTPUTS, Case, blank_output, errors, generator

FORMATS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}  # Elements for each scale.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCKS = 3  # So few that each crosses many tiles and groups.
DENSE_GROUPS = 4  # A dense kernel takes a case's first groups, one at a time.


class Group(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in "mnk"),
        *((name, ctypes.c_void_p) for name in ("a", "b", "a_scales", "b_scales", "d")),
    ]


@dataclass(frozen=True)
class Problem:
    m: int
    inputs: list[torch.Tensor]  # On the GPU, in Group's order.
    reference: torch.Tensor


def blocked(scales: torch.Tensor) -> torch.Tensor:
    """Into blocks of 128 rows by 4 scales, in which row r starts at 16 (r % 32) + 4 (r // 32)."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -columns % 4, 0, -rows % 128))
    shape = (len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
    return padded.reshape(shape).permute(0, 3, 2, 1, 4).contiguous()


def _operand(form: str, rows: int, k: int, random: torch.Generator) -> tuple[torch.Tensor, ...]:
    """Its bytes, its scales' bytes, and the values that they stand for."""
    if form == "mxfp8":
        elements = torch.randn(rows, k, generator=random).to(torch.float8_e4m3fn)
        data, values = elements.view(torch.uint8), elements.float()
    else:
        codes = torch.randint(16, (rows, k), generator=random, dtype=torch.uint8)
        data, values = codes[:, ::2] | codes[:, 1::2] << 4, E2M1[codes.int()]
    # From 0.25 to 2, as e4m3 or as a bare exponent.
    low, high = (0x28, 0x41) if form == "nvfp4" else (125, 129)
    scales = torch.randint(
        low, high, (rows, k // FORMATS[form]), generator=random, dtype=torch.uint8
    )
    factors = (
        scales.view(torch.float8_e4m3fn).float() if form == "nvfp4" else 2 ** (scales.float() - 127)
    )
    return data, blocked(scales), values * factors.repeat_interleave(FORMATS[form], 1)


@functools.lru_cache(len(FORMATS))
def _problems(form: str, case: Case) -> list[Problem]:
    random, problems = generator(case), []
    for m in case.rows:
        a, a_scales, a_values = _operand(form, m, case.k, random)
        b, b_scales, b_values = _operand(form, case.n, case.k, random)
        inputs = [each.cuda() for each in (a, b, a_scales, b_scales)]
        problems.append(Problem(m, inputs, a_values @ b_values.T))
    return problems


def _run(function: Any, form: str, kind: str, output: str, case: Case) -> tuple[float, float]:
    problems = _problems(form, case)
    if kind == "dense":
        problems = [problem for problem in problems if problem.m][:DENSE_GROUPS]
    outputs = [blank_output(problem.m, case.n, output) for problem in problems]
    groups = [
        Group(problem.m, case.n, case.k, *(each.data_ptr() for each in (*problem.inputs, out)))
        for problem, out in zip(problems, outputs, strict=True)
    ]
    torch.cuda.synchronize()
    function.restype = ctypes.c_char_p
    for batch in [[group] for group in groups] if kind == "dense" else [groups]:
        if failure := function((Group * len(batch))(*batch), len(batch), BLOCKS):
            raise RuntimeError(failure.decode())
    return errors(outputs, torch.cat([problem.reference for problem in problems]))


def kernels(library: str) -> Iterator[tuple[str, Callable[[Case], tuple[float, float]]]]:
    loaded = ctypes.CDLL(library)
    tiles = [
        "x".join(map(str, tile)) for tile in product((128, 256), (32, 64, 128, 256), (64, 128))
    ]
    for parts in product(
        FORMATS, ("dense", "grouped"), ("cooperative", "pingpong"), tiles, OUTPUTS
    ):
        if function := getattr(loaded, name := "_".join(parts), None):
            yield name, functools.partial(_run, function, parts[0], parts[1], parts[4])

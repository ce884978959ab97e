"""Throughput of the self-test's block-scaled GEMMs by tile, and of the FP8 kernels."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import torch
from sparkbuild_self_test import block_scaled
from sparkbuild_self_test.cases import CASES
from sparkbuild_self_test.results import Result

from sparkbuild.formats.layout import INSTALLED_TREES, SITE
from sparkbuild.formats.tiles import Layer
from sparkbuild.formats.tuning_events import say
from sparkbuild.inside.compile_overlay import kernel_flags
from sparkbuild.inside.jobs import jobs_here, run
from sparkbuild.inside.tuning.experts import timed

DENSE = (4096, 14336, 4096)  # As in the published figures.
TILES = {"nvfp4": ("128, 128", "128, 256", "256, 128"), "mxfp8": ("128, 128",)}
REPEATS = 20
MOST_SECONDS = 1  # For the repeats of one problem.


def _source(form: str, kind: str, tile: str) -> str:
    lines = ['#include "block_scaled_gemm.cuh"', "namespace sparkbuild {"]
    for k in (64, 128):
        lines.append(f"SPARKBUILD_GEMM({form}, {kind}, cooperative, {tile}, {k}, bf16)")
    lines.append("}")
    return "\n".join(lines) + "\n"


def units() -> dict[str, str]:
    """Each one's source, by its name. One for each tile keeps a compiler's memory down."""
    sources = {}
    for form, kind in product(TILES, ("dense", "grouped")):
        for tile in TILES[form]:
            name = f"{form}_{kind}_{tile.replace(', ', 'x')}"
            sources[name] = _source(form, kind, tile)
    return sources


def compiled(headers: Path, arch: str, cache: Path) -> list[Path]:
    """Against FlashInfer's patched CUTLASS, which is the one in the image."""
    cutlass = SITE / INSTALLED_TREES["flashinfer-cutlass"]
    folders = (cutlass / "include", cutlass / "tools/util/include", headers)
    nvcc = ["nvcc", "-shared", "-w", *kernel_flags(arch)]
    nvcc += [f"-I{folder}" for folder in folders]

    def library(name: str, text: str) -> Path:
        target = cache / f"{name}.so"
        if not target.exists():
            say(progress=f"compiling {name}")
            source = target.with_suffix(".cu")
            source.write_text(text)
            partial = f"{target}.{os.getpid()}"
            run([*nvcc, str(source), "-o", partial])
            Path(partial).replace(target)
        return target

    cache.mkdir(parents=True, exist_ok=True)
    sources = units()
    with ThreadPoolExecutor(jobs_here()) as pool:
        return list(pool.map(library, sources.keys(), sources.values()))


def _problems(
    kind: str, layer: Layer | None, batches: Sequence[int]
) -> Iterator[tuple[str, list[tuple[int, ...]]]]:
    if kind == "dense":
        yield "x".join(map(str, DENSE)), [DENSE]
    if kind != "grouped" or layer is None:
        return
    for batch in batches:
        # The rows are spread evenly, and an expert that gets none is left out.
        each, more = divmod(batch * layer.top_k, layer.experts)
        rows = [each + 1] * more
        if each:
            rows += [each] * (layer.experts - more)
        yield f"batch {batch}, up", [(m, 2 * layer.intermediate, layer.hidden) for m in rows]
        yield f"batch {batch}, down", [(m, layer.hidden, layer.intermediate) for m in rows]


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def _seconds(function: Any, form: str, shapes: list[tuple[int, ...]]) -> float:
    def noise(count: int, low: int, high: int) -> torch.Tensor:
        return torch.randint(low, high, (count,), dtype=torch.uint8, device="cuda")

    def operand(rows: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        # Scales are stored in whole blocks of 128 rows by 4 columns.
        columns = _divide_up(k, 4 * block_scaled.FORMATS[form]) * 4
        scales = _divide_up(rows, 128) * 128 * columns
        if form == "nvfp4":
            return noise(rows * k // 2, 0, 256), noise(scales, 0x28, 0x41)
        return noise(rows * k, 0, 0x48), noise(scales, 125, 129)

    kept = []  # The groups have only addresses, which would not keep the tensors alive.
    groups = []
    for m, n, k in shapes:
        a, a_scales = operand(m, k)
        b, b_scales = operand(n, k)
        output = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
        tensors = (a, b, a_scales, b_scales, output)
        kept.append(tensors)
        addresses = [tensor.data_ptr() for tensor in tensors]
        groups.append(block_scaled.Group(m, n, k, *addresses))
    torch.cuda.synchronize()
    function.restype = ctypes.c_char_p
    seconds = ctypes.c_float()
    array = (block_scaled.Group * len(groups))(*groups)
    blocks = torch.cuda.get_device_properties().multi_processor_count
    for repeats in (1, REPEATS):
        if failure := function(array, len(groups), blocks, repeats, ctypes.byref(seconds)):
            raise RuntimeError(failure.decode())
        if seconds.value * REPEATS > MOST_SECONDS:
            break
    return seconds.value


def by_tile(
    libraries: Sequence[Path], layer: Layer | None, batches: Sequence[int]
) -> Iterator[dict[str, Any]]:
    """A kernel gets a figure only if it passes the self-test's cases."""
    for library in map(str, libraries):
        for name, trial in block_scaled.kernels(library):
            say(progress=name)
            form, kind, _, tile, _ = name.split("_")
            result = Result()
            function = getattr(ctypes.CDLL(library), f"{name}_timed")
            for case in CASES:
                result.add(case, trial)
            for problem, shapes in _problems(kind, layer, batches):
                row: dict[str, Any] = {
                    "format": form,
                    "kind": kind,
                    "problem": problem,
                    "tile": tile,
                }
                if result.failures:
                    yield row | {"tflops": None, "failure": result.failures[0]}
                    continue
                operations = sum(2 * m * n * k for m, n, k in shapes)
                yield row | {"tflops": operations / _seconds(function, form, shapes) / 1e12}


def dense_fp8() -> float:
    """Through torch, and so cuBLAS."""
    m, n, k = DENSE
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    one = torch.ones((), device="cuda")
    seconds = timed(lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16), REPEATS)
    return 2 * m * n * k / seconds / 1e12

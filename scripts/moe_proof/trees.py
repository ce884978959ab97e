"""FlashInfer as the image has it, and copies of it that run on Hopper or lack our fix."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Literal

from kernel_proof.sources import ROOT, apply_patch

PATCHED = "patched"
STOCK_MAINLOOP = "stock-mainloop.hpp"
LIBRARIES = ("flashinfer-python", "apache-tvm-ffi", "nvidia-ml-py")
GATE = ROOT / "patches/vllm/sm12x-grouped-fp8/sparkbuild_gate.py"
CUTLASS = "flashinfer/data/cutlass"
MAINLOOP = f"{CUTLASS}/include/cutlass/gemm/collective/sm120_blockscaled_mma_array_tma.hpp"
INTERNAL = "flashinfer/data/csrc/nv_internal"
QUANTISATION = f"{INTERNAL}/tensorrt_llm/kernels/quantization_utils.cuh"
# Each is a file, a pattern in it, and what replaces that.
FOR_HOPPER = (
    # Its TMA has no 4-bit type.
    (MAINLOOP, r"make_tma_copy\(", "make_tma_copy<uint8_t>("),
    (f"{INTERNAL}/include/tensorrt_llm/common/cudaUtils.h", r"sm_major \* 10 \+ sm_minor", "121"),
    # Of the code for Blackwell, only the conversion instructions cannot run there.
    (QUANTISATION, r">= 1000\)\n(?!(  uint\d+_t val;\n)?  asm)", ">= 900)\n"),
    (
        QUANTISATION,
        r"(?s)(array\[\d\][.\w]*\)\);\n  return val;\n#else\n.*?return )0",
        r"\1stand_in::to_fp4(array)",
    ),
)


def prepare(folder: Path) -> None:
    # Only this needs sparkbuild's dependencies, and the GPU's machine may not have them.
    from sparkbuild import downloads
    from sparkbuild.network import read_network
    from sparkbuild.recipe.loader import load_recipe

    _, lock = load_recipe("vllm-0.34").locked
    architecture: Literal["arm64", "amd64"] = (
        "arm64" if os.uname().machine == "aarch64" else "amd64"
    )
    site = folder / PATCHED
    for name in LIBRARIES:
        locked = lock.wheel(name, architecture).model_dump()
        with zipfile.ZipFile(downloads.cached(locked, read_network())) as wheel:
            wheel.extractall(site)
    shutil.copyfile(site / MAINLOOP, folder / STOCK_MAINLOOP)
    apply_patch("cutlass/sm120-k64", site / CUTLASS)
    apply_patch("flashinfer/sm120-k64-tiles", site)
    apply_patch("flashinfer/moe-parts", site)
    (site / "vllm").mkdir()
    shutil.copy(GATE, site / "vllm")


def _rewrite(path: Path, text: str) -> None:
    path.unlink()  # It is a link to the file of the tree that was copied.
    path.write_text(text)


def copy_of(folder: Path, name: str, *, for_hopper: bool, with_fix: bool) -> Path:
    site = folder / name
    if site.exists():
        return site
    shutil.copytree(folder / PATCHED, site, copy_function=os.link)
    if not with_fix:
        _rewrite(site / MAINLOOP, (folder / STOCK_MAINLOOP).read_text())
    for file, pattern, replacement in FOR_HOPPER if for_hopper else ():
        edited, count = re.subn(pattern, replacement, (site / file).read_text())
        if not count:
            sys.exit(f"{file} no longer has {pattern}")
        _rewrite(site / file, edited)
    return site


def environment(site: Path) -> dict[str, str]:
    """For a Python that takes FlashInfer from there, and keeps what it compiles beside it."""
    import torch

    # FlashInfer includes cuBLAS's headers, which a toolkit may lack and torch brings.
    cuda_headers = Path(torch.__file__).parents[1] / "nvidia/cu13/include"
    search = [site, GATE.parent, ROOT / "src", ROOT / "scripts"]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, search)),
        "FLASHINFER_EXTRA_CFLAGS": f"-idirafter {cuda_headers}",
        "FLASHINFER_EXTRA_CUDAFLAGS": f"-Xcompiler=-idirafter,{cuda_headers}",
        "FLASHINFER_WORKSPACE_BASE": f"{site}-work",
    }

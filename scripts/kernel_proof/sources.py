"""The kernels to be tried, and the upstream trees that they are compiled against."""

import shutil
from itertools import product
from pathlib import Path

from sparkbuild.formats import patching
from sparkbuild.formats.patchfile import read_patch

ROOT = Path(__file__).resolve().parents[2]
TILES = ROOT / "patches/flashinfer/sm120-k64-tiles"
FP8_KERNEL = ROOT / "patches/vllm/sm12x-grouped-fp8/grouped_fp8.cu"
FORMATS = ("nvfp4", "mxfp4", "mxfp8")
PATCHES = {
    "4.4.2": ("sm120-ptr-array-fp8",),
    "4.5.0": ("sm120-k64", "sm120-ptr-array-fp8"),
    "4.9.0": ("sm120-k64", "sm120-ptr-array-fp8"),
}


def k64_kernels(form: str) -> list[str]:
    """The arguments of SPARKBUILD_GEMM."""
    kinds = product(("dense", "grouped"), ("cooperative", "pingpong"))
    outputs = ("bf16", "fp16", "fp16", "bf16")
    return [
        f"{form}, {kind}, {schedule}, 128, 128, 64, {out}"
        for (kind, schedule), out in zip(kinds, outputs, strict=True)
    ]


def k128_kernels(form: str) -> list[str]:
    """Stock CUTLASS gets these right, which makes them the control."""
    return [
        f"{form}, dense, pingpong, 128, 128, 128, fp16",
        f"{form}, grouped, cooperative, 128, 128, 128, bf16",
    ]


def unit(kernels: list[str]) -> str:
    lines = "".join(f"SPARKBUILD_GEMM({kernel})\n" for kernel in kernels)
    return f'#include "block_scaled_gemm.cuh"\nnamespace sparkbuild {{\n{lines}}}\n'


def apply_patch(name: str, tree: Path) -> None:
    verdict = patching.apply(read_patch(ROOT / f"patches/{name}.patch"), tree)
    if verdict.verdict == patching.CONFLICTS:
        raise SystemExit(f"{name} conflicts with {tree}: {verdict.detail}")


def prepare(folder: Path) -> None:
    """Each CUTLASS as `stock-VERSION` and `patched-VERSION`, vLLM's `csrc`, and `flashinfer`."""
    # Only this needs sparkbuild's dependencies, and the GPU's machine may not have them.
    from sparkbuild import downloads, index_client
    from sparkbuild.lock.upstream_files import cutlass_source
    from sparkbuild.network import read_network
    from sparkbuild.recipe.loader import load_recipe

    network = read_network()
    _, lock = load_recipe("vllm-0.34").locked
    (folder / "flashinfer/data").mkdir(parents=True)

    def unpack(file: dict[str, str], part: str, name: str) -> None:
        archive = folder / file["file"]  # Its suffix tells a wheel from an sdist.
        archive.symlink_to(downloads.cached(file, network))
        index_client.unpack(archive, part, folder / name)
        archive.unlink()

    unpack(lock.sources.vllm.model_dump(), lock.sources.vllm.folder, "csrc")
    wheel = lock.wheel("flashinfer-python", "amd64").model_dump()
    for part in ("data/csrc", "data/include", "fused_moe", "jit"):
        unpack(wheel, f"flashinfer/{part}", f"flashinfer/{part}")
    apply_patch("flashinfer/sm120-k64-tiles", folder)
    for version, patches in PATCHES.items():
        source = cutlass_source(version, network)
        unpack(source.model_dump(), source.folder, f"stock-{version}")
        tree = shutil.copytree(folder / f"stock-{version}", folder / f"patched-{version}")
        for name in patches:
            apply_patch(f"cutlass/{name}", tree)

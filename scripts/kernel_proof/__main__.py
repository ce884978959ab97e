"""Compile every kernel and run the self-test's cases on it, on a Hopper or an SM12x GPU.

    PYTHONPATH=src:scripts python -m kernel_proof FOLDER

It needs nvcc 13, compute-sanitizer and torch 2.11 or newer. A new FOLDER is first filled with
upstream's sources, which also needs sparkbuild installed; --prepare stops there.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from kernel_proof import commands, sources
from kernel_proof.commands import Variant
from sparkbuild.inside.jobs import jobs_here

HOPPER = "sm_90a"
COLUMNS = ("Sources", "Kernel", "Cases passed", "Error", "Worst element", "Sanitizer")
COLLECTIVE = "include/cutlass/gemm/collective"
MAINLOOPS = ("sm120_blockscaled_mma_tma.hpp", "sm120_blockscaled_mma_array_tma.hpp")
FP4_ON_HOPPER = ("make_tma_copy(", "make_tma_copy<uint8_t>(")  # Its TMA has no 4-bit type.
WRONG_HALF = ("sm120_scale_blocks.hpp", "(tile_in_block_ + 1) % kTilesPerBlock", "0")


@dataclass(frozen=True)
class Trial:
    title: str
    tree: str
    source: str | Variant
    sabotage: tuple[str, str, str] | None = None  # A header, and text to replace in it.

    def must_fail(self, kernel: str) -> bool:
        """A broken tree shows that the test can fail. Its K=128 tiles are the control."""
        is_broken = self.tree.startswith("stock") or self.sabotage is not None
        return is_broken and "x64_" in kernel


def _with_control(form: str) -> str:
    """A dense and a grouped K=64 kernel, and one with K=128."""
    return sources.unit([*sources.k64_kernels(form)[::2], sources.k128_kernels(form)[1]])


def trials() -> Iterator[Trial]:
    for version in sources.PATCHES:
        yield Trial(version, f"patched-{version}", sources.FP8_KERNEL.read_text())
    pingpong = sources.FP8_KERNEL.read_text().replace("CooperativeSm120", "PingpongSm120")
    yield Trial("4.5.0, pingpong", "patched-4.5.0", pingpong)
    for version in ("4.9.0", "4.5.0"):
        tree = f"patched-{version}"
        for form in sources.FORMATS:
            # A tile narrower than a block of scales takes another path.
            narrow = f"{form}, grouped, cooperative, 128, 64, 64, bf16"
            others = [*sources.k128_kernels(form), narrow]
            for kernels in (sources.k64_kernels(form), others):
                yield Trial(version, tree, sources.unit(kernels))
    yield Trial("4.9.0 without the patch", "stock-4.9.0", _with_control("nvfp4"))
    title = "4.9.0 with the wrong half of the scales"
    yield Trial(title, "patched-4.9.0", _with_control("mxfp8"), WRONG_HALF)
    for output, finalize, swap in product(("bf16", "fp16"), (False, True), (False, True)):
        title = "FlashInfer"
        if finalize:
            title += ", finalize"
        if swap:
            title += ", swapped"
        yield Trial(title, commands.FLASHINFER_CUTLASS, Variant(output, finalize, swap))


def compile_library(trial: Trial, folder: Path, work: Path, arch: str) -> Path:
    import torch

    tree = folder / trial.tree
    library = work / "kernels.so"
    hopper = arch == HOPPER
    edits = [(name, *FP4_ON_HOPPER) for name in MAINLOOPS] if hopper else []
    if trial.sabotage:
        edits.append(trial.sabotage)
    # The edited copies come first on the include path, so trials can share the tree.
    (work / COLLECTIVE).mkdir(parents=True, exist_ok=True)
    for name, old, new in edits:
        text = (tree / COLLECTIVE / name).read_text()
        if old not in text:
            sys.exit(f"{name} of {trial.tree} no longer has {old}")
        (work / COLLECTIVE / name).write_text(text.replace(old, new))
    torch_folder = Path(torch.__file__).parent
    if isinstance(trial.source, Variant):
        inputs = commands.flashinfer_kernels(trial.source, folder, work, arch, torch_folder)
    else:
        (work / "unit.cu").write_text(trial.source)
        inputs = commands.our_kernels(work / "unit.cu", tree, arch, torch_folder)
    stand_in = ["-include", str(commands.HERE / "stand_in.cuh")] if hopper else []
    command = ["nvcc", "-shared", "-w", f"-I{work}/include", *stand_in, *inputs, "-o", str(library)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[:3000])
    return library


def self_test(library: Path, *wrapper: str) -> tuple[dict[str, Any], str]:
    """Its verdict, and the rest of its output."""
    command = [*wrapper, sys.executable, "-m", "sparkbuild_self_test", str(library)]
    env = dict(os.environ)
    env["SPARKBUILD_K64_TILES"] = "1"  # As the gate does after a passed self-test.
    if wrapper:  # With torch's pool, the sanitizer would see one big allocation and no edges.
        env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    done = subprocess.run(
        command, cwd=sources.FP8_KERNEL.parent, env=env, capture_output=True, text=True, timeout=300
    )
    found = re.search(r'(?m)^\{"passed".*', done.stdout)
    if not found:
        raise RuntimeError((done.stdout + done.stderr)[-3000:])
    return json.loads(found[0]), done.stdout


def prove(trial: Trial, folder: Path, work: Path, arch: str) -> bool:
    try:
        library = compile_library(trial, folder, work, arch)
        verdict, _ = self_test(library)
        sanitizer = "not run"
        if verdict["passed"]:
            verdict, output = self_test(library, "compute-sanitizer")
            summary = re.search(r"ERROR SUMMARY: (\d+ errors?)", output)
            sanitizer = summary[1] if summary else "did not finish"
            (work / "sanitizer.txt").write_text(output)
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        print(f"{trial.title}, in {work}: {error}", file=sys.stderr, flush=True)
        return False
    good = bool(verdict["kernels"]) and sanitizer in ("0 errors", "not run")
    for name, result in verdict["kernels"].items():
        failed = len(result["failures"])
        as_expected = bool(failed) == trial.must_fail(name)
        outcome = f"{verdict['cases'] - failed} of {verdict['cases']}"
        if not as_expected:
            outcome += f", UNEXPECTED {result['failures'][:2]}"
            good = False
        errors = f"{result['error']:.4f} | {result['worst_element']:.4f}"
        print(f"| {trial.title} | {name} | {outcome} | {errors} | {sanitizer} |", flush=True)
    return good


def gpu_architecture() -> str:
    import torch

    major, minor = torch.cuda.get_device_capability()
    if major not in (9, 12):
        sys.exit("This needs a Hopper or an SM12x GPU.")
    return HOPPER if major == 9 else f"sm_12{minor}f"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--only", type=int, nargs="+", help="trials, by their number")
    options = parser.parse_args()
    if not options.folder.exists():
        sources.prepare(options.folder)
    if options.prepare:
        return

    import torch

    arch = gpu_architecture()
    stand_in = " with the stand-in" if arch == HOPPER else ""
    print(f"{torch.cuda.get_device_name()}, {arch}{stand_in}\n")
    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|", flush=True)
    proofs = []
    with ThreadPoolExecutor(jobs_here()) as pool:
        for number, trial in enumerate(trials()):
            if not options.only or number in options.only:
                work = options.folder / f"trial-{number}"
                proofs.append(pool.submit(prove, trial, options.folder, work, arch))
    if not all(proof.result() for proof in proofs):
        sys.exit("Some results were not as they must be.")


if __name__ == "__main__":
    main()

"""Checks of compiled code: our kernels, and what every other library has for this GPU."""

import re
from collections import Counter, defaultdict

from .. import patching
from ..layout import OVERLAY, SITE
from . import OUR_KERNEL_PATCH, OUR_TILES_PATCH, drivers, fatbin, image
from .image import Found, require, require_none

# bf16 and fp16, each plain and swapped; and the self-test's copy of each tile.
OUR_GEMMS = {OUR_KERNEL_PATCH: 4, OUR_TILES_PATCH: 3}
# vLLM cannot serve on a GPU for which these have nothing.
ESSENTIAL = ("torch/lib/libtorch_cuda.so", "vllm/_C*.so", "vllm/_moe_C*.so")


def _tensor_core_counts() -> dict[str, int]:
    sass = image.run("cuobjdump", "--dump-sass", OVERLAY)
    parts = re.split(r"Function : (\S+)", sass)[1:]
    return {
        name: len(re.findall(r"\b[QOHI]MMA\b", code))
        for name, code in zip(parts[::2], parts[1::2], strict=True)
        if "device_kernel" in name  # CUTLASS's entry point
    }


def kernels() -> Found:
    require(OVERLAY.is_file(), f"{OVERLAY} is missing")
    arch = image.build()["arch"]
    targets = sorted(
        set(re.findall(r"arch = (\S+)", image.run("cuobjdump", "--all-fatbin", OVERLAY)))
    )
    counts = _tensor_core_counts()
    faults = [] if targets == [arch] else [f"it is compiled for {', '.join(targets)}, not {arch}"]
    if stubs := sum(count == 0 for count in counts.values()):
        faults.append(f"{stubs} of its GEMM kernels have no tensor-core instruction")
    if len(counts) < (ours := sum(n for name, n in OUR_GEMMS.items() if image.has_patch(name))):
        faults.append(f"it has {len(counts)} GEMM kernels, not {ours}")

    series = [patch for patch in image.patches() if "cutlass" in patch.trees]
    cutlass = image.build()["cutlass"]
    stamp = f"sparkbuild-cutlass {cutlass} {' '.join(map(patching.stamp, series))}"
    # Each unit carries its own.
    if set(re.findall(rb"sparkbuild-cutlass [^\0]*", OVERLAY.read_bytes())) != {stamp.encode()}:
        faults.append(f"it was not compiled against CUTLASS {cutlass} with this recipe's patches")
    require_none(faults)
    each = sorted(counts.values(), reverse=True)
    summary = (
        f"{arch}; {len(each)} GEMM kernels with {' + '.join(map(str, each))} tensor-core "
        f"instructions; CUTLASS {cutlass} with {', '.join(p.name for p in series) or 'no patch'}"
    )
    return summary, {"targets": targets, "tensor_core_instructions": each, "cutlass": cutlass}


def components() -> Found:
    capability = image.capability()
    libraries = [path for path in SITE.rglob("*.so*") if path.is_file() and not path.is_symlink()]
    chosen = {path: fatbin.chosen_code(path, capability) for path in libraries}
    for pattern in ESSENTIAL:
        native = (code for path in SITE.glob(pattern) for code in chosen[path] if not code.ptx)
        require(any(native), f"{pattern} has no machine code that runs on capability {capability}")

    facts: dict[str, Counter[str]] = defaultdict(Counter)
    by_component = defaultdict(set)
    named = {str(path.relative_to(SITE)): codes for path, codes in sorted(chosen.items())}
    for name, codes in named.items():
        component = "ours" if SITE / name == OVERLAY else name.partition("/")[0]
        for code, count in codes.items():
            facts[name][str(code)] += count
            by_component[component].add(str(code))
    floor = drivers.floor(image.build()["cuda"], named)
    archs = "; ".join(f"{name}: {', '.join(sorted(has))}" for name, has in by_component.items())
    summary = f"needs {floor}, for {floor.cause}. {archs}"
    return summary, {"oldest_driver": floor.driver, "cuda": floor.release, "units": facts}

"""Checks of compiled code: our kernels, and what every other library has for this GPU."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from sparkbuild.formats import drivers, fatbin, patching
from sparkbuild.formats.checks import OUR_KERNEL_PATCH
from sparkbuild.formats.layout import OLDER_UNITS, OVERLAY, SITE
from sparkbuild.formats.patchfile import VLLM_SOURCE, parts
from sparkbuild.formats.tree_hash import record_of
from sparkbuild.inside.verify import image
from sparkbuild.inside.verify.image import Found, require, require_none

OUR_GEMMS = 4  # bf16 and fp16, each plain and swapped.
# vLLM cannot serve on a GPU for which these have nothing.
ESSENTIAL = ("torch/lib/libtorch_cuda.so", *image.VLLM_LIBRARIES)
# vLLM compiles these for Ampere or Ada on every GPU.
CANNOT_MOVE = re.compile("marlin|scaled_mm_c2x|hadacore")


def _tensor_core_counts() -> dict[str, int]:
    sass = image.run("cuobjdump", "--dump-sass", OVERLAY)
    pieces = re.split(r"Function : (\S+)", sass)[1:]  # A name, its code, the next name, and so on.
    counts = {}
    for name, code in zip(pieces[::2], pieces[1::2], strict=True):
        if "device_kernel" in name:  # CUTLASS's entry point
            counts[name] = len(re.findall(r"\b[QOHI]MMA\b", code))
    return counts


def _has_stamp(library: Path, tree: str, *words: str) -> bool:
    """Each stamped unit carries its own, and all must agree."""
    start = f"sparkbuild-{tree.removesuffix('-source')} "
    stamps = []
    if digest := image.fork_hash(tree):
        stamps.append(record_of(SITE, digest).stem)
    stamps += [patching.stamp(patch) for patch in parts(image.patches(), tree)]
    # With no stamps, the space after the words is still there.
    expected = start + " ".join([*words, " ".join(stamps)])
    found = set(re.findall(start.encode() + rb"[^\0]*", library.read_bytes()))
    return found == {expected.encode()}


def _cutlass_faults(library: Path) -> list[str]:
    cutlass = image.build()["cutlass"]
    fault = f"{library.name} was not compiled against CUTLASS {cutlass} with this recipe's patches"
    return [] if _has_stamp(library, "cutlass", cutlass) else [fault]


def kernels() -> Found:
    require(OVERLAY.is_file(), f"{OVERLAY} is missing")
    arch = image.build()["arch"]
    listing = image.run("cuobjdump", "--all-fatbin", OVERLAY)
    targets = sorted(set(re.findall(r"arch = (\S+)", listing)))
    counts = sorted(_tensor_core_counts().values(), reverse=True)
    expected = OUR_GEMMS if image.has_patch(OUR_KERNEL_PATCH) else 0

    faults = []
    if targets != [arch]:
        faults.append(f"it is compiled for {', '.join(targets)}, not {arch}")
    if stubs := counts.count(0):
        faults.append(f"{stubs} of its GEMM kernels have no tensor-core instruction")
    if len(counts) < expected:
        faults.append(f"it has {len(counts)} GEMM kernels, not {expected}")
    faults += _cutlass_faults(OVERLAY)
    require_none(faults)

    cutlass = image.build()["cutlass"]
    series = ", ".join(patch.name for patch in parts(image.patches(), "cutlass"))
    instructions = " + ".join(str(count) for count in counts)
    summary = (
        f"{arch}; {len(counts)} GEMM kernels with {instructions} tensor-core "
        f"instructions; CUTLASS {cutlass} with {series or 'no patch'}"
    )
    return summary, {"targets": targets, "tensor_core_instructions": counts, "cutlass": cutlass}


def _units_by_code(libraries: list[Path]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for library in libraries:
        for unit in fatbin.units(library):
            forms = sorted(str(code) for code in unit)
            counts[" and ".join(forms)] += 1
    return counts


def source() -> Found:
    arch = image.build()["arch"]
    plain_arch = arch[:-1]  # What the units with an older instruction set are compiled for.
    older = OLDER_UNITS.read_text().split() if OLDER_UNITS.is_file() else []
    libraries = sorted(image.vllm_libraries())

    faults = []
    for path in libraries:
        if not _has_stamp(path, VLLM_SOURCE):
            faults.append(
                f"{path.name} was not compiled from vLLM's source with this recipe's patches"
            )
    faults += _cutlass_faults(SITE / "vllm/_C_stable_libtorch.abi3.so")
    counts = _units_by_code(libraries)
    for code, count in counts.items():
        are_listed = code == plain_arch and count <= len(older)
        if code != arch and not are_listed:
            faults.append(f"{count} units are {code}, not {arch}")
    kinds = set()
    for name in older:
        if match := CANNOT_MOVE.search(name):
            kinds.add(match[0])
        else:
            faults.append(f"{name} is not {arch}")
    require_none(faults)

    summary = (
        f"{counts[arch]} of vLLM's units are {arch}; {counts[plain_arch]} are {plain_arch}, "
        f"from an older instruction set: {', '.join(sorted(kinds))}"
    )
    return summary, {"units": counts, "older": older}


def _has_machine_code(codes: Iterable[fatbin.Code]) -> bool:
    return any(not code.ptx for code in codes)


def components() -> Found:
    capability = image.capability()
    chosen = {path: fatbin.chosen_code(path, capability) for path in image.all_libraries()}
    for pattern in ESSENTIAL:
        has_machine_code = any(_has_machine_code(chosen[path]) for path in SITE.glob(pattern))
        require(
            has_machine_code, f"{pattern} has no machine code that runs on capability {capability}"
        )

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

"""Dividing the MoE module's units, so that more of them fit in memory together."""

import re
from pathlib import Path

from sparkbuild.inside.ledger import jobs_within
from sparkbuild.inside.peaks import of_moe_unit

KERNEL = re.compile(r"(?m)^(?:#if .*\n)?\s*INSTANTIATE_TMA_WARP\w+\([^;]*;\n(?:#endif\n)?")
UNIT_SIZES = (8, 4, 2, 1)
# Reading the headers takes as long as this many kernels, in a unit of any size.
COST_OF_A_UNIT = 3


def best_unit_size(budget: int, processors: int) -> int:
    """How many kernels in a unit get the most of them compiled in a given time."""

    def kernels_per_turn(size: int) -> float:
        compilers = jobs_within(budget, of_moe_unit(size), processors)
        return compilers * size / (COST_OF_A_UNIT + size)

    fitting = [size for size in UNIT_SIZES if of_moe_unit(size) <= budget]
    return max(fitting, key=kernels_per_turn, default=1)


def has_moe_kernels(source: Path) -> bool:
    return source.name.endswith(".generated.cu") and bool(KERNEL.search(source.read_text()))


def parts_of(source: Path, most: int, folder: Path) -> list[Path]:
    """Each has at most that many of its kernels, and the text around them."""
    text = source.read_text()
    kernels = list(KERNEL.finditer(text))
    start, end = kernels[0].start(), kernels[-1].end()
    between = KERNEL.sub("", text[start:end]).strip()  # There is none in any known release.
    if len(kernels) <= most or between:
        return [source]
    folder.mkdir(parents=True, exist_ok=True)
    parts = []
    for first in range(0, len(kernels), most):
        chosen = "".join(kernel[0] for kernel in kernels[first : first + most])
        part = folder / f"{first}_{source.name}"
        own = text[:start] + chosen + text[end:]
        # Writing it again would make ninja forget an interrupted compile's finished units.
        if not part.exists() or part.read_text() != own:
            part.write_text(own)
        parts.append(part)
    return parts

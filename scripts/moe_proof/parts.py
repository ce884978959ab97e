"""Each part beside the whole module: its cost, its machine code and its tactics."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moe_proof import building, trees
from sparkbuild.formats.module_names import MOE, MOE_PARTS
from sparkbuild.inside.jobs import processors

GB10 = 121
COLUMNS = ("Module", "Units", "CPU minutes", "Share", "Kernels", "With the same SASS", "Tactics")


def _code_in(unit: Path) -> dict[str, str]:
    """Each kernel's SASS, with its encoding."""
    if not unit.name.endswith(".cuda.o"):
        return {}
    with building.free_processors:
        dump = subprocess.run(["cuobjdump", "--dump-sass", unit], capture_output=True, text=True)
    pieces = re.split(r"Function : (\S+)", dump.stdout)[1:]  # A name, its code, the next name.
    kernels = {}
    for name, code in zip(pieces[::2], pieces[1::2], strict=True):
        lines = [" ".join(line.split()) for line in code.splitlines() if "/* 0x" in line]
        kernels[name] = "\n".join(lines)
    return kernels


def _kernels(built: building.Built) -> list[tuple[str, str]]:
    kernels: list[tuple[str, str]] = []
    with ThreadPoolExecutor(processors()) as pool:
        for some in pool.map(_code_in, built.objects):
            kernels += some.items()
    return kernels


def _tactics(folder: Path, libraries: list[Path]) -> list[dict[str, list[int]]]:
    preloaded = folder / "gb10.so"
    source = Path(__file__).with_name("gb10.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", preloaded], check=True)
    variables = {"LD_PRELOAD": str(preloaded), "SPARKBUILD_K64_TILES": "1"}
    arguments = ["list_tactics", str(GB10), *map(str, libraries)]
    return list(
        json.loads(building.in_python(folder / trees.PATCHED, *arguments, **variables)).values()
    )


def prove(folder: Path) -> bool:
    names = [MOE, *MOE_PARTS]
    site = folder / trees.PATCHED
    building.in_python(site, "describe", MOE, str(GB10))  # All of them share what this generates.
    with ThreadPoolExecutor() as pool:
        whole, *parts = pool.map(lambda name: building.build(site, name, GB10), names)
    whole_kernels = _kernels(whole)
    whole_code = {code for _, code in whole_kernels}
    whole_minutes = sum(whole.cpu_seconds.values()) / 60
    all_tactics, *own_tactics = _tactics(folder, [each.library for each in (whole, *parts)])

    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|")
    print(f"| {MOE} | {len(whole.objects)} | {whole_minutes:.1f} | | {len(whole_kernels)} | | |")
    good = True
    for name, part, tactics in zip(MOE_PARTS, parts, own_tactics, strict=True):
        kernels = _kernels(part)
        differing = {kernel: code for kernel, code in kernels if code not in whole_code}
        if differing:
            theirs = {kernel: code for kernel, code in whole_kernels if kernel in differing}
            (folder / f"{name}-differs.json").write_text(json.dumps([differing, theirs]))
        # A part has its own formats' tactics, and refuses every other pair.
        has_the_same_tactics = tactics == {name: all_tactics[name]}
        good &= bool(kernels) and not differing and has_the_same_tactics
        minutes = sum(part.cpu_seconds.values()) / 60
        cells = [name, len(part.objects), f"{minutes:.1f}", f"{minutes / whole_minutes:.0%}"]
        cells += [len(kernels), len(kernels) - len(differing)]
        cells.append(
            f"{tactics.get(name)}, {'the same' if has_the_same_tactics else 'NOT THE SAME'}"
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return good

"""What the benchmarks share."""

import json
import platform
import statistics
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from pathlib import Path

from rig import run, safetensors

NATIVE = ("--platform", "linux/arm64" if platform.machine() == "aarch64" else "linux/amd64")
# The default stack's patches, for a recipe that has a copy of patches/vllm beside it.
WITH_OWN_KERNEL = [
    *("cutlass/sm120-k64", "cutlass/sm120-ptr-array-fp8"),
    *("vllm/sm12x-grouped-fp8.patch", "flashinfer/sm120-k64-tiles", "flashinfer/moe-parts"),
]
# From a small process: Linux counts a parent's memory into its child's peak.
STOPWATCH = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.monotonic()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.monotonic() - start, usage.ru_maxrss * 1024)
sys.exit(status != 0)
"""


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(*titles: str) -> None:
    row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def chosen_rows(description: str | None, rows: Sequence[str]) -> Sequence[str]:
    """Those that the command line names, or all."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=rows, help="All of them by default.")
    return parser.parse_args().rows or rows


def append(file: Path, text: str) -> None:
    file.write_text(file.read_text() + text)


def measured(*command: object) -> tuple[float, int]:
    """The seconds, and the peak bytes of its largest process."""
    seconds, peak = run(sys.executable, "-IS", "-c", STOPWATCH, *command).split()
    return float(seconds), int(peak)


def timed(*command: object) -> float:
    return measured(*command)[0]


def interleaved(cases: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each case's median, after a round to warm up."""
    for case in cases:
        case()
    times: list[list[float]] = [[] for _ in cases]
    for _ in range(rounds):
        for case, its_times in zip(cases, times, strict=True):
            its_times.append(case())
    return [statistics.median(its_times) for its_times in times]


def write_model(folder: Path) -> None:
    """Just enough of one for the scripted server."""
    folder.mkdir()
    config = {"num_hidden_layers": 2, "num_attention_heads": 16, "hidden_size": 128}
    for file in ("config.json", "tokenizer.json"):
        (folder / file).write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(safetensors(bytes(1000)))

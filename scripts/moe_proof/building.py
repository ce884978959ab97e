"""Compiling a module with FlashInfer's own commands, and timing each."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from moe_proof import trees
from sparkbuild.inside import ledger, peaks
from sparkbuild.inside.jobs import processors
from sparkbuild.inside.split_units import has_moe_kernels

KERNELS_PER_UNIT = 8
SMALL_UNIT = peaks.CUTLASS_UNIT // 2  # On average, of those that run together.
# Several modules compile at once, and must not slow each other.
free_processors = threading.Semaphore(processors())


@dataclass(frozen=True)
class Built:
    library: Path
    objects: list[Path]
    cpu_seconds: dict[str, float]  # For each source.


def in_python(site: Path, *arguments: str, **variables: str) -> str:
    """What in_flashinfer.py prints last."""
    command = [sys.executable, "-m", "moe_proof.in_flashinfer", *arguments]
    env = trees.environment(site) | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return done.stdout.splitlines()[-1]


def _cpu_seconds(command: str) -> float:
    with free_processors:
        process = subprocess.Popen(["sh", "-c", command])
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        raise RuntimeError(f"this failed: {command[-300:]}")
    return usage.ru_utime + usage.ru_stime


def _is_large(step: dict[str, str]) -> bool:
    source = Path(step["file"])
    return has_moe_kernels(source) and "(Sm120" in source.read_text()


def build(site: Path, name: str, capability: int, edits: dict[str, str] | None = None) -> Built:
    """`edits` replaces text in each command. A module that was built before is not built again."""
    library = Path(in_python(site, "describe", name, str(capability)))
    listing = subprocess.check_output(["ninja", "-C", library.parent, "-t", "compdb"], text=True)
    *units, link = (step for step in json.loads(listing) if step["command"])
    record = library.with_suffix(".json")

    def compile_unit(step: dict[str, str]) -> tuple[str, float]:
        command = step["command"]
        for old, new in (edits or {}).items():
            command = command.replace(old, new)
        peak = peaks.of_moe_unit(KERNELS_PER_UNIT) if _is_large(step) else SMALL_UNIT
        with ledger.claim(peak):
            return step["file"], _cpu_seconds(f"{command} -w")

    if not record.exists():
        # The large ones first, as small ones would keep taking the memory that they wait for.
        units.sort(key=_is_large, reverse=True)
        with ThreadPoolExecutor(processors()) as pool:
            seconds = dict(pool.map(compile_unit, units))
        seconds["link"] = _cpu_seconds(link["command"])
        record.write_text(json.dumps(seconds))
    objects = [Path(step["output"]) for step in units]
    return Built(library, objects, json.loads(record.read_bytes()))

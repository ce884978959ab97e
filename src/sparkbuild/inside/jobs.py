"""Running compilers, and how many of them fit in memory."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

GIB = 1 << 30
# A CUTLASS unit can peak near 6 GiB. Overcommitting resets a Spark, so the margins are wide.
MEMORY_PER_JOB = 9 * GIB
MEMORY_KEPT_FREE = int(2.5 * GIB)


def jobs_for(processors: int, memory: int) -> int:
    jobs = max(1, min(processors, (memory - MEMORY_KEPT_FREE) // MEMORY_PER_JOB))
    if jobs == 1 < processors:
        available = f"{memory / GIB:.0f} GiB"
        print(
            f"notice: only {available} of memory is available: one compiler at a time", flush=True
        )
    return jobs


def available_memory() -> int:
    [kibibytes] = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    return int(kibibytes) * 1024


def jobs_here() -> int:
    return jobs_for(len(os.sched_getaffinity(0)), available_memory())


def run(command: list[str]) -> None:
    print(shlex.join(command), flush=True)
    if status := subprocess.call(command):
        sys.exit(f"error: {Path(command[0]).name} exited with status {status}")


def empty_driver(compiler: str, path: str) -> None:
    """It is enough for the linker to record that the real one is needed."""
    run([compiler, "-shared", "-xc", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", path])

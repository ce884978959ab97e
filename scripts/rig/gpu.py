"""A made-up GPU on this machine, for a launch that needs no cluster."""

import shutil
from pathlib import Path

DOCKER_WITHOUT_GPUS = """\
for word; do
  shift
  [ "$word" = --gpus ] || [ "$last" = --gpus ] || set -- "$@" "$word"
  last=$word
done
exec {docker} "$@"
"""


def made_up_gpu_programs(folder: Path) -> None:
    """An RTX 5090, which the engine is then not asked to hand over. Put `folder` first on PATH."""
    programs = {
        "nvidia-smi": "echo 'NVIDIA GeForce RTX 5090, 580.95.05, 12.0, 32607, 32000'",
        "nvidia-container-runtime-hook": "",
        "docker": DOCKER_WITHOUT_GPUS.format(docker=shutil.which("docker")),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}")
        (folder / name).chmod(0o755)

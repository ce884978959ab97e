"""Whether the build fits on disk."""

import json
import shutil
from pathlib import Path

from sparkbuild import paths, terminal
from sparkbuild.engine import Engine
from sparkbuild.errors import PrerequisiteError
from sparkbuild.image.plan import INPUTS_LABEL, Plan
from sparkbuild.image.stages import Seed
from sparkbuild.inside.jobs import GIB

UNPACKED_PER_WHEEL_BYTE = 2.2
DISK_FOR_THE_SYSTEM = 2 * GIB
DISK_FOR_SMALL_LAYERS = GIB


def markers() -> Path:
    return paths.cache() / "layers"


def big_layers_marker(plan: Plan, engine: Engine) -> Path:
    """Exists once the engine's cache holds this plan's system and wheel layers."""
    return markers() / f"{engine.id}-{plan.big_layers}"


def disk_needed(plan: Plan, big_layers_cached: bool) -> int:
    if big_layers_cached:
        return DISK_FOR_SMALL_LAYERS
    wheels = sum(wheel.size for wheel in plan.lock.wheels[plan.architecture])
    # Each wheel is stored twice: in its stage, for the next build, and in the image.
    return int(2 * UNPACKED_PER_WHEEL_BYTE * wheels) + DISK_FOR_THE_SYSTEM


def _require(needed: int, action: str, engine: Engine) -> None:
    if (folder := engine.local_folder) and (free := shutil.disk_usage(folder).free) < needed:
        raise PrerequisiteError(
            f"the {action} needs {terminal.gigabytes(needed)} in {folder}, "
            f"and {terminal.gigabytes(free)} is free",
            "Free some space; 'sparkbuild prune --cache' removes what earlier builds left.",
        )


def check_disk(plan: Plan, engine: Engine, seed: Seed | None = None) -> None:
    if seed:
        held = (seed.top_layer in image.layers for image in engine.images(INPUTS_LABEL))
        cached = seed.has_wheels and any(held)
    else:
        cached = big_layers_marker(plan, engine).exists()
    _require(disk_needed(plan, cached), "build", engine)


def check_pull(plan: Plan, compressed: int, engine: Engine) -> None:
    """An engine can hold every layer packed and unpacked at once."""
    earlier = (json.loads(image.labels[INPUTS_LABEL]) for image in engine.images(INPUTS_LABEL))
    cached = plan.inputs["wheels"] in (inputs.get("wheels") for inputs in earlier)
    whole = int((1 + UNPACKED_PER_WHEEL_BYTE) * compressed)
    _require(DISK_FOR_SMALL_LAYERS if cached else whole, "pull", engine)

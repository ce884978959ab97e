"""Whether the build fits on disk."""

import json
import math
import shutil
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from sparkbuild import paths, terminal
from sparkbuild.engine import Engine
from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats.layout import layer_of
from sparkbuild.formats.memory_sizes import GIB
from sparkbuild.image.checkpoints import Seed
from sparkbuild.image.plan import INPUTS_LABEL, Plan
from sparkbuild.image.stages import PACKAGES

UNPACKED_PER_WHEEL_BYTE = 2.2
DISK_FOR_THE_SYSTEM = 2 * GIB
DISK_FOR_SMALL_LAYERS = GIB


def markers() -> Path:
    return paths.cache() / "layers"


def big_layers_marker(plan: Plan, engine: Engine) -> Path:
    """Touched whenever a build has had this plan's system and wheel layers."""
    return markers() / f"{engine.id}-{plan.big_layers}"


def _has_big_layers(plan: Plan, engine: Engine) -> bool:
    """The engine may have dropped them since, by itself or for `docker buildx prune`."""
    marker = big_layers_marker(plan, engine)
    if not marker.exists():
        return False
    last_used = datetime.fromtimestamp(marker.stat().st_mtime, UTC)
    # A record does not say whose wheels it holds. But newer ones are another plan's, and the
    # engine drops older ones first.
    held = sum(
        record.size
        for record in engine.build_cache()
        if PACKAGES in record.description and record.created <= last_used
    )
    return held >= _wheel_bytes(plan)


def holds(seed: Seed, engine: Engine) -> bool:
    return any(seed.top_layer in image.layers for image in engine.images(INPUTS_LABEL))


def _wheel_bytes(plan: Plan) -> int:
    return sum(wheel.size for wheel in plan.lock.wheels[plan.architecture])


def cold_build_bytes(plan: Plan, containerd_store: bool) -> int:
    packed = _wheel_bytes(plan)
    unpacked = UNPACKED_PER_WHEEL_BYTE * packed
    # Each wheel is stored twice: in its stage, for the next build, and in the image.
    needed = 2 * unpacked + DISK_FOR_THE_SYSTEM
    if containerd_store:  # It compresses the image, and unpacks that again.
        needed += packed + unpacked
    return int(needed)


def bytes_in_turns(plan: Plan) -> int:
    """On the classic store, with only one layer's wheels stored twice at a time: see turns.py."""
    layers: Counter[str] = Counter()
    for wheel in plan.lock.wheels[plan.architecture]:
        layers[layer_of(wheel.name)] += wheel.size
    packed = layers.total() + max(layers.values(), default=0)
    return int(UNPACKED_PER_WHEEL_BYTE * packed + DISK_FOR_THE_SYSTEM)


def _free_bytes(engine: Engine) -> float:
    folder = engine.local_folder
    return shutil.disk_usage(folder).free if folder else math.inf


def _require(needed: int, action: str, engine: Engine) -> None:
    free = _free_bytes(engine)
    if free < needed:
        raise PrerequisiteError(
            f"the {action} needs {terminal.gigabytes(needed)} in {engine.local_folder}, "
            f"and {terminal.gigabytes(int(free))} is free",
            "Free some space; 'sparkbuild prune --cache' removes what earlier builds left.",
        )


def check_disk(plan: Plan, engine: Engine, seed: Seed | None = None, promised: int = 0) -> bool:
    """Return whether the build fits only in turns, beside the bytes `promised` to other work."""
    needed = cold_build_bytes(plan, engine.uses_containerd_store)
    if _free_bytes(engine) - promised >= needed:  # Asking what is cached takes time.
        return False
    cached = (seed.has_wheels and holds(seed, engine)) if seed else _has_big_layers(plan, engine)
    if cached or engine.uses_containerd_store:
        _require(DISK_FOR_SMALL_LAYERS if cached else needed, "build", engine)
        return False
    _require(bytes_in_turns(plan), "build", engine)
    terminal.notice(
        f"With under {terminal.gigabytes(needed + promised)} free, this build goes in turns and "
        "keeps no second copy of the wheels. "
        "A change of pins or kernels will download some again."
    )
    return True


def bytes_to_build(plan: Plan, engine: Engine, promised: int) -> int:
    if _has_big_layers(plan, engine):
        return DISK_FOR_SMALL_LAYERS
    needed = cold_build_bytes(plan, engine.uses_containerd_store)
    goes_in_turns = not engine.uses_containerd_store and _free_bytes(engine) - promised < needed
    return bytes_in_turns(plan) if goes_in_turns else needed


def bytes_to_pull(plan: Plan, compressed: int, engine: Engine) -> int:
    """An engine can hold every layer packed and unpacked at once."""
    earlier = (json.loads(image.labels[INPUTS_LABEL]) for image in engine.images(INPUTS_LABEL))
    cached = any(inputs.get("wheels") == plan.inputs["wheels"] for inputs in earlier)
    return DISK_FOR_SMALL_LAYERS if cached else int((1 + UNPACKED_PER_WHEEL_BYTE) * compressed)


def check_pull(plan: Plan, compressed: int, engine: Engine) -> None:
    _require(bytes_to_pull(plan, compressed, engine), "pull", engine)

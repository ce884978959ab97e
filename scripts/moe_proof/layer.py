"""The whole layer, through the NVFP4 part of the real module: with our fix, and with it undone."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from moe_proof import building, trees

GB10 = 121
STAND_IN = Path(__file__).with_name("stand_in.cuh")
ON_HOPPER = {"arch=compute_121a,code=sm_121a": f"arch=compute_90a,code=sm_90a -include {STAND_IN}"}
CONTROL = "control_k128"
COLUMNS = ("CUTLASS", "Shapes", "Control's error", "Our tactics that pass", "Error", "Worst token")


def _verdicts(folder: Path, with_fix: bool) -> dict[str, Any]:
    import torch

    major, minor = torch.cuda.get_device_capability()
    hopper = major == 9
    capability = GB10 if hopper else 10 * major + minor
    name = "with-fix" if with_fix else "without-fix"
    site = trees.copy_of(folder, name, for_hopper=hopper, with_fix=with_fix)
    built = building.build(site, "moe-nvfp4", capability, ON_HOPPER if hopper else None)
    prebuilt = site / "flashinfer/data/aot" / built.library.stem
    prebuilt.mkdir(parents=True, exist_ok=True)
    shutil.copy(built.library, prebuilt)
    verdicts: dict[str, Any] = json.loads(building.in_python(site, "run_layer", str(capability)))
    (folder / f"{name}.json").write_text(json.dumps(verdicts))
    return verdicts


def _row(shapes: str, verdict: dict[str, Any], with_fix: bool) -> bool:
    """Print it, and return whether it is as it must be."""
    ours = dict(verdict["kernels"])
    control = ours.pop(CONTROL)
    passing = sum(not result["failures"] for result in ours.values())
    errors = [result["error"] for result in ours.values()]
    worst = max(result["worst_element"] for result in ours.values())
    cells = [
        "patched" if with_fix else "without our fix",
        shapes,
        f"{control['error']:.4f} {' '.join(control['failures'][:1])}".strip(),
        f"{passing} of {len(ours)}",
        f"{min(errors):.4f} to {max(errors):.4f}",
        f"{worst:.4f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return not control["failures"] and passing == (len(ours) if with_fix else 0)


def prove(folder: Path) -> bool:
    with ThreadPoolExecutor() as pool:
        runs = {with_fix: pool.submit(_verdicts, folder, with_fix) for with_fix in (True, False)}
    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|")
    good = []
    for with_fix, run in runs.items():
        good += [_row(shapes, verdict, with_fix) for shapes, verdict in run.result().items()]
    return all(good)

"""Decides whether sparkbuild's SM12x kernels may serve. Installed as vllm.sparkbuild_gate.

The FP8 kernel and the K=64 tiles each may only where their own self-test has passed. That runs in a
process of its own, because a faulty kernel can hang or leave its CUDA context unusable.
`sparkbuild launch` has it run before the server starts; in any other container it runs when it is
first needed.

Run as a program, this module repeats a test and prints the verdict: of the FP8 kernel, unless an
argument names the tiles. With --remembered, an earlier verdict will do, and that answer is quick:
torch and vLLM are imported only where they are used.
"""

import functools
import hashlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml
from filelock import FileLock

logger = logging.getLogger("vllm.sparkbuild_gate")

LIBRARY = Path(__file__).with_name("_sparkbuild_C.so")
IMAGE_RECORDS = Path("/opt/sparkbuild")
SELF_TEST = [sys.executable, "-m", "sparkbuild_self_test"]
SELF_TEST_FOLDER = Path(__file__).with_name("sparkbuild")  # From there, it need not import vLLM.
SECONDS_ALLOWED = 120
FP8, TILES = "fp8-grouped-gemm", "k64-tiles"
# Each of these holds the reason, such as another node's failure.
OFF_VARIABLE = "SPARKBUILD_KERNELS_OFF"
OWN_OFF_VARIABLE = {FP8: "SPARKBUILD_FP8_GROUPED_GEMM_OFF", TILES: "SPARKBUILD_K64_TILES_OFF"}
K64_VARIABLE = "SPARKBUILD_K64_TILES"  # FlashInfer's list of candidates reads it.
FROM_BATCH_VARIABLE = "SPARKBUILD_FP8_FROM_BATCH"

Verdict = dict[str, Any]


def _cache_root() -> str:
    if root := os.environ.get("VLLM_CACHE_ROOT"):
        return os.path.expanduser(root)  # noqa: PTH111
    from vllm import envs

    return str(envs.VLLM_CACHE_ROOT)


def self_test_record(subject: str = FP8) -> Path:
    """Where a self-test's verdict is kept for this image, these GPUs and this driver."""
    # NVML, because initialising CUDA here would break the workers that vLLM forks later.
    pynvml.nvmlInit()
    try:
        driver = pynvml.nvmlSystemGetDriverVersion()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = sorted(map(pynvml.nvmlDeviceGetUUID, handles))
    finally:
        pynvml.nvmlShutdown()
    # NVML lists hidden GPUs too, and the test does not run on those. Ray hides none of just one.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if len(gpus) > 1 else None
    key = hashlib.sha256(repr((subject, driver, gpus, visible)).encode())
    for file in filter(Path.is_file, [LIBRARY, *sorted(IMAGE_RECORDS.rglob("*"))]):
        key.update(file.read_bytes())
    return Path(_cache_root(), "sparkbuild", "self-test", f"{key.hexdigest()}.json")


def _run_self_test(subject: str = FP8) -> Verdict:
    """Without "passed" if it came to no verdict."""
    try:
        command = [*SELF_TEST, TILES if subject == TILES else str(LIBRARY)]
        done = subprocess.run(
            command, cwd=SELF_TEST_FOLDER, capture_output=True, text=True, timeout=SECONDS_ALLOWED
        )
    except subprocess.TimeoutExpired:
        return {"unfinished": f"it took over {SECONDS_ALLOWED} s"}
    with suppress(ValueError, IndexError):
        return dict(json.loads(done.stdout.splitlines()[-1]))
    last_line = done.stderr.strip().rpartition("\n")[2]
    return {"unfinished": last_line or f"it ended with status {done.returncode}"}


def verdict(subject: str, again: bool = False) -> Verdict:
    """A test that came to no verdict is not remembered, and so runs again at the next start."""
    found = None
    try:
        record = self_test_record(subject)
        record.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(record.with_suffix(".lock")):  # Workers that start together share one run.
            with suppress(FileNotFoundError, ValueError, TypeError):
                if not again:
                    return dict(json.loads(record.read_bytes()))
            record.unlink(missing_ok=True)
            found = _run_self_test(subject)
            if "passed" in found:
                record.write_text(json.dumps(found))
    except OSError:  # With a cache that cannot be written, every start tests afresh.
        pass
    except pynvml.NVMLError as error:
        return {"unfinished": f"the GPU cannot be identified ({error})"}
    return found or _run_self_test(subject)


def _why_not_passed(found: Verdict) -> str:
    kernels = found.get("kernels", {}).items()
    failures = (f"{name}, {failure}" for name, result in kernels for failure in result["failures"])
    if "passed" in found:
        return f"the self-test failed on this GPU and driver ({next(failures, 'no details')})"
    return f"the self-test has not run to its end: {found.get('unfinished')}"


def _obstacle(subject: str, capability: int) -> str | None:
    if reason := os.environ.get(OFF_VARIABLE) or os.environ.get(OWN_OFF_VARIABLE[subject]):
        return reason
    if subject == TILES:  # They are in FlashInfer's module, which is compiled for this very GPU.
        return None
    import torch

    try:
        torch.ops.load_library(str(LIBRARY))
    except OSError as error:
        return f"their library does not load ({error})"
    if not torch.ops._sparkbuild.runs_on(capability):
        return f"they were not compiled for capability {capability}"
    return None


# Cached, so that the backend chosen at start-up and the routing of every call agree.
@functools.cache
def may_serve(subject: str, capability: int) -> bool:
    if not 120 <= capability < 130:
        return False
    obstacle = _obstacle(subject, capability)
    if not obstacle:
        found = verdict(subject)
        if found.get("passed") is True:
            logger.info("sparkbuild's kernels are on (%s): the self-test passed here.", subject)
            return True
        obstacle = _why_not_passed(found)
    off = "sparkbuild's kernels are off (%s), and the stock ones serve: %s."
    logger.warning(off, subject, obstacle)
    return False


@functools.cache
def _capability_here() -> int:
    from vllm.platforms import current_platform

    capability = current_platform.get_device_capability()
    return capability.to_int() if capability else 0


def is_open(capability: int) -> bool:
    """Whether the SM12x FP8 grouped GEMM may serve on a GPU of this capability."""
    return may_serve(FP8, capability)


def is_open_here() -> bool:
    return is_open(_capability_here())


def beats_triton(batch: int) -> bool | None:
    """None where nobody has measured it."""
    if not ((first := os.environ.get(FROM_BATCH_VARIABLE)) and is_open_here()):
        return None
    return first != "never" and batch >= int(first)


def make_moe_runner(init: Callable[..., Any], *formats: Any) -> Any:
    """One of FlashInfer's. It lists the K=64 tiles only for the formats that they passed with."""
    import torch

    os.environ.pop(K64_VARIABLE, None)  # Whatever the environment says.
    # This may compile the module, which must not count against the self-test's time.
    without_tiles = init(*formats)
    activations, weights, output = formats[:3]
    is_nvfp4 = weights == torch.int64 and activations != torch.float8_e4m3fn
    if not (is_nvfp4 and output == torch.bfloat16 and may_serve(TILES, _capability_here())):
        return without_tiles
    os.environ[K64_VARIABLE] = "1"
    return init(*formats)


def main(*options: str) -> Verdict:
    subject = TILES if TILES in options else FP8
    if "--remembered" in options:
        return verdict(subject)
    if not _capability_here():
        return {"unfinished": "there is no GPU"}
    if obstacle := _obstacle(subject, _capability_here()):
        return {"unfinished": obstacle}
    return verdict(subject, again=True)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))

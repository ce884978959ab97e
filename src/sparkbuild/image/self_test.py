"""Repeating an image's self-test on this machine's GPU."""

import json
import re
from collections.abc import Sequence
from typing import Any

from sparkbuild import paths, process, terminal
from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats import layout
from sparkbuild.formats.checks import OUR_TILES_PATCH
from sparkbuild.formats.module_names import MOE_NVFP4
from sparkbuild.formats.rehearsal import FP8_GROUPED_GEMM, K64_TILES
from sparkbuild.image import own_code
from sparkbuild.image.plan import kernel_cache_name
from sparkbuild.image.reports import Check
from sparkbuild.node import folders


def on_the_gpu(image: str, options: Sequence[str], *python: str) -> list[str]:
    """A command that runs with the caches that `launch` gives this image."""
    home = paths.cache() / "kernels" / kernel_cache_name(image)
    home.mkdir(parents=True, exist_ok=True)
    own = ["--gpus", "all", "--network=none", f"--user={folders.account()['user']}"]
    own += [f"--volume={home}:/home/sparkbuild", "--entrypoint=python3"]
    return ["docker", "run", "--rm", "--pull=never", *own, *options, image, *python]


def provide_arguments(modules: Sequence[str]) -> list[str]:
    """For Python in an image that has its store at /own, and every image's under /others."""
    places = ["/own/work", "/own/ready", "/others"]
    return ["-m", "sparkbuild.inside.prebuild", "provide", *places, *modules]


def read_verdict(output: str) -> dict[str, Any]:
    """From what vllm.sparkbuild_gate printed. It has "passed", or why it is "unfinished"."""
    printed = re.findall(r'(?m)^\{"(?:passed|unfinished)".*', output)
    if not printed:
        return {"unfinished": " ".join(output[-500:].split())}
    verdict: dict[str, Any] = json.loads(printed[-1])
    return verdict


def failures(verdict: dict[str, Any]) -> list[str]:
    found = []
    for name, result in verdict["kernels"].items():
        found += [f"{name}, {failure}" for failure in result["failures"]]
    return found


def _with_tiles_module(image: str) -> list[str]:
    """Have the MoE module ready where a launch looks for it. Return the options that mount it."""
    terminal.notice("Preparing the part of FlashInfer's MoE module that has the K=64 tiles.")
    stores = folders.cached_files() / folders.MODULES
    own = stores / kernel_cache_name(image)
    (own / "ready").mkdir(parents=True, exist_ok=True)
    options = [*own_code.CONTAINER_OPTIONS, f"--volume={own}:/own", f"--volume={stores}:/others:ro"]
    providing = provide_arguments([MOE_NVFP4])
    status, output = process.capture(on_the_gpu(image, options, *providing))
    if status:
        raise PrerequisiteError(
            f"FlashInfer's MoE module did not compile: {' '.join(output[-500:].split())}",
            "Finished units are kept. 'sparkbuild doctor' checks the GPU and its runtime.",
        )
    return [f"--volume={own}/ready:{layout.PREBUILT}:ro"]


def _verdict(image: str, options: Sequence[str], subject: str) -> dict[str, Any]:
    command = on_the_gpu(image, options, "-m", "vllm.sparkbuild_gate", subject)
    _, output = process.capture(command)
    verdict = read_verdict(output)
    if "passed" not in verdict:
        message = f"the self-test could not run: {verdict['unfinished']}"
        raise PrerequisiteError(message, "'sparkbuild doctor' checks the GPU and its runtime.")
    return verdict


def _as_check(name: str, verdict: dict[str, Any]) -> Check:
    kernels = verdict["kernels"]
    worst = max((result["error"] for result in kernels.values()), default=0)
    if failed := failures(verdict):
        summary = "; ".join(failed[:3])
    else:
        summary = (
            f"{len(kernels)} configurations are right in {verdict['cases']} cases on the "
            f"{verdict['gpu']}, within a relative error of {worst:.4f}"
        )
    return Check(name=name, passed=verdict["passed"], summary=summary, facts=verdict)


def run_on_gpu(image: str, patches: Sequence[str]) -> list[Check]:
    """The new verdicts are then the ones in force."""
    terminal.notice("Running the FP8 kernel on the GPU.")
    of_library = _verdict(image, [], FP8_GROUPED_GEMM)
    checks = [_as_check("gpu", of_library)]
    # An image of release 0.1 has a copy of the tiles, which that test has run too.
    has_copy = any(name.startswith("nvfp4") for name in of_library["kernels"])
    if OUR_TILES_PATCH in patches and not has_copy:
        mount = _with_tiles_module(image)
        terminal.notice("Running a MoE layer with the K=64 tiles on the GPU.")
        checks.append(_as_check("gpu-tiles", _verdict(image, mount, K64_TILES)))
    return checks

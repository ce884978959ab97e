"""rehearsal CAPABILITY serve MODEL FLAG...: print what vLLM decides on such a GPU."""

import json
import multiprocessing
import os
import sys
from collections.abc import Mapping

from sparkbuild.formats.rehearsal import ACCEPTED, RESULT_PREFIX
from sparkbuild.inside.rehearsal import gpu
from sparkbuild.inside.rehearsal.failures import Failure, explained


def rehearse(capability: int, words: list[str], with_offer: bool = True) -> dict[str, object]:
    """Once the made-up GPU is installed, as vLLM looks for one while it is imported."""
    try:
        with explained():
            import vllm

            from sparkbuild.inside.rehearsal import engine, offer, settings

            executor = engine.Stages(settings.configure(words))
            trial = offer.Trial(words, executor) if with_offer else None
            found = engine.describe(executor)
            found["offer"] = trial.offer(found) if trial else None
    except Failure as failure:
        outcome, message = failure.args
        return {"outcome": outcome, "message": message}
    facts = {
        "capability": capability,
        "gpu": gpu.GPUS[capability]["name"],
        "gpu_memory": gpu.GPUS[capability]["memory"],
        "vllm": vllm.__version__,
    }
    return {"outcome": ACCEPTED, **facts, **found}


def report(result: Mapping[str, object]) -> None:
    """The workers go first, or their output could land in the middle of the line."""
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    print(f"\n{RESULT_PREFIX}{json.dumps(result)}", flush=True)


def main(capability: str, *words: str) -> None:
    gpu.install(int(capability))
    result = rehearse(int(capability), list(words))
    report(result)
    os._exit(0)  # Taking torch and vLLM down takes seconds.


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Rehearse each text-generating architecture for which Transformers has a default configuration.

This runs in the image. It prints a line of JSON for each, or for those that are named.
"""

import multiprocessing
import sys
import tempfile
from typing import Any

from sparkbuild.inside.rehearsal import gpu
from sparkbuild.inside.rehearsal.__main__ import rehearse, report

GB10 = 121
SECONDS_FOR_EACH = 300
NO_DEFAULT = "no default"
# A default configuration has no tokenizer and no processor beside it.
FLAGS = ("--skip-tokenizer-init", "--language-model-only", "--max-num-seqs=8")


def model_types() -> dict[str, str]:
    """Transformers' name for each architecture that vLLM registers and that generates text."""
    from transformers.models.auto import modeling_auto as auto
    from vllm.model_executor.models import registry

    generating = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    found = {}
    for names in (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        for model_type, architecture in names.items():
            if architecture in generating:
                found[architecture] = model_type
    return found


def rehearse_default(architecture: str, model_type: str) -> dict[str, Any]:
    from transformers import AutoConfig

    folder = tempfile.mkdtemp()
    try:
        config = AutoConfig.for_model(model_type, architectures=[architecture], dtype="bfloat16")
        config.save_pretrained(folder)
    except Exception as error:
        return {"outcome": NO_DEFAULT, "message": str(error)}
    return rehearse(GB10, ["serve", folder, *FLAGS], with_offer=False)


def try_one(architecture: str, model_type: str) -> None:
    report({"architecture": architecture} | rehearse_default(architecture, model_type))


def main(*only: str) -> None:
    gpu.install(GB10)
    # Once for all, as each rehearsal is a fork of this process.
    from vllm.v1.worker.gpu import model_runner  # noqa: F401

    from sparkbuild.inside.rehearsal import engine, settings  # noqa: F401

    for architecture, model_type in model_types().items():
        if only and architecture not in only:
            continue
        process = multiprocessing.get_context("fork").Process(
            target=try_one, args=(architecture, model_type)
        )
        process.start()
        process.join(SECONDS_FOR_EACH)
        if process.exitcode != 0:
            process.kill()
            result = {
                "architecture": architecture,
                "outcome": "broken",
                "message": "it did not end",
            }
            report(result)


if __name__ == "__main__":
    main(*sys.argv[1:])

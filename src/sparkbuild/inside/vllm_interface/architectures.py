"""The architectures that vLLM serves, itself or through Transformers."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from unittest import mock

from sparkbuild.inside.vllm_interface.probing import NONSENSE

MODEL_CLASS = re.compile(r"(.+?)((?:For[A-Z]|(?:LMHead)?Model).*)")


def _falls_back_by_model_type(registry: Any) -> bool:
    """Whether a name that nobody knows is served all the same, by the class for its model type."""
    from transformers import LlamaConfig

    model = mock.Mock(hf_config=LlamaConfig(), trust_remote_code=False, model_impl="auto")
    return registry._try_resolve_transformers("NoSuchForCausalLM", model) is not None


def _renaming_types() -> Iterator[str]:
    """The model types whose class in vLLM may put another architecture in config.json's place."""
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    for model_type in _CONFIG_REGISTRY:
        kept = None
        with suppress(Exception):
            kept = _CONFIG_REGISTRY[model_type](architectures=[NONSENSE]).architectures
        if kept != [NONSENSE]:
            yield model_type


def architectures() -> dict[str, object]:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
    from vllm.config.model import iter_architecture_defaults
    from vllm.model_executor.models import ModelRegistry

    # There are thousands of these. Their beginnings alone keep the lock small.
    classes = [MODEL_CLASS.fullmatch(name) for name in dir(transformers)]
    families = {each[1] for each in classes if each and not each[1].endswith("PreTrained")}
    by_type = _falls_back_by_model_type(ModelRegistry)
    return {
        "own": sorted(ModelRegistry.get_supported_archs()),
        "endings": [ending for ending, _ in iter_architecture_defaults()],
        "renaming_types": sorted(_renaming_types()),
        "transformers": sorted(families),
        "transformers_endings": sorted({each[2] for each in classes if each}),
        "fallback_types": sorted(MODEL_MAPPING_NAMES) if by_type else [],
    }

"""What a model's own files say of it: from its folder, the Hugging Face cache or the hub."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from sparkbuild.errors import UsageError
from sparkbuild.launch import assets
from sparkbuild.launch.assets import Asset
from sparkbuild.launch.shape import Config, Model, text_config
from sparkbuild.node import models
lazy from sparkbuild.launch import hub  # Slow to import, and a model that is here needs none.

CARD = "README.md"
LONGEST_CARD = 1 << 20
LONGEST_INDEX = 64 << 20  # One for 300,000 tensors has about 30 MB.
QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
POOLING_FILE = "modules.json"  # Of sentence-transformers. vLLM then embeds, whatever the class.
# So that a configuration can be rehearsed by itself. A vision tower is then left out.
WITHOUT_A_TOKENIZER = {
    "skip-tokenizer-init": True,
    "language-model-only": True,
    "reasoning-parser": "",
}


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    files: Collection[str]
    read: Callable[[str, int], bytes]  # The start of a file, by its name and the most bytes.

    @property
    def config(self) -> Config:
        return self.model.config

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def is_quantised(self) -> bool:
        in_config = text_config(self.config).get("quantization_config")
        return bool(in_config) or any(name in self.files for name in QUANTISATION_FILES)

    @property
    def generates_from_text(self) -> bool:
        """Unlike one that embeds, scores or transcribes, whose context has other limits."""
        if POOLING_FILE in self.files or self.config.get("is_encoder_decoder"):
            return False
        return self.architecture.endswith(GENERATORS)

    @property
    def has_code(self) -> bool:
        """Its `auto_map` may also name code in another repository."""
        return "auto_map" in self.config or any(name.endswith(".py") for name in self.files)

    @property
    def has_tokenizer(self) -> bool:
        return any(models.TOKENIZER.search(name) for name in self.files)

    def base_model(self) -> str:
        """The one model that its card says it was made from, if there is one."""
        if CARD not in self.files:
            return ""
        return base_model_in(self.read(CARD, LONGEST_CARD))

    def has_draft_layers(self) -> bool:
        """For multi-token prediction. Quantisers often drop them, and leave config.json alone."""
        config = text_config(self.config)
        if not (config.get("mtp_num_hidden_layers") or config.get("num_nextn_predict_layers")):
            return config.get("model_type") == "qwen3_next" and self._lists(r"mtp\.")
        if models.INDEX not in self.files:
            return True
        # They have a name of their own, or else the number after the last layer's.
        after_the_last = re.escape(str(config.get("num_hidden_layers")))
        return self._lists(rf"mtp|layers\.{after_the_last}\.")

    def _lists(self, tensor: str) -> bool:
        if models.INDEX not in self.files:
            return False
        return bool(re.search(tensor.encode(), self.read(models.INDEX, LONGEST_INDEX)))


def base_model_in(card: bytes) -> str:
    is_utf16 = card.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = card.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    header = re.match(r"(?s)\s*---[ \t]*\r?\n(.*?)\n---", text)
    if not header:
        return ""
    with suppress(yaml.YAMLError, RecursionError):
        # This loader makes only text, lists and maps.
        fields = yaml.load(header[1], yaml.BaseLoader)
        named = fields.get("base_model") if isinstance(fields, dict) else None
        if isinstance(named, list) and len(named) == 1:  # Several make a merge.
            [named] = named
        if isinstance(named, str):
            return named.strip()
    return ""


def _asset(source: str, revision: str) -> Asset:
    return Asset(source, assets.WEIGHTS, revision)


def on_this_machine(source: str, revision: str) -> Checkpoint | None:
    """A repository counts only if it is whole in the cache, as its size is unknown otherwise."""
    asset = _asset(source, revision)
    copy = models.describe(asset.wanted(on_this_machine=True, hashed=False))
    if asset.is_local:
        if not any(name in copy["files"] for name in models.CONFIGS):
            remedy = "Name the folder that has the model's config.json."
            raise UsageError(f"{source} does not hold a model", remedy)
        if copy["damaged"]:
            raise assets.not_whole(asset, copy)
    elif not copy["complete"]:
        return None

    def read(name: str, most: int) -> bytes:
        with Path(copy["folder"], name).open("rb") as file:
            return file.read(most)

    return Checkpoint(assets.model_of(copy), copy["files"].keys(), read)


def on_the_hub(repository: str, revision: str, token: str | None) -> Checkpoint:
    listing = hub.look_up(_asset(repository, revision), token)

    def read(name: str, most: int) -> bytes:
        return hub.read(listing, name, most)

    return Checkpoint(listing.model, {file.path for file in listing.files}, read)

"""What a lock knows of the values that its vLLM takes. `inside/vllm_interface/` writes it."""

from collections.abc import Iterator
from typing import Literal

from sparkbuild.recipe.model import Strict

JsonType = Literal["switch", "integer", "number", "text", "list", "map"]


class Rule(Strict):
    """What one flag, or one field within a flag, may be. What it leaves out is not known."""

    types: list[JsonType] = []
    choices: list[str] = []
    any_case: bool = False
    dashes: bool = False  # They may stand for underscores, in its choices or its fields' names.
    extensible: bool = False  # A plugin can add to the choices.
    gt: int | float | None = None
    ge: int | float | None = None
    lt: int | float | None = None
    le: int | float | None = None
    closed: bool = False  # Of a map: it takes only the fields that have rules.
    units: bool = False  # Of a flag: a number in its JSON may have a unit, as 80m has.
    needs: str | None = None  # Of a switch: the flag that must go with it.

    def normal(self, name: str) -> str:
        """One spelling for all that vLLM takes for the same."""
        if self.dashes:
            name = name.replace("-", "_")
        return name.lower() if self.any_case else name

    def offers(self, name: str) -> bool:
        # vLLM's parser takes "None" for no value, and in that spelling only.
        names = [self.normal(each) for each in self.choices if each != "None"]
        return name in self.choices or self.normal(name) in names


class Architectures(Strict):
    """The names that a config.json may have as `architectures` and as `model_type`."""

    own: list[str]
    endings: list[str]  # vLLM exchanges these, to make an embedder of a generator, say.
    renaming_types: list[str]  # For these model types, vLLM may choose the name itself.
    transformers: list[str]  # How the names of Transformers' classes begin,
    transformers_endings: list[str]  # and how they end.
    fallback_types: list[str]  # For these, later releases take Transformers' class by any name.

    def _variants(self, name: str) -> Iterator[str]:
        yield name
        for ending in filter(name.endswith, self.endings):
            for other in self.endings:
                yield name.replace(ending, other)

    def in_vllm(self, name: str) -> bool:
        return not set(self.own).isdisjoint(self._variants(name))

    def in_transformers(self, name: str) -> bool:
        """It may pair a beginning with an ending that Transformers does not."""
        endings = filter(name.endswith, self.transformers_endings)
        return any(name.removesuffix(ending) in self.transformers for ending in endings)

"""What is compared: a recipe and its unpatched twin, another recipe, or values of one setting."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from sparkbuild.errors import UsageError
from sparkbuild.launch import arguments
from sparkbuild.recipe.model import Expect
from sparkbuild.recipe.pinned_vllm import PinnedVllm
from sparkbuild.recipe.serve_rules import is_secret, variable_refusal
from sparkbuild.recipe.whole import Recipe

SPECULATION = "speculative-config"
SPECULATIVE_TOKENS = f"{SPECULATION}.num_speculative_tokens"
MOST_VALUES = 16


@dataclass(frozen=True)
class Entrant:
    label: str
    recipe: Recipe
    change: dict[str, Any] = field(default_factory=dict)  # The serve section that makes it.

    def changed(self, section: str, change: dict[str, Any], value: object) -> Entrant:
        """With `value` for one section of serve, which a recipe gets by writing `change` there."""
        merged = self.change | {section: self.change.get(section, {}) | change}
        return Entrant(self.label, _serving(self.recipe, **{section: value}), merged)


def _serving(recipe: Recipe, **changes: object) -> Recipe:
    serve = recipe.settings.serve.model_copy(update=changes)
    return replace(recipe, settings=recipe.settings.model_copy(update={"serve": serve}))


def stock_twin(recipe: Recipe) -> Entrant:
    if recipe.settings.serve.image or not recipe.patches:
        remedy = "Compare it with another recipe."
        raise UsageError(f"{recipe.name} builds no patches, so it has no stock twin", remedy)
    bare = recipe.with_build(recipe.settings.build.model_copy(update={"patches": []}))
    twin = replace(_serving(bare, expect=Expect()), patches=[], is_twin=True)
    return Entrant("stock", twin)


def _values(text: str) -> list[str]:
    if span := re.fullmatch(r"(\d{1,9})(?:\.\.|-)(\d{1,9})", text):
        numbers = range(int(span[1]), int(span[2]) + 1)
        values = [str(number) for number in numbers[: MOST_VALUES + 1]]  # Enough to be refused.
    else:
        words = [word.strip() for word in text.split(",")]
        values = list(dict.fromkeys(word for word in words if word))
    if not 2 <= len(values) <= MOST_VALUES:
        remedy = "Write, say, --sweep speculative-tokens=0..3 or --sweep max-num-seqs=4,8."
        raise UsageError(f"a sweep needs a setting and 2 to {MOST_VALUES} values", remedy)
    return values


def _parsed_flag(recipe: Recipe, key: str, value: str) -> dict[str, Any]:
    """The flag under its full name, with a switch's value as a bool and a count's as an int."""
    interface = recipe.locked[1].vllm
    flag = interface.flags.get(key)
    if flag and flag.kind == "switch" and value in ("true", "false"):
        parsed = arguments.parse([f"--{key}"], interface, may_have_more=False)
        return dict.fromkeys(parsed, value == "true")
    parsed = arguments.parse([f"--{key}={value}"], interface, may_have_more=False)
    if value.isdecimal():
        return dict.fromkeys(parsed, int(value))
    return parsed


def with_flag(entrant: Entrant, key: str, value: str) -> Entrant:
    recipe = entrant.recipe
    own = recipe.settings.serve.args
    typed = _parsed_flag(recipe, key, value)
    name = next(iter(typed)).partition(".")[0]
    if name == SPECULATION and not arguments.merge(own).get(name):
        remedy = f"Give the recipe a {SPECULATION} with a method."
        raise UsageError(f"{recipe.name} does not say how to speculate", remedy)
    # The recipe's own keys for this flag, dotted ones too, give way to one whole value.
    change: dict[str, Any] = {each: None for each in own if each.partition(".")[0] == name}
    if typed != {SPECULATIVE_TOKENS: 0}:  # vLLM takes no 0: it is off without the whole map.
        settings = arguments.merge(own, typed)
        arguments.check_values(typed, settings, PinnedVllm.of(recipe))
        change[name] = settings[name]
    merged = {flag: setting for flag, setting in (own | change).items() if setting is not None}
    return entrant.changed("args", change, merged)


def without_expectation(entrant: Entrant, kind: str) -> Entrant:
    """So that another backend of this kind may serve."""
    expect = entrant.recipe.settings.serve.expect
    if not getattr(expect, kind):
        return entrant
    return entrant.changed("expect", {kind: None}, expect.model_copy(update={kind: []}))


def _with_variable(entrant: Entrant, name: str, value: str) -> Entrant:
    recipe = entrant.recipe
    if refusal := variable_refusal(name, value):
        raise UsageError(*refusal)
    if name.startswith("VLLM_") and name not in recipe.locked[1].vllm.variables:
        raise UsageError(f"this vLLM does not read {name}", "Check its spelling.")
    return entrant.changed("env", {name: value}, recipe.settings.serve.env | {name: value})


def sweep(recipe: Recipe, given: str) -> list[Entrant]:
    typed, _, values = given.lstrip("-").partition("=")
    if is_secret(typed, values) or typed in ("host", "port"):
        raise UsageError(f"{typed} is not a setting to sweep", "Choose one that affects speed.")
    is_shorthand = re.fullmatch(r"(num[-_])?speculative[-_]tokens", typed)
    setting = SPECULATIVE_TOKENS if is_shorthand else typed
    vary = _with_variable if re.fullmatch(r"[A-Z][A-Z0-9_]*", typed) else with_flag
    return [vary(Entrant(f"{typed}={each}", recipe), setting, each) for each in _values(values)]

"""What each flag's value may be."""

import argparse
from collections.abc import Mapping

from pydantic import ValidationError

from sparkbuild.inside.vllm_interface.configuration import Configuration
from sparkbuild.inside.vllm_interface.flags import kind_of
from sparkbuild.inside.vllm_interface.probing import (
    NONSENSE,
    Reader,
    Rule,
    Rules,
    choice_rule,
    if_possible,
    merged,
)


def registries() -> dict[str, list[str]]:
    """The names that a plugin can add to, by the field that takes one. pydantic sees only text."""
    found = {}
    with if_possible("tool parsers"):
        from vllm.tool_parsers import ToolParserManager

        found["tool_call_parser"] = ToolParserManager.list_registered()
    with if_possible("reasoning parsers"):
        from vllm.reasoning import ReasoningParserManager

        found["reasoning_parser"] = ReasoningParserManager.list_registered()
    with if_possible("quantization methods"):
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

        found["quantization"] = list(QUANTIZATION_METHODS)
    with if_possible("load formats"):
        from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

        found["load_format"] = list(_LOAD_FORMAT_TO_MODEL_LOADER)
    with if_possible("configuration formats"):
        from vllm.transformers_utils.config import _CONFIG_FORMAT_TO_CONFIG_PARSER

        found["config_format"] = list(_CONFIG_FORMAT_TO_CONFIG_PARSER)
    with if_possible("tokenizer modes"):
        from vllm.renderers.registry import RENDERER_REGISTRY
        from vllm.tokenizers import TokenizerRegistry

        found["tokenizer_mode"] = [*TokenizerRegistry.tokenizers, *RENDERER_REGISTRY.renderers]
    return found


def _parsed_by(action: argparse.Action) -> Reader:
    def parse(value: object) -> object:
        parsed = action.type(str(value)) if callable(action.type) else str(value)
        if action.choices and parsed not in action.choices:
            raise KeyError(parsed)
        return parsed

    return parse


def _takes_units(action: argparse.Action) -> bool:
    """Whether 1k within its JSON is a number. If so, vLLM goes on to refuse the field's name."""
    try:
        _parsed_by(action)(f'{{"{NONSENSE}": 1k}}')
    except Exception as error:
        return "input_value=1000" in str(error)
    return True


def flag_rules(flag: str, action: argparse.Action, config: Configuration, name: str) -> Rules:
    """For a flag that sets the field `name`. On a command line, its kind already gives its type."""
    schema = config.fields[name]
    forms = config.forms(schema)
    kind = kind_of(action)
    if kind in ("integer", "count", "number"):
        return {flag: forms.bounds()}
    if kind == "list":
        elements = config.rules(flag, name, schema).get(f"{flag}.*", {})
        are_numbers = elements.get("types") in (["integer"], ["number"])
        return {f"{flag}.*": elements} if are_numbers else {}
    if kind in ("switch", "optional"):
        return {}
    if classes := forms.of_type("dataclass"):  # vLLM's parser prefers that to a plain map.
        rule: Rule = {"types": ["map"]}
        if _takes_units(action):
            rule["units"] = True
        return merged({flag: rule}, config.class_rules(flag, classes[0]))
    if kind == "json":
        return {flag: {"types": ["map"]}} if forms.types() == ["map"] else {}
    if action.choices:
        rule = choice_rule(_parsed_by(action), map(str, action.choices))
        return {flag: rule} if rule.keys() > {"choices"} else {}  # The flag has those already.
    return {flag: config.choices(name, schema, _parsed_by(action))}


def takes_dashed_speculative_fields() -> bool:
    """Later releases respell those fields before pydantic sees them."""
    from vllm.engine.arg_utils import EngineArgs

    arguments = EngineArgs(model="/", speculative_config={"num-speculative-tokens": -1})
    try:
        arguments.create_speculative_config(None, None)
    except ValidationError as error:
        return any(each["loc"] == ("num_speculative_tokens",) for each in error.errors())
    return True


def value_rules(
    actions: Mapping[str, argparse.Action], fields: Mapping[str, tuple[type, str]]
) -> Rules:
    registered = registries()
    configurations: dict[type, Configuration] = {}
    rules: Rules = {}
    for flag, action in actions.items():
        mark = (action.help or "").partition("\n")[0]  # vLLM adds to some.
        if mark not in fields:
            continue
        cls, name = fields[mark]
        with if_possible(f"values for --{flag}"):
            if cls not in configurations:
                configurations[cls] = Configuration(cls, registered)
            found = flag_rules(flag, action, configurations[cls], name)
            if flag == "speculative-config" and takes_dashed_speculative_fields():
                found[flag]["dashes"] = True
            # A field stays even with an empty rule, which says that it exists.
            rules |= {path: rule for path, rule in found.items() if rule or path != flag}
    return rules

"""Rules for values, read from the schemas of vLLM's configuration classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, core_schema

from sparkbuild.inside.vllm_interface.probing import (
    SPECIAL_WORDS,
    Reader,
    Rule,
    Rules,
    choice_rule,
    merged,
)

Schema = Mapping[str, Any]  # One of pydantic's core schemas.

BOUNDS = ("gt", "ge", "lt", "le")
TYPES = {
    "bool": "switch",
    "int": "integer",
    "float": "number",
    "str": "text",
    "list": "list",
    "set": "list",
    "tuple": "list",
    "dict": "map",
    "dataclass": "map",
}
WRAPPERS = ("default", "nullable", "function-before", "function-after", "function-wrap")


@dataclass
class Forms:
    """All that one value may be, with unions and validators taken off."""

    schemas: list[Schema] = field(default_factory=list)
    converted: bool = False  # A function sees the value first, so it may be of any other type.

    def of_type(self, *types: str) -> list[Schema]:
        return [schema for schema in self.schemas if schema["type"] in types]

    def names(self) -> list[object]:
        found = [each for schema in self.of_type("literal") for each in schema["expected"]]
        for schema in self.of_type("enum"):
            for name, member in schema["cls"].__members__.items():
                found += [name, member.value]
        return found

    def bounds(self) -> Rule:
        numbers = self.of_type("int", "float")
        if self.converted or len(numbers) != 1:
            return {}
        return {key: numbers[0][key] for key in BOUNDS if key in numbers[0]}

    def types(self) -> list[str]:
        if self.converted or any(schema["type"] not in TYPES for schema in self.schemas):
            return []
        return sorted({TYPES[schema["type"]] for schema in self.schemas})


class Configuration:
    """One of vLLM's configuration classes, as pydantic validates it."""

    def __init__(self, cls: type, registered: Mapping[str, list[str]]) -> None:
        self._registered = registered
        whole: Schema = TypeAdapter(cls).core_schema
        self._definitions = {each["ref"]: each for each in whole.get("definitions", [])}
        [own] = self.forms(whole).schemas
        self.fields = self._fields_of(own)

    def forms(self, schema: Schema) -> Forms:
        found = Forms()
        waiting = [schema]
        while waiting:
            each = waiting.pop()
            found.converted |= each["type"] == "function-before"
            if each["type"] in (*WRAPPERS, "definitions"):
                waiting.append(each["schema"])
            elif each["type"] == "definition-ref":
                waiting.append(self._definitions[each["schema_ref"]])
            elif each["type"] == "union":  # A choice may come with a label.
                waiting += [c[0] if isinstance(c, tuple) else c for c in each["choices"]]
            elif each["type"] != "none":
                found.schemas.append(each)
        return found

    def _fields_of(self, dataclass_schema: Schema) -> dict[str, Schema]:
        [arguments] = self.forms(dataclass_schema["schema"]).schemas
        fields = {}
        for each in arguments["fields"]:
            fields[each["name"]] = each["schema"]
            if isinstance(alias := each.get("validation_alias"), str):
                fields[alias] = each["schema"]
        return fields

    def reader(self, name: str, schema: Schema) -> Reader:
        """The field's own validators, without the rest of its class, which may need a model."""
        alone = core_schema.typed_dict_schema({name: core_schema.typed_dict_field(schema)})
        definitions = list(self._definitions.values())
        validator = SchemaValidator(core_schema.definitions_schema(alone, definitions))
        return lambda value: validator.validate_python({name: value})[name]

    def choices(self, name: str, schema: Schema, parse: Reader = lambda value: value) -> Rule:
        """`parse` is what the command line does to the value first."""
        forms = self.forms(schema)
        registered = self._registered.get(name, [])
        declared = [each for each in forms.names() if isinstance(each, str | int)]
        names = [*registered, *declared]
        if not names:
            return {}
        validate = self.reader(name, schema)

        def read(value: object) -> None:
            understood = validate(parse(value))
            if registered and understood and understood not in names:
                raise KeyError(understood)

        rule = choice_rule(read, [*names, *SPECIAL_WORDS])
        if rule and (registered or forms.of_type("str")):
            rule["extensible"] = True
        return rule

    def rules(self, path: str, name: str, schema: Schema, above: tuple[type, ...] = ()) -> Rules:
        """For a value within JSON, and for all that is within that."""
        forms = self.forms(schema)
        rule: Rule = {}
        if types := forms.types():
            rule["types"] = types
        # A number beside the names, as in `int | Literal["auto"]`, makes them no closed list.
        if not forms.of_type("int", "float", "bool", "list", "dict"):
            rule |= self.choices(name, schema)
        found = {path: rule | forms.bounds()}

        containers = forms.of_type("dataclass", "dict", "list", "set")
        if len(containers) != 1 or forms.of_type("any", "function-plain"):
            return found
        [container] = containers
        if container["type"] == "dataclass":
            if container["cls"] not in above:
                found = merged(found, self.class_rules(path, container, above))
        elif not forms.converted:
            inner = container.get("items_schema") or container.get("values_schema")
            within = self.rules(f"{path}.*", "element", inner, above) if inner else {}
            found |= {key: each for key, each in within.items() if each}
        return found

    def class_rules(self, path: str, schema: Schema, above: tuple[type, ...] = ()) -> Rules:
        refuses_others = schema.get("config", {}).get("extra_fields_behavior") == "forbid"
        found: Rules = {path: {"closed": True} if refuses_others else {}}
        for name, inner in self._fields_of(schema).items():
            found |= self.rules(f"{path}.{name}", name, inner, (*above, schema["cls"]))
        return found

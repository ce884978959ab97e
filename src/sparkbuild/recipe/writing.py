"""A document as YAML that reads back the same."""

import re
from typing import Any

import yaml

from sparkbuild.recipe.document import Node
from sparkbuild.recipe.validation import typed


class _Dumper(yaml.SafeDumper):
    pass


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    safe = re.fullmatch(r"(?i)(?!(true|false|null)$)[A-Za-z/][ -~]*", text)
    style = None if safe else "'" if text.isprintable() else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def as_data(document: Node) -> Any:
    return typed(document, in_json=False, nested=False)


def as_yaml(data: Any) -> str:
    return str(yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30))

"""Trying things on vLLM, which may refuse them or keep them elsewhere."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Rule = dict[str, Any]
Rules = dict[str, Rule]  # By a flag's name, or by the dotted path of a field within a flag.
Reader = Callable[[Any], Any]  # It returns a value as vLLM understands it, or raises.

NONSENSE = "no_such_name"
# vLLM often takes these beside the declared names.
SPECIAL_WORDS = ("", "None", "auto", "none", "NONE")
RESPELLINGS: dict[str, Callable[[str], str]] = {
    "any_case": str.capitalize,
    "dashes": lambda name: name.replace("_", "-"),
}


@contextmanager
def if_possible(what: str) -> Iterator[None]:
    """A fork or another release may keep things elsewhere, and must still be lockable."""
    try:
        yield
    except Exception:
        print(f"This vLLM does not tell its {what}, which will go unchecked.", file=sys.stderr)
        traceback.print_exc()


def _accepts(read: Reader, value: object) -> bool:
    try:
        read(value)
    except Exception:
        return False
    return True


def choice_rule(read: Reader, candidates: Iterable[object]) -> Rule:
    """Those of the candidates that `read` accepts, and how else they may be spelled."""
    if _accepts(read, NONSENSE):
        return {}
    accepted = {each for each in candidates if _accepts(read, each)}
    rule: Rule = {"choices": sorted({str(each) for each in accepted})}
    names = {each for each in accepted if isinstance(each, str)}
    for key, respelled in RESPELLINGS.items():
        others = {respelled(name) for name in names.difference(SPECIAL_WORDS)} - names
        if any(_accepts(read, other) for other in others):
            rule[key] = True
    return rule if accepted else {}


def merged(first: Rules, second: Rules) -> Rules:
    return {path: first.get(path, {}) | second.get(path, {}) for path in first | second}

"""Filling a peer's command from its defaults, and remembering where each piece was written."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import yaml

from sparkbuild.errors import did_you_mean
from sparkbuild.recipe.document import MOST_BYTES, Node, Place
from sparkbuild.recipe.peers.draft import Draft, refusal
from sparkbuild.recipe.peers.shell import DOUBLE, SINGLE, UNKNOWN

PLACEHOLDER = r"\{(?P<name>[A-Za-z_][\w.-]*)(?::(?P<format>[<>^+,_]?\d{0,2}(?:\.\d)?[dfgs]?))?\}"
PLAIN, DOUBLED = re.compile(PLACEHOLDER), re.compile(rf"\{{\{{|\}}\}}|{PLACEHOLDER}")
MOST_PASSES = 10
_resolver = yaml.resolver.Resolver()


def value_of(node: Node) -> Any:
    """As the peers read it, with PyYAML's types: 0.60 is 0.6, and off is False."""
    if isinstance(node.value, dict):
        return {key: value_of(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [*map(value_of, node.value)]
    if not node.plain:
        return node.value
    if quoted := re.fullmatch(f"[{SINGLE}](.*)[{SINGLE}]|[{DOUBLE}](.*)[{DOUBLE}]", node.value):
        return quoted[quoted.lastindex or 0]
    text = node.value.rstrip("\xa0 ")
    tag = _resolver.resolve(yaml.ScalarNode, text, (True, False))
    if not tag.endswith(("null", "bool", "int", "float")) or len(text) > 100:
        return text
    try:
        return yaml.load(text, yaml.CSafeLoader)
    except ValueError:
        return text


def _word_places(command: Node) -> dict[int, Place]:
    """By offset in the value. YAML may have folded its lines, so each word is looked up."""
    place, places = command.place, {0: command.place}
    lines = place.source.lines
    for word in re.finditer(r"\S+", str(command.value)):
        column = place.column
        for line in range(place.line, min(place.line + 20, len(lines))):
            if (found := lines[line].find(word[0], column, column + 2000 + len(word[0]))) >= 0:
                places[word.start()] = replace(place, line=line, column=found)
                place = replace(place, line=line, column=found + len(word[0]))
                break
            column = 0
    return places


class Filler:
    """With `repeats`, as sparkrun does it: a default may hold placeholders of its own."""

    def __init__(self, draft: Draft, defaults: dict[str, Node], repeats: bool) -> None:
        self.draft, self.defaults, self.repeats = draft, defaults, repeats
        self.used: set[str] = set()
        self._left = MOST_BYTES

    def _piece(self, match: re.Match[str], place: Place, passes: int) -> str:
        if (name := match["name"]) is None:
            return match[0][0]
        if name not in self.defaults:
            if match.string[: match.start()][-1:] == "$":
                return match[0]
            suggestion = did_you_mean(name, self.defaults, "Add it under defaults.")
            self.draft.mistake(place, f"{match[0]} has no value under defaults", suggestion)
            return UNKNOWN
        self.used.add(name)
        value = self.value(name, passes)
        try:
            text = format(value, match["format"] or "")
        except (TypeError, ValueError) as error:
            raise refusal(place, f"{match[0]} cannot be filled: {error}", "Correct it.") from None
        self._left -= len(text) + 10
        if self._left < 0:
            raise refusal(place, "the filled command is over 1 MiB", "Shorten its defaults.")
        return text

    def value(self, name: str, passes: int = 0) -> Any:
        value, place = value_of(self.defaults[name]), self.defaults[name].place
        if not (self.repeats and isinstance(value, str)):
            return value
        if passes > MOST_PASSES:
            raise refusal(place, f"{name} is filled from itself", "Write its value.")
        pattern = DOUBLED if "{{" in value else PLAIN
        return pattern.sub(lambda match: self._piece(match, place, passes + 1), value)

    def fill(self, command: Node) -> tuple[str, Callable[[int], Place]]:
        """The text, and the place of any offset in it."""
        template, written = str(command.value), _word_places(command)
        starts = sorted(written)
        pieces, places, length, done = [], {}, 0, 0

        def origin(offset: int) -> Place:
            return written[starts[bisect_right(starts, offset) - 1]]

        def copy_until(end: int) -> None:
            nonlocal length
            for start in (done, *starts[bisect_right(starts, done) : bisect_right(starts, end)]):
                places[length + start - done] = origin(start)
            pieces.append(template[done:end])
            length += end - done

        for match in (DOUBLED if "{{" in template else PLAIN).finditer(template):
            copy_until(match.start())
            if default := self.defaults.get(match["name"]):
                places[length] = default.place
            pieces.append(self._piece(match, origin(match.start()), 0))
            length, done = length + len(pieces[-1]), match.end()
        copy_until(len(template))
        offsets = sorted(places)
        return "".join(pieces), lambda offset: places[offsets[bisect_right(offsets, offset) - 1]]

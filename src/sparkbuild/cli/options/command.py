"""The class of every command. It adds two things that Typer has no setting for.

A recipe may stand alone, without -r, and an option may go without its value. Both are written out
in full here, and then Typer parses as usual.
"""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any, override

from typer.core import TyperArgument, TyperCommand, TyperOption

from sparkbuild.errors import UsageError

RECIPE_FLAG = "--recipe"
SEPARATOR = "--"  # What follows it is for another program.


def _is_option(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _follows_separator(argument: TyperArgument) -> bool:
    return (argument.metavar or "").lstrip("[").startswith(f"{SEPARATOR} ")


class Command(TyperCommand):
    when_alone: Mapping[str, str] = {}  # From each spelling of an option to its value if left out.

    @cached_property
    def _options(self) -> dict[str, TyperOption]:
        options = (each for each in self.params if isinstance(each, TyperOption))
        return {spelling: option for option in options for spelling in option.opts}

    @cached_property
    def _recipe_option(self) -> TyperOption | None:
        """The option that a word alone stands for. None if such words have another meaning."""
        arguments = (each for each in self.params if isinstance(each, TyperArgument))
        if all(_follows_separator(argument) for argument in arguments):
            return self._options.get(RECIPE_FLAG)
        return None

    def _option_in(self, word: str) -> tuple[TyperOption | None, bool]:
        """The option in this word that takes a value, and whether the next word is that value."""
        if word.startswith("--"):
            spelling, equals, _ = word.partition("=")
            option = self._options.get(spelling)
            if option and not option.is_flag:
                return option, not equals
        elif _is_option(word):
            for position, letter in enumerate(word[1:], start=2):  # As in -dr.
                option = self._options.get(f"-{letter}")
                if option and not option.is_flag:
                    return option, position == len(word)
        return None, False

    def _written_out(self, words: list[str], path: str) -> list[str]:
        written: list[str] = []
        bare_recipes: list[str] = []
        recipe_has_flag = False
        rest = deque(words)
        while rest and rest[0] != SEPARATOR:
            word = rest.popleft()
            if self._recipe_option and not _is_option(word):
                bare_recipes.append(word)
                written.append(f"{RECIPE_FLAG}={word}")
                continue
            written.append(word)
            option, value_follows = self._option_in(word)
            if option and RECIPE_FLAG in option.opts:
                recipe_has_flag = True
            is_alone = not rest or _is_option(rest[0])
            if word in self.when_alone and is_alone:
                written.append(self.when_alone[word])
            elif value_follows and rest:
                written.append(rest.popleft())  # A value, even if it looks like an option.
        self._refuse_second_recipe(bare_recipes if recipe_has_flag else bare_recipes[1:], path)
        return [*written, *rest]

    def _refuse_second_recipe(self, surplus: list[str], path: str) -> None:
        """Typer would take the last one, and say nothing."""
        if surplus and self._recipe_option and not self._recipe_option.multiple:
            raise UsageError(
                f"{self.name} takes one recipe, and {surplus[0]!r} would be a second",
                f"See '{path} --help'.",
            )

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # The shell is completing a line, which may still be wrong.
            return super().parse_args(ctx, args)
        return super().parse_args(ctx, self._written_out(args, ctx.command_path))

    @override
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        options, *arguments = super().collect_usage_pieces(ctx)
        if not self._recipe_option:
            return [options, *arguments]
        recipe = "[RECIPE]..." if self._recipe_option.multiple else "[RECIPE]"
        return [options, recipe, *arguments]

    @override
    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        if self._recipe_option and not incomplete.startswith("-"):
            return self._recipe_option.shell_complete(ctx, incomplete)
        return super().shell_complete(ctx, incomplete)

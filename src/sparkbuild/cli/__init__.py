"""The command line: options and help only. Each command imports its code when it runs."""

from collections.abc import Iterator
from importlib import import_module
from typing import Annotated

import typer
from typer.models import CommandInfo

from sparkbuild import terminal
from sparkbuild.cli.shared import BARE_VALUES

GROUPS = ("recipes", "images", "servers", "registries", "measuring")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.result(f"sparkbuild {version('sparkbuild')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _commands() -> Iterator[CommandInfo]:
    for group in GROUPS:
        yield from import_module(f"{__name__}.{group}").app.registered_commands


def application(command: str = "") -> typer.Typer:
    """With only that command, if there is one of that name: preparing them all takes time."""
    app = typer.Typer(
        name="sparkbuild",
        help="Build patched vLLM images for the DGX Spark, prove what is inside, and serve them.",
        epilog="Example: sparkbuild build --recipe qwen35-122b",
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    named = (c for c in _commands() if command == (c.name or (c.callback and c.callback.__name__)))
    app.registered_commands = [only] if (only := next(named, None)) else [*_commands()]
    return app


def _with_bare_values(words: list[str]) -> list[str]:
    end = words.index("--") if "--" in words else len(words)
    filled = []
    for word, following in zip(words[:end], [*words[1:], "-"], strict=False):
        filled += (
            [word, BARE_VALUES[word]] if word in BARE_VALUES and following[:1] == "-" else [word]
        )
    return [*filled, *words[end:]]


def run(words: list[str]) -> None:
    application(*words[:1])(_with_bare_values(words), prog_name="sparkbuild")

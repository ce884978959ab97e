"""The flags of `vllm serve`: their names and kinds, and which of them need another."""

import argparse
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from unittest import mock

from sparkbuild.inside.vllm_interface.probing import Rules

# vLLM wraps most types in functions of its own, so we try values. The first accepted one decides.
SAMPLES = {"value": "some text", "json": "{}", "count": "1k", "number": "0.5", "integer": "1"}


def serve_parser(command: Any) -> tuple[argparse.ArgumentParser, dict[str, tuple[type, str]]]:
    """The parser, and the class and field behind each flag, by that flag's help.

    A flag is often named unlike its field, so we put a mark in each field's help and follow it.
    """
    from vllm import platforms
    from vllm.engine import arg_utils
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    fields = {}
    unmarked = arg_utils.get_kwargs

    def marked(cls: type) -> dict[str, dict[str, Any]]:
        arguments: dict[str, dict[str, Any]] = unmarked(cls)
        for name, keywords in arguments.items():
            keywords["help"] = f"{cls.__name__}.{name}"
            fields[keywords["help"]] = (cls, name)
        return arguments

    with (
        mock.patch.object(arg_utils, "get_kwargs", marked),
        mock.patch.object(platforms.current_platform, "device_type", "cuda"),  # It is a choice.
    ):
        parser = command.subparser_init(FlexibleArgumentParser().add_subparsers())
    return parser, fields


def kind_of(action: argparse.Action) -> str:
    if action.nargs is not None:
        return {0: "switch", "?": "optional"}.get(action.nargs, "list")
    if action.choices or not callable(action.type):
        return "value"
    for kind, sample in SAMPLES.items():
        with suppress(Exception):
            action.type(sample)
            return kind
    return "value"


def describe(action: argparse.Action) -> dict[str, object]:
    description: dict[str, object] = {"kind": kind_of(action)}
    aliases = list(action.option_strings)
    aliases.remove(name_of(action))
    if aliases:
        description["aliases"] = aliases
    if action.choices:
        description["choices"] = sorted(map(str, action.choices))
    return description


def name_of(action: argparse.Action) -> str:
    return next(name for name in action.option_strings if name.startswith("--"))


def needed_flags(parser: argparse.ArgumentParser, command: Any, switches: Iterable[str]) -> Rules:
    """Turn on one switch at a time, and hear whether vLLM then asks for another flag."""
    found = {}
    for flag in switches:
        try:
            command.validate(parser.parse_args([f"--{flag}"]))
        except Exception as error:
            if asked := re.search(rf"--{flag} requires --([\w-]+)\.?$", str(error)):
                found[flag] = {"needs": asked[1]}
    return found

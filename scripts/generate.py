"""Write the files that are derived from the code. A test fails when one is out of date.

.venv/bin/python scripts/generate.py
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel
from typer.core import TyperOption

from sparkbuild import DEFAULT_RECIPE, paths
from sparkbuild.cli import application
from sparkbuild.image.plan import make_plan
from sparkbuild.recipe import catalog
from sparkbuild.recipe.loader import load_recipe
from sparkbuild.recipe.model import Settings, json_schema

NOTE = "<!-- Written by scripts/generate.py. Edit the code, not this. -->"
SHIPPED = (
    *("recipes/*.yaml", "recipes/stacks/*.yaml", "recipes/stacks/*.lock"),
    *("patches/*/*.patch", "mods/*/"),
)
TOPICS = {
    "imported": "launching.md#imported-recipes",
    **dict.fromkeys(("vllm", "flashinfer", "cutlass"), "source.md#sources"),
    "pull_requests": "source.md#pull-requests",
    "strategy": "source.md#strategy-source",
    "patches": "patches.md",
    "mods": "building.md#mods",
    "moe_configs": "measuring.md#tiles",
    **dict.fromkeys(("modules", "prebuild"), "modules.md"),
    **dict.fromkeys(("moe", "dense", "attention"), "launching.md#ready-means-correct"),
}


def table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        escaped = [cell.replace("|", "\\|") for cell in cells]
        return f"| {' | '.join(escaped)} |"

    rule = "|---" * len(headings) + "|"
    return "\n".join([line(headings), rule, *map(line, rows)])


def command_section(name: str, command: Any) -> list[str]:
    context = typer.Context(command)
    usage = " ".join([name, *command.collect_usage_pieces(context)])
    example = command.epilog.removeprefix("Example: ")
    parts = [f"## {name}", f"`{usage}`: {command.help}", f"```sh\n{example}\n```"]
    rows = []
    for parameter in command.params:
        record = parameter.get_help_record(context)  # None for a hidden one.
        if isinstance(parameter, TyperOption) and record:
            spelling, meaning = record
            rows.append([f"`{spelling}`", " ".join(meaning.split())])
    if rows:
        parts.append(table(["Option", "Meaning"], rows))
    return parts


def command_reference() -> str:
    commands = {}
    links = defaultdict(list)
    entries: Mapping[str, Any] = typer.main.get_group(application).commands
    for first_word, entry in entries.items():
        # A group, such as export, is shown as its commands.
        for second_word, command in getattr(entry, "commands", {"": entry}).items():
            name = f"{first_word} {second_word}".strip()
            commands[name] = command
            links[entry.rich_help_panel].append(f"[`{name}`](#{name.replace(' ', '-')})")
    index = [[title, " ".join(in_panel)] for title, in_panel in links.items()]
    lead = (
        "Results go to stdout, and progress and errors to stderr."
        " See also the [exit codes](building.md#when-a-build-fails)."
    )
    parts = ["# Commands", NOTE, lead, table(["For", "Commands"], index)]
    for name, command in commands.items():
        parts += command_section(name, command)
    return "\n\n".join(parts) + "\n"


def keys(model: Any, prefix: str = "") -> Iterator[list[str]]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type(BaseModel)):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            key = f"[`{prefix}{name}`]({TOPICS[name]})" if name in TOPICS else f"`{prefix}{name}`"
            default = ""
            if isinstance(field.default, str | int) and field.default != "":
                default = f"`{str(field.default).lower()}`"
            yield [key, default, str(field.description)]


def recipe_reference() -> str:
    lead = "[Recipes and locks](recipes.md) says how these are written and inherited."
    listed = table(["Key", "Default", "Meaning"], keys(Settings))
    return "\n\n".join(["# Recipe keys", NOTE, lead, listed]) + "\n"


def shipped_list() -> str:
    files = (file for pattern in SHIPPED for file in paths.DATA.glob(pattern))
    in_order = sorted(files, key=lambda file: (file.parent, file.stem, file.suffix))
    return "".join(f"{file.relative_to(paths.DATA)}\n" for file in in_order)


def generated() -> dict[Path, str]:
    return {
        catalog.SHIPPED_LIST: shipped_list(),
        paths.DATA / "Dockerfile": make_plan(load_recipe(DEFAULT_RECIPE)).dockerfile,
        paths.DATA / "docs/commands.md": command_reference(),
        paths.DATA / "docs/recipe-keys.md": recipe_reference(),
        paths.DATA / "recipes/schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    os.environ.pop("SPARKBUILD_BOOTSTRAPPED_BASE", None)
    catalog.SHIPPED_LIST.write_text(shipped_list())  # First, as loading a recipe reads it.
    for path, text in generated().items():
        path.write_text(text)

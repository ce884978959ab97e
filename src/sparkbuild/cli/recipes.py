"""The commands for recipes and their locks."""

from typing import Annotated

import typer

from sparkbuild import DEFAULT_RECIPE
from sparkbuild.cli.shared import SPARK, Json, ModsDir, Network, Platform, Recipe, Summary, Trust

app = typer.Typer()

Release = Annotated[
    str | None,
    typer.Option(metavar="VERSION", help="Try this release, or latest, instead of the locked one."),
]


@app.command(epilog="Example: sparkbuild recipes")
def recipes(json: Json = False) -> None:
    """List the shipped recipes, and whether each one's image is built."""
    from sparkbuild.commands.recipes import list_recipes

    list_recipes(json)


@app.command(epilog="Example: sparkbuild check -r my-model.yaml")
def check(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[RECIPE]...", show_default=False)
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option("--recipe", "-r", help="A shipped recipe's name, or a file; may be repeated."),
    ] = None,
    mods_dir: ModsDir = None,
    json: Json = False,
) -> None:
    """Find the mistakes in recipes, offline."""
    from sparkbuild.commands.recipes import check

    check([*(recipe or ()), *(files or ())] or [DEFAULT_RECIPE], json)


@app.command("import", epilog="Example: sparkbuild import their-recipe.yaml > mine.yaml")
def import_(
    file: Annotated[str, typer.Argument(help="Default: standard input.", show_default=False)] = "-",
    mods_dir: ModsDir = None,
    json: Json = False,
) -> None:
    """Print an eugr or sparkrun recipe, or a pasted command, as one of our recipes."""
    from sparkbuild.commands.importing import import_recipe

    import_recipe(file, json)


@app.command(epilog="Example: sparkbuild lock -r my-stack.yaml")
def lock(
    recipe: Recipe = DEFAULT_RECIPE,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Take the newest of everything that is not pinned.")
    ] = False,
    network: Network = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Resolve a recipe's pins, and record every input by hash."""
    from sparkbuild.commands.lock import lock

    lock(recipe, upgrade, network, trust, json)


@app.command(epilog="Example: sparkbuild upgrade -r my-model.yaml --vllm 0.36.0")
def upgrade(
    recipe: Annotated[str, typer.Option("--recipe", "-r", help="Your recipe's file.")],
    vllm: Annotated[str, typer.Option(metavar="VERSION", help="A release, or latest.")],
    flashinfer: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Default: the one that this vLLM pins.")
    ] = None,
    network: Network = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Move a recipe to another vLLM, and say which patches, flags and variables no longer fit."""
    from sparkbuild.commands.upgrade import upgrade

    upgrade(recipe, vllm, flashinfer, network, trust, json)


@app.command(epilog="Example: sparkbuild patches -r qwen35-122b --vllm latest")
def patches(
    recipe: Recipe = DEFAULT_RECIPE,
    platform: Platform = SPARK,
    vllm: Release = None,
    flashinfer: Release = None,
    cutlass: Release = None,
    summary: Summary = None,
    json: Json = False,
) -> None:
    """Say of each patch: applies, already upstream, or conflicts."""
    from sparkbuild.commands.patches import patches

    patches(recipe, platform, vllm, flashinfer, cutlass, summary, json)

"""The commands for recipes and images."""

from pathlib import Path
from typing import Annotated

import typer

from sparkbuild import DEFAULT_RECIPE
from sparkbuild.cli.shared import (
    BARE_VALUES,
    SPARK,
    Base,
    DryRun,
    GpuArch,
    Json,
    ModsDir,
    Network,
    Platform,
    Prebuild,
    PullFrom,
    PullRequests,
    Recipe,
    Ref,
    Summary,
    Trust,
    Verify,
    VllmRepo,
    flags_from,
)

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


@app.command(epilog="Example: sparkbuild render -r qwen35-122b --context build-context")
def render(
    recipe: Recipe = DEFAULT_RECIPE,
    platform: Platform = SPARK,
    base: Base = None,
    context: Annotated[
        Path | None, typer.Option(help="Also write the whole build context to this new folder.")
    ] = None,
    json: Json = False,
) -> None:
    """Print the Dockerfile."""
    from sparkbuild.commands.render import render

    render(recipe, platform, base, context, json)


@app.command(epilog="Example: sparkbuild build --recipe qwen35-122b")
def build(
    recipe: Recipe = DEFAULT_RECIPE,
    platform: Platform = SPARK,
    base: Base = None,
    tag: Annotated[
        list[str] | None,
        typer.Option("--tag", "-t", help="One more name for the image; may be repeated."),
    ] = None,
    vllm_repo: VllmRepo = "",
    vllm_ref: Ref = "",
    flashinfer_ref: Ref = "",
    apply_vllm_pr: PullRequests = None,
    apply_flashinfer_pr: PullRequests = None,
    gpu_arch: GpuArch = "",
    prebuild: Prebuild = False,
    mods_dir: ModsDir = None,
    network: Network = None,
    pull_from: PullFrom = None,
    verify: Verify = True,
    copy_to: Annotated[
        list[str] | None,
        typer.Option(
            "--copy-to", "-c", help="Also send it to these nodes; alone, to the last cluster."
        ),
    ] = None,
    trust: Trust = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Build, verify and tag a recipe's image."""
    from sparkbuild.commands.build import build

    hosts = None if copy_to == [BARE_VALUES["--copy-to"]] else copy_to or []
    build(
        recipe,
        flags_from(locals()),
        platform,
        base,
        tag or [],
        network,
        pull_from,
        verify,
        hosts,
        trust,
        dry_run,
        json,
    )


@app.command(epilog="Example: sparkbuild verify -r qwen35-122b --only gate")
def verify(
    recipe: Annotated[
        str | None, typer.Option("--recipe", "-r", help="A shipped recipe's name, or a file.")
    ] = None,
    platform: Annotated[str | None, typer.Option(help="linux/arm64 or linux/amd64.")] = None,
    base: Base = None,
    image: Annotated[
        str | None, typer.Option(help="Verify this image: by what it carries, or against --recipe.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run only this check; may be repeated.")
    ] = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also run our kernels on this machine's GPU.")
    ] = False,
    json: Json = False,
) -> None:
    """Prove what an image holds. Only --gpu needs a GPU."""
    from sparkbuild.commands.verify import verify

    verify(recipe, platform, base, image, only or [], gpu, json)


@app.command(epilog="Example: sparkbuild prune --cache")
def prune(
    cache: Annotated[
        bool,
        typer.Option(
            "--cache", help="Also remove our build cache, downloads and unused kernel caches."
        ),
    ] = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Remove our old images. Each recipe's last good one stays, and so does any in use."""
    from sparkbuild.commands.prune import prune

    prune(cache, dry_run, json)

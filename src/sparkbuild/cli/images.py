"""The commands for images."""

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
    Trust,
    Verify,
    VllmRepo,
    flags_from,
)

app = typer.Typer()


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

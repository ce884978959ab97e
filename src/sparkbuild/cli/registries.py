"""The commands for images in a registry."""

from typing import Annotated, Literal

import typer

from sparkbuild import DEFAULT_RECIPE
from sparkbuild.cli.shared import (
    SPARK,
    Base,
    DryRun,
    GpuArch,
    Json,
    ModsDir,
    Network,
    Platform,
    Prebuild,
    PullRequests,
    Ref,
    Summary,
    Trust,
    VllmRepo,
    flags_from,
)

app = typer.Typer()


@app.command(
    epilog="Example: sparkbuild publish -r qwen35-122b --to registry.example.com/team/vllm"
)
def publish(
    to: Annotated[str, typer.Option(metavar="REGISTRY/REPO", help="Where to publish.")],
    recipe: Annotated[
        list[str] | None,
        typer.Option("--recipe", "-r", help="A shipped recipe's name, or a file; may be repeated."),
    ] = None,
    platform: Platform = SPARK,
    base: Base = None,
    tag: Annotated[
        list[str] | None,
        typer.Option("--tag", "-t", help="One more readable tag; may be repeated."),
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
    cache: Annotated[
        bool, typer.Option(help="Start a build from the layers that are published there.")
    ] = True,
    summary: Summary = None,
    trust: Trust = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Build and verify what the registry lacks, push it, then move the readable tags."""
    from sparkbuild.commands.publish import publish

    recipes = recipe or [DEFAULT_RECIPE]
    publish(
        recipes,
        flags_from(locals()),
        to,
        platform,
        base,
        tag or [],
        network,
        cache,
        summary,
        trust,
        dry_run,
        json,
    )


@app.command(epilog="Example: sparkbuild published registry.example.com/team/vllm:mine --show sbom")
def published(
    reference: Annotated[str, typer.Argument(metavar="REGISTRY/REPO[:TAG]")],
    show: Annotated[
        Literal["lock", "report", "sbom"] | None, typer.Option(help="Print this document.")
    ] = None,
    json: Json = False,
) -> None:
    """List a repository's images, or show one's provenance, without pulling it."""
    from sparkbuild.commands.published import published

    published(reference, show, json)


@app.command(epilog="Example: sparkbuild rollback registry.example.com/team/vllm:qwen35-122b")
def rollback(
    reference: Annotated[str, typer.Argument(metavar="REGISTRY/REPO:TAG")],
    image: Annotated[
        str | None,
        typer.Argument(metavar="[CONTENT_TAG]", help="Default: the one that it named before."),
    ] = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Move a readable tag back to an earlier published image, without pulling it."""
    from sparkbuild.commands.published import rollback

    rollback(reference, image, dry_run, json)

"""`shell`."""

import shlex
import sys
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from sparkbuild import DEFAULT_RECIPE, terminal
from sparkbuild.cli.options import builds, common
from sparkbuild.errors import UsageError
lazy from sparkbuild import process
lazy from sparkbuild.engine import Engine, Image, connect
lazy from sparkbuild.image import last_built
lazy from sparkbuild.launch import named_image
lazy from sparkbuild.launch.shell import Wishes, plan_shell
lazy from sparkbuild.node import containers, folders

app = Typer()


def _image(
    name: str | None, chosen: str | None, platform: str | None, base: str | None, engine: Engine
) -> tuple[str, Image]:
    if name and chosen:
        raise UsageError("a recipe and --image contradict each other", "Give one of them.")
    if chosen:
        return chosen, named_image.by_name(chosen, engine)
    if name and named_image.names_an_image(name):
        return name, named_image.by_name(name, engine)
    if name is None and (built := last_built.recall()):
        name = built["recipe"]
        platform = platform or built["platform"]
        base = base or built["base"]
        terminal.notice(f"Using {name}, the recipe that was built last.")
    return named_image.of_recipe(name or DEFAULT_RECIPE, platform, base, engine)


@app.command(rich_help_panel="Images", epilog="Example: sparkbuild shell qwen35-122b -- nvcc -V")
def shell(
    command: Annotated[
        tuple[str, ...],
        Argument(
            metavar="-- COMMAND",
            description="Run this in place of bash.",
            autocompletion=common.complete_recipe,
        ),
    ] = (),
    name: Annotated[
        str | None,
        common.recipe_option("A recipe, or an image's name:tag. Default: the recipe built last."),
    ] = None,
    chosen: Annotated[
        str | None, Option("--image", "-t", description="Use this image, and no recipe.")
    ] = None,
    root: Annotated[
        bool, Option("--root", description="Be root, as a mod is, to change the image's files.")
    ] = False,
    gpu: Annotated[bool, Option("--gpu", description="Hand this machine's GPU in.")] = False,
    mounts: Annotated[
        tuple[str, ...],
        Option("--volume", "-v", description="A mount.", metavar="SOURCE:TARGET[:ro]"),
    ] = (),
    env: Annotated[
        tuple[str, ...],
        Option(
            "--env", "-e", description="NAME=value, or NAME to pass on your own.", metavar="NAME"
        ),
    ] = (),
    network: Annotated[
        Literal["default", "host", "none"] | None,
        Option("--network", description="The container's network.", envvar="SPARKBUILD_NETWORK"),
    ] = None,
    platform: builds.OptionalPlatform = None,
    base: builds.Base = None,
    dry_run: common.DryRun = False,
) -> None:
    """Open a shell in a recipe's image, in a container that is removed afterwards."""
    with connect() as engine:
        tag, image = _image(name, chosen, platform, base, engine)
        if image.platform != f"linux/{engine.architecture}":
            terminal.notice(f"{tag} is for {image.platform}, so it runs only under emulation.")
        root = root or engine.is_rootless  # There, root in a container is the user outside it.
        with_init = engine.has_init
    on_a_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    wishes = Wishes(command, mounts, env, network, gpu, root, on_a_terminal)
    run = plan_shell(tag, image.platform, wishes, folders.account(), with_init)
    if dry_run:
        terminal.result(shlex.join(run.argv))
        return
    containers.make_mounted(run.folders, run.files)
    process.become(run.argv)

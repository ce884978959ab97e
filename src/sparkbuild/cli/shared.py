"""Declaring commands, and the options that several have. Each is named as its command takes it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from sparkbuild import DEFAULT_PLATFORM, DEFAULT_RECIPE, MODS_VARIABLE

PATH = click.Path(path_type=Path)


def command(
    example: str, *parameters: click.Parameter
) -> Callable[[Callable[..., None]], click.Command]:
    """The example's second word is the command's name."""
    return click.command(example.split()[1], params=[*parameters], epilog=f"\b\nExample: {example}")


def option(names: str, help: str, **settings: Any) -> click.Option:
    return click.Option(names.split(), help=help, **settings)


def flag(names: str, help: str, **settings: Any) -> click.Option:
    return option(names, help, is_flag=True, **settings)


def complete_recipe(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    from sparkbuild.recipe import catalog

    shipped = [CompletionItem(name) for name in catalog.shipped() if name.startswith(typed)]
    return shipped or [CompletionItem(typed, type="file")]


def recipe_option(name: str, more: str = "", **settings: Any) -> click.Option:
    said = f"A shipped recipe's name, or a file{more}."
    return option(
        f"--recipe -r {name}", said, metavar="RECIPE", shell_complete=complete_recipe, **settings
    )


def _look_for_mods_in(_: click.Context, __: click.Parameter, folders: tuple[str, ...]) -> None:
    if folders:
        os.environ[MODS_VARIABLE] = os.pathsep.join(folders)


RECIPE = recipe_option("name", default=DEFAULT_RECIPE)
RECIPES = recipe_option("recipe_names", "; may be repeated", multiple=True)
JSON = flag("--json as_json", "Print the result as JSON.")
DRY_RUN = flag("--dry-run", "Print what would be done, and do nothing.")
ANY_PLATFORM = option("--platform", "linux/arm64 for a Spark, or linux/amd64.")
PLATFORM = option("--platform", str(ANY_PLATFORM.help), default=DEFAULT_PLATFORM)
BASE = option("--base", "Another Debian 13 image to build on.", metavar="IMAGE")
NETWORK = option(
    "--network network_mode",
    "The network of the build's steps.",
    type=click.Choice(["default", "host", "none"]),
    envvar="SPARKBUILD_NETWORK",
    show_envvar=True,
)
PULL_FROM = option(
    "--pull-from",
    "Take the image from there, if it is published there, and build none.",
    metavar="REGISTRY/REPO",
    envvar="SPARKBUILD_PULL_FROM",
    show_envvar=True,
)
SUMMARY = option("--summary summary_file", "Also append the result here, as Markdown.", type=PATH)
TRUST = flag("--trust trusted", "Agree to all that an imported recipe asks for.")
VERIFY = option(
    "--verify/--no-verify",
    "Unverified, an image does not get the recipe's readable tag.",
    default=True,
)
MODS_DIR = option(
    "--mods-dir",
    f"Also look for mods here. {MODS_VARIABLE} does the same for every command.",
    type=click.Path(exists=True, file_okay=False),
    multiple=True,
    callback=_look_for_mods_in,
    expose_value=False,
)
BUILD_FLAGS = (
    option("--vllm-repo", "Build vLLM from this repository.", metavar="URL"),
    *(
        option(f"--{project}-ref", "Build this branch, tag or commit.", metavar="REF")
        for project in ("vllm", "flashinfer")
    ),
    *(
        option(
            f"--apply-{project}-pr",
            "Apply this pull request; may be repeated.",
            metavar="N",
            multiple=True,
        )
        for project in ("vllm", "flashinfer")
    ),
    option("--gpu-arch", "Compile for this, such as sm_120f.", metavar="ARCH"),
    flag("--prebuild", "Compile the recipe's FlashInfer modules into the image."),
)


def with_flags(given: dict[str, Any]) -> dict[str, Any]:
    """With the values of BUILD_FLAGS gathered into one."""
    from sparkbuild.recipe.flags import Flags

    flags = {name: value for name in Flags.__annotations__ if (value := given.pop(name))}
    # The flags are kept for later commands, which may start in another folder.
    if "vllm_repo" in flags and Path(flags["vllm_repo"]).is_dir():
        flags["vllm_repo"] = str(Path(flags["vllm_repo"]).resolve())
    return given | {"flags": Flags(**flags)}

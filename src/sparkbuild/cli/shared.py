"""Options that several commands have."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sparkbuild import MODS_VARIABLE

if TYPE_CHECKING:
    from sparkbuild.recipe.flags import Flags

SPARK = "linux/arm64"

# These work with no value, which typer cannot express, so `run` supplies one.
BARE_VALUES = {"--copy-to": "+", "-c": "+", "--nccl-debug": "INFO"}

Recipe = Annotated[str, typer.Option("--recipe", "-r", help="A shipped recipe's name, or a file.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print what would be done, and do nothing.")
]
Platform = Annotated[str, typer.Option(help="linux/arm64 for a Spark, or linux/amd64.")]
Base = Annotated[str | None, typer.Option(help="Another Debian 13 image to build on.")]
Network = Annotated[
    Literal["default", "host", "none"] | None,
    typer.Option(envvar="SPARKBUILD_NETWORK", help="The network of the build's steps."),
]
PullFrom = Annotated[
    str | None,
    typer.Option(
        envvar="SPARKBUILD_PULL_FROM",
        metavar="REGISTRY/REPO",
        help="Take the image from there, if it is published there, and build none.",
    ),
]
Summary = Annotated[Path | None, typer.Option(help="Also append the result here, as Markdown.")]
Trust = Annotated[
    bool, typer.Option("--trust", help="Agree to all that an imported recipe asks for.")
]
Verify = Annotated[
    bool, typer.Option(help="Unverified, an image does not get the recipe's readable tag.")
]

VllmRepo = Annotated[str, typer.Option(metavar="URL", help="Build vLLM from this repository.")]
Ref = Annotated[str, typer.Option(metavar="REF", help="Build this branch, tag or commit.")]
PullRequests = Annotated[
    list[str] | None, typer.Option(metavar="N", help="Apply this pull request; may be repeated.")
]
GpuArch = Annotated[str, typer.Option(metavar="ARCH", help="Compile for this, such as sm_120f.")]
Prebuild = Annotated[
    bool, typer.Option("--prebuild", help="Compile the recipe's FlashInfer modules into the image.")
]


def flags_from(given: dict[str, Any]) -> "Flags":
    from sparkbuild.recipe.flags import Flags

    # The flags are kept for later commands, which may start in another folder.
    if (repository := given["vllm_repo"]) and Path(repository).is_dir():
        given = given | {"vllm_repo": str(Path(repository).resolve())}
    return Flags(**{name: given[name] for name in Flags.__annotations__ if given[name]})


def _look_for_mods_in(folders: list[Path] | None) -> None:
    if folders:
        os.environ[MODS_VARIABLE] = os.pathsep.join(map(str, folders))


ModsDir = Annotated[
    list[Path] | None,
    typer.Option(
        exists=True,
        file_okay=False,
        callback=_look_for_mods_in,
        help=f"Also look for mods here. {MODS_VARIABLE} does the same for every command.",
    ),
]

"""Options that several commands have."""

from pathlib import Path
from typing import Annotated, Literal

import typer

SPARK = "linux/arm64"

# These work with no value, which typer cannot express, so `main` supplies one.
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

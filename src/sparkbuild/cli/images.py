"""`images`."""

lazy from dataclasses import asdict

from typer import Typer

from sparkbuild import terminal
from sparkbuild.cli.options import common
lazy from sparkbuild.engine import connect
lazy from sparkbuild.image.listing import Listed, our_images

app = Typer()


def _row(image: Listed) -> list[str]:
    notes = {"verified": image.verified, "in use": image.in_use, "old": image.old}
    return [
        ", ".join(image.names),
        image.content_tag or image.id.removeprefix("sha256:")[:12],
        image.vllm,
        terminal.size(image.bytes),
        image.created[:10],
        ", ".join(note for note, holds in notes.items() if holds),
    ]


@app.command(rich_help_panel="Images", epilog="Example: sparkbuild images")
def images(as_json: common.Json = False) -> None:
    """List the images that sparkbuild has built or pulled, the newest first."""
    with connect() as engine:
        listed = our_images(engine)
    if as_json:
        terminal.result_json({"images": [asdict(image) for image in listed]})
    elif listed:
        terminal.table(["Names", "Image", "vLLM", "Size", "Built", "State"], map(_row, listed))
    else:
        terminal.result("There is no image yet. 'sparkbuild build' makes one.")

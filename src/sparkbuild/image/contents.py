"""What an image must hold. It carries this in a label, so that it can be verified alone."""

from collections.abc import Mapping

from pydantic import ValidationError

from sparkbuild.errors import UsageError
from sparkbuild.recipe.lockfile import Architecture
from sparkbuild.recipe.model import Strict

CONTENTS_LABEL = "sparkbuild.contents"


class Contents(Strict):
    architecture: Architecture
    strategy: str
    patches: list[str]
    kernels: bool
    tuned: bool = False
    forks: list[str] = []  # The projects that are not releases.
    records: dict[str, str]  # The SHA-256 of each file in layout.RECORDS.


def carried(image: str, labels: Mapping[str, str]) -> Contents:
    try:
        return Contents.model_validate_json(labels.get(CONTENTS_LABEL, ""))
    except ValidationError:
        raise UsageError(
            f"{image} does not say what it holds, so this sparkbuild did not build it",
            "Name the recipe to hold it to, with --recipe.",
        ) from None

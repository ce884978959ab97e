"""The recipe that was built last, which `launch` takes when it is given none."""

import json
from pathlib import Path
from typing import TypedDict

from sparkbuild import paths
from sparkbuild.recipe import catalog
from sparkbuild.recipe.loader import Recipe


class Built(TypedDict):
    recipe: str
    platform: str
    base: str | None


def _record() -> Path:
    return paths.state() / "last-built.json"


def remember(recipe: Recipe, platform: str, base: str | None) -> None:
    if not recipe.settings.model:
        return
    file = recipe.files[0].resolve()
    name = recipe.name if catalog.shipped().get(recipe.name) == file else str(file)
    with paths.replacing(_record()) as partial:
        partial.write_text(json.dumps(Built(recipe=name, platform=platform, base=base)))


def recall() -> Built | None:
    built: Built | None = json.loads(_record().read_bytes()) if _record().exists() else None
    return built

"""The two sides of a `diff`. Each is a recipe, with how it serves, or an image."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from sparkbuild import DEFAULT_PLATFORM
from sparkbuild.image import makeup
from sparkbuild.image.makeup import Entry, Makeup, Section
from sparkbuild.launch import named_image
from sparkbuild.launch.arguments import as_map
from sparkbuild.recipe.serve_rules import is_secret
from sparkbuild.recipe.whole import Recipe
lazy from sparkbuild.engine import connect

HIDDEN = "***"


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Entry]]:
    """A map gives the same entries whether it was written as YAML, as JSON or with dots."""
    if fields := as_map(value):
        for key, each in fields.items():
            yield from _flattened(f"{path}.{key}", each)
        return
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    name = path.rpartition(".")[2]
    yield path, Entry(HIDDEN, text) if is_secret(name, text) else Entry(text)


def _serving(recipe: Recipe) -> Section:
    settings = recipe.settings
    serve = settings.serve.model_dump(exclude_defaults=True)
    if settings.model:
        serve["model"] = settings.model
    if not settings.build.prebuild and settings.build.modules:  # Or they are among the inputs.
        serve["modules"] = " ".join(sorted(settings.build.modules))
    section: Section = {}
    for key, value in serve.items():
        section.update(_flattened(key, value))
    return section


def _of_recipe(name: str, platform: str, base: str | None) -> Makeup:
    choice = named_image.choice_of(name, platform, base)
    if not choice.foreign:
        sections = makeup.of_plans(choice.builds).sections
    elif choice.builds:  # Its build section makes nothing but these.
        sections = {"mods": makeup.of_plans(choice.builds).sections["mods"]}
    else:
        sections = {"mods": {}}
    return Makeup(platform, sections | {"serve": _serving(choice.recipe)})


def sides(words: Sequence[str], platform: str | None, base: str | None) -> list[Makeup]:
    """Beside an image, a recipe is taken for that image's platform."""
    found: dict[str, Makeup] = {}
    if images := [word for word in words if named_image.names_an_image(word)]:
        with connect() as engine:
            for name in images:
                found[name] = makeup.of_image(name, named_image.by_name(name, engine), engine)
        platform = platform or found[images[0]].platform
    for name in words:
        if name not in found:
            found[name] = _of_recipe(name, platform or DEFAULT_PLATFORM, base)
    return [found[word] for word in words]

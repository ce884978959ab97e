"""The image that a word stands for: one by that name, or the one that a recipe serves from."""

import os
import re
import shlex
from functools import partial

from sparkbuild.errors import PrerequisiteError
from sparkbuild.image import last_built
from sparkbuild.image.plan import PLATFORMS
from sparkbuild.launch.image_choice import ImageChoice, added_mods, foreign_image
from sparkbuild.launch.options import Options
from sparkbuild.recipe import catalog, optional_packages
from sparkbuild.recipe.loader import load_recipe
from sparkbuild.recipe.model import checked_reference
lazy from sparkbuild.engine import Engine, Image

IMAGE_ID = re.compile(r"[0-9a-f]{12,64}")


def names_an_image(word: str) -> bool:
    """An image goes by name:tag or by its ID. A file of that name is a recipe all the same."""
    if os.path.lexists(word) or word.lower().endswith(catalog.SUFFIXES):
        return False
    return ":" in word or bool(IMAGE_ID.fullmatch(word))


def by_name(name: str, engine: Engine) -> Image:
    image = engine.image(checked_reference(name, "the image"))
    if image is None:
        remedy = f"'sparkbuild images' lists ours. To fetch another, run: docker pull {name}"
        raise PrerequisiteError(f"there is no image {name}", remedy)
    return image


def choice_of(name: str, platform: str, base: str | None = None) -> ImageChoice:
    """As a launch with no options would choose, but a stack will do too."""
    recipe = load_recipe(name, flags=partial(last_built.flags_of, platform=platform))
    return ImageChoice(
        recipe=recipe,
        platform=platform,
        base=base,
        foreign=foreign_image(recipe, Options()),
        mods=added_mods(recipe, Options(), blockers=None),
        needs=optional_packages.needs_of(recipe.settings.serve),
        locked=True,
    )


def _tags(choice: ImageChoice) -> list[str]:
    """The best first. `build` leaves some thin layers to the first launch."""
    tags = []
    for plan in reversed(choice.builds):
        tags += [plan.image, plan.unverified_image]
    return [*tags, choice.foreign] if choice.foreign else tags


def of_recipe(
    name: str, platform: str | None, base: str | None, engine: Engine
) -> tuple[str, Image]:
    """With no platform, the one that needs no emulation is tried first."""
    native = f"linux/{engine.architecture}"
    platforms = [platform] if platform else sorted(PLATFORMS, key=lambda each: each != native)
    for each in platforms:
        choice = choice_of(name, each, base)
        for tag in _tags(choice):
            if image := engine.image(tag):
                return tag, image
    command = ["sparkbuild", "build", "-r", name, "--platform", platforms[0]]
    if base:
        command += ["--base", base]
    if choice.foreign:
        command = ["docker", "pull", choice.foreign]
    raise PrerequisiteError(
        f"there is no image of {name} as it is now", f"Run: {shlex.join(command)}"
    )

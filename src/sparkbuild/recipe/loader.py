"""Loading a recipe whole: its settings, patches, mods and tuned files, or all of its mistakes."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from sparkbuild.errors import LockError, Problem, RecipeError, UsageError
from sparkbuild.inside.patchfile import Patch
from sparkbuild.recipe import catalog
from sparkbuild.recipe.document import Node
from sparkbuild.recipe.inheritance import merge_chain, read_chain
from sparkbuild.recipe.lockfile import Lock, find_lock, nearby_locks, read_lock
from sparkbuild.recipe.model import Pins, Settings
from sparkbuild.recipe.mods import Mod, load_mod
from sparkbuild.recipe.patches import load_patch, unmet_requirement
from sparkbuild.recipe.serving import serving_problems
from sparkbuild.recipe.validation import validate

Item = TypeVar("Item")


@dataclass(frozen=True)
class Recipe:
    given: str  # As the user typed it, for commands that we suggest.
    chain: list[Node]
    tree: Node  # The chain, merged.
    settings: Settings
    patches: list[Patch]
    mods: list[Mod]
    moe_configs: dict[str, bytes]

    @property
    def files(self) -> list[Path]:
        return [document.place.source.path for document in self.chain]

    @property
    def name(self) -> str:
        return self.files[0].stem

    @cached_property
    def locked(self) -> tuple[Path, Lock]:
        return find_lock(self.settings.build.pins, self.files, self.given)

    def folder_of(self, *key: str | int) -> Path:
        """What a path under this key is relative to."""
        return self.tree.nearest(*key).place.source.path.parent

    def pinning_file(self) -> Path:
        """The file that the lock belongs beside: the nearest one that sets a pin."""
        own = catalog.is_shipped(self.files[0])
        chain = [d for d in self.chain if own or not catalog.is_shipped(d.place.source.path)]
        pinning = (d for d in chain if set(d.nearest("build").items) & set(Pins.model_fields))
        return next(pinning, chain[-1]).place.source.path


def _load_moe_config(
    name: str, folder: Path, earlier: list[tuple[str, bytes]]
) -> tuple[str, bytes]:
    path = folder / name
    try:
        tiles = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}", "Correct it.") from None
    if not (isinstance(tiles, dict) and path.match("E=*,N=*,device_name=*.json")):
        remedy = "vLLM looks for a JSON map in a file named E=...,N=...,device_name=....json."
        raise UsageError(f"vLLM would never load {path}", remedy)
    if path.name in dict(earlier):
        raise UsageError(f"two files are named {path.name}", "Remove one.")
    return path.name, json.dumps(tiles, indent=2).encode()


def _load_each(
    tree: Node, key: str, load: Callable[[str, Path, list[Item]], Item], problems: list[Problem]
) -> list[tuple[Node, Item]]:
    loaded: list[tuple[Node, Item]] = []
    for node in tree.nearest("build", key).elements:
        if isinstance(node.value, str):
            try:
                item = load(node.value, node.place.source.path.parent, [i for _, i in loaded])
                loaded.append((node, item))
            except UsageError as error:
                problems.append(node.place.problem(str(error), error.remedy))
            except (OSError, ValueError) as error:
                problems.append(node.place.problem(f"cannot read it: {error}", "Check the path."))
    return loaded


def _load_patches(tree: Node, problems: list[Problem]) -> list[Patch]:
    patches: list[Patch] = []
    for node, patch in _load_each(tree, "patches", load_patch, problems):
        if needed := unmet_requirement(patch, patches):
            suggestion = f"List {needed} before it; this list replaces the inherited one."
            problems.append(node.place.problem(f"{patch.name} requires {needed}", suggestion))
        patches.append(patch)
    return patches


def load_recipe(
    given: str, check_serving: bool = False, bad_mods: list[Problem] | None = None
) -> Recipe:
    """Serving settings never change an image, so only `check_serving` lets them stop a command.

    With `bad_mods`, a mod that cannot be read goes there and is left out.
    """
    problems: list[Problem] = []
    try:
        chain = read_chain(catalog.find(given), problems)
    except RecipeError as error:
        raise RecipeError([*problems, *error.problems]) from None
    tree = merge_chain(chain, problems)
    settings, serve = validate(tree, problems)
    patches = _load_patches(tree, problems)
    mods = _load_each(tree, "mods", load_mod, problems if bad_mods is None else bad_mods)
    moe_configs = dict(c for _, c in _load_each(tree, "moe_configs", _load_moe_config, problems))
    if check_serving:
        # Any lock of this vLLM knows its flags, even one that is stale for another reason.
        version = settings.build.vllm if settings else tree.nearest("build", "vllm").value
        with suppress(LockError):
            locks = map(read_lock, nearby_locks([d.place.source.path for d in chain]))
            if lock := next((lock for lock in locks if lock.pins.vllm == version), None):
                problems += serving_problems(serve, tree, lock.vllm, lock.pins.vllm)
    if problems or settings is None:
        raise RecipeError(problems)
    if settings.model.startswith("."):
        folder = tree.nearest("model").place.source.path.parent / settings.model
        settings = settings.model_copy(update={"model": str(folder.resolve())})
    return Recipe(given, chain, tree, settings, patches, [mod for _, mod in mods], moe_configs)

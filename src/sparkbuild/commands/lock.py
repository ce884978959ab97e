"""`lock`."""

from contextlib import suppress

from sparkbuild import paths, terminal
from sparkbuild.engine import connect
from sparkbuild.errors import LockError, UsageError
from sparkbuild.locking.creating import create_lock, refuse_impossible
from sparkbuild.recipe import catalog, consent
from sparkbuild.recipe.loader import load_recipe
from sparkbuild.recipe.lockfile import Lock, lock_path, nearby_locks, read_lock


def changed_packages(old: Lock | None, new: Lock) -> list[str]:
    before, after = (
        {w.name: w.version for w in lock.wheels["arm64"]} if lock else {} for lock in (old, new)
    )
    names = sorted(name for name in before | after if before.get(name) != after.get(name))
    return [f"{name} {before.get(name, '(none)')} -> {after.get(name, '(none)')}" for name in names]


def lock(name: str, upgrade: bool, network_mode: str | None, trusted: bool, as_json: bool) -> None:
    recipe = load_recipe(name)
    refuse_impossible(recipe.settings.build.pins)
    path, current = lock_path(recipe.pinning_file()), None
    if not upgrade:
        with suppress(LockError):
            path, current = recipe.locked
    changes: list[str] = []
    if current is None:
        if paths.INSTALLED and catalog.is_shipped(path):
            remedy = f"Lock a recipe of your own that says 'extends: {recipe.name}'."
            raise UsageError(f"{path} is part of the installed sparkbuild", remedy)
        consent.require(recipe, serving=False, trusted=trusted)  # Locking runs its vLLM.
        previous = next(map(read_lock, nearby_locks(recipe.files)), None)
        with connect() as engine:
            new = create_lock(recipe, previous, upgrade, engine, network_mode)
        with paths.replacing(path) as partial:
            partial.write_text(new.text())
        changes = changed_packages(previous, new)
    if as_json:
        terminal.result_json({"lock": str(path), "written": current is None, "changes": changes})
    elif current:
        terminal.result(f"{path} is up to date; --upgrade resolves it afresh")
    else:
        terminal.result("\n".join([*changes, f"Wrote {path}"]))

"""Finding a recipe from what the user typed."""

import hashlib
import os
import re
import shlex
import unicodedata
from functools import cache
from pathlib import Path

from sparkbuild import paths
from sparkbuild.errors import UsageError, did_you_mean

SUFFIXES = (".yaml", ".yml")
LONGEST_LABEL = 100
# People save other files in a checkout's folders, so ours are listed. scripts/generate.py does it.
SHIPPED_LIST = Path(__file__).with_name("shipped.txt")


@cache
def _shipped_files() -> list[Path]:
    return [paths.DATA / name for name in SHIPPED_LIST.read_text().splitlines()]


@cache
def shipped() -> dict[str, Path]:
    return {path.stem: path for path in _shipped_files() if path.suffix == ".yaml"}


def shipped_mods() -> set[str]:
    return {path.name for path in _shipped_files() if path.parent.name == "mods"}


def shipped_models() -> dict[str, str]:
    """By the recipe that names each. Reading them whole would take too long for a hint."""
    models = {}
    for name, file in shipped().items():
        if named := re.search(r"(?m)^model: (\S+)", file.read_text()):
            models[name] = named[1]
    return models


def names_a_model(name: str) -> bool:
    """Whether what stands where a recipe goes is a model's folder, or its id on the hub."""
    if name in shipped() or name.lower().endswith(SUFFIXES):
        return False
    if os.path.isdir(name):  # noqa: PTH112 - Path would take "" for the current folder.
        return True
    looks_like_an_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    is_a_file = any(os.path.lexists(name + suffix) for suffix in ("", *SUFFIXES))
    return bool(looks_like_an_id) and not is_a_file


def is_shipped(path: Path) -> bool:
    """Whether this is one of our own recipes, locks, patches or mods."""
    return Path(os.path.realpath(path)) in _shipped_files()


def is_in_our_folders(path: Path) -> bool:
    folders = ("cutlass-patched", "mods", "patches", "recipes")
    return os.path.realpath(path).startswith(tuple(f"{paths.DATA}/{name}/" for name in folders))


def can_be_mounted(name: str) -> bool:
    """A Dockerfile has no dependable quoting for the paths in its mounts."""
    return bool(re.fullmatch(r"[\w./+-]+", name, re.ASCII))


def label_for(name: str, fallback: str) -> str:
    """A name in the letters that a tag or a mount allows.

    Where letters are lost, a hash of the whole name keeps it apart from others.
    """
    name = unicodedata.normalize("NFC", name)  # macOS spells the same name in another way.
    label = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")
    if label and name.isascii() and len(label) <= LONGEST_LABEL:
        return label
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()
    return f"{label[:LONGEST_LABEL] or fallback}-{digest[:8]}"


def find(name: str, extended_by: Path | None = None) -> Path:
    """A path is relative to the extending recipe. A name is one beside it, or a shipped one."""
    folder = extended_by.parent if extended_by else Path()
    beside = [folder / f"{name}{suffix}" for suffix in SUFFIXES]
    if not extended_by and names_a_model(name):
        remedy = f"If it is a model, write a recipe with: sparkbuild new {shlex.quote(name)}"
        raise UsageError(f"there is no recipe {name}", remedy)
    if "/" in name or name.lower().endswith(SUFFIXES):
        if (folder / name).exists():
            return folder / name
        others = [path.name for path in (folder / name).parent.glob("*.y*ml")]
        hint = did_you_mean(Path(name).name, others, "Check the path.")
        raise UsageError(f"there is no file {folder / name}", hint)
    if extended_by:
        for path in beside:
            # A file may extend the shipped recipe of its own name.
            if path.is_file() and not path.samefile(extended_by):
                return path
    known = shipped()
    if name in known:
        return known[name]
    saved_with_ours = [paths.DATA / top / f"{name}.yaml" for top in ("recipes", "recipes/stacks")]
    for path in (*saved_with_ours, folder / name):
        if path.is_file():
            return path
    files = [f"./{path}" for path in beside if path.is_file()]
    hint = f"For the file, write {files[0]}." if files else did_you_mean(name, known)
    raise UsageError(f"there is no recipe named {name}", hint)

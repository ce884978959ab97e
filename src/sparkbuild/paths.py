"""Where sparkbuild's shipped data, cache and state are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparkbuild.node import folders

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "data").is_dir()
# Recipes, patches and mods are at the top of a checkout, and inside the package in a wheel.
DATA = PACKAGE / "data" if INSTALLED else PACKAGE.parents[1]


def cache() -> Path:
    return folders.cache()


def state() -> Path:
    return folders.state()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` only if the block finishes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)

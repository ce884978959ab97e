"""Where sparkbuild's shipped data, cache and state are, and how to write there."""

from pathlib import Path

from sparkbuild.node.folders import cache, state
from sparkbuild.node.storage import replacing, scratch, write

__all__ = ["cache", "replacing", "scratch", "state", "write"]

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "data").is_dir()
# Recipes, patches and mods are at the top of a checkout, and inside the package in a wheel.
DATA = PACKAGE / "data" if INSTALLED else PACKAGE.parents[1]


def is_unused(folder: Path) -> bool:
    """Whether results can go there without mixing with other files."""
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))

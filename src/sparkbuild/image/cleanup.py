"""Choosing and removing what earlier builds left. Nothing of anyone else's is touched."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from graphlib import TopologicalSorter
from pathlib import Path

from sparkbuild import downloads, paths
from sparkbuild.engine import CacheRecord, Engine, Image
from sparkbuild.image import disk
from sparkbuild.image.plan import INPUTS_LABEL, REPOSITORY, is_content_tag, kernel_cache_name
from sparkbuild.image.stages import PACKAGES
from sparkbuild.node.folders import MODULES, REHEARSALS, cached_files
from sparkbuild.node.image_store import SEED_TAG
from sparkbuild.sources import git

# How BuildKit describes the steps in stages.py: by their command, or else by their stage.
OUR_STEP = re.compile(
    r"^mount / from exec .*[ ,]/sparkbuild(/inside/|/native|/cutlass| && python3)"
    r"|^\[(linux/\S+ )?sparkbuild-[\w-]+ "
    r"|^cached mount /(ccache|run/sparkbuild-ledger) .* -m (sparkbuild\.)?inside\."
    rf"|^(pulled from|from local) \S+:{SEED_TAG}@"
)


def stale_tags(images: Iterable[Image], in_use: set[str]) -> list[str]:
    """A readable tag marks a recipe's last good image, and any other tag is the user's."""
    stale: list[str] = []
    for image in images:
        if image.id not in in_use and all(is_content_tag(tag) for tag in image.tags):
            stale += image.tags
    return stale


def children_first(records: list[CacheRecord]) -> list[CacheRecord]:
    children = defaultdict(list)
    for record in records:
        for parent in record.parents:
            children[parent].append(record.id)
    by_id = {record.id: record for record in records}
    sorter = TopologicalSorter({record.id: children[record.id] for record in records})
    return [by_id[record_id] for record_id in sorter.static_order()]


def _image_layers(parents_first: Iterable[CacheRecord]) -> set[str]:
    """The records of an image's wheels or of a seed, and all that lie on those."""
    layers: set[str] = set()
    for record in parents_first:
        is_layer = PACKAGES in record.description or SEED_TAG in record.description
        if is_layer or layers.intersection(record.parents):
            layers.add(record.id)
    return layers


def stale_records(records: list[CacheRecord], everything: bool) -> list[str]:
    """Children first. Unless `everything`, only layers of images that are gone."""
    in_order = children_first(records)
    layers = _image_layers(reversed(in_order))
    stale = []
    for record in in_order:
        if record.in_use or not OUR_STEP.search(record.description):
            continue
        image_is_gone = record.id in layers and not record.in_an_image
        if everything or image_is_gone:
            stale.append(record.id)
    return stale


def _remove(folder: Path) -> int:
    size = sum(file.lstat().st_size for file in folder.rglob("*"))
    shutil.rmtree(folder, ignore_errors=True)
    return size


def remove_cache(engine: Engine, everything: bool) -> int:
    """Return the bytes freed."""
    records = stale_records(engine.build_cache(), everything)
    if records:
        shutil.rmtree(disk.markers(), ignore_errors=True)
    freed = sum(engine.remove_cache_record(record) for record in records)
    if everything:
        freed += _remove(downloads.folder()) + _remove(git.clones())
        freed += _remove(cached_files() / REHEARSALS)
    return freed


def remove_kernel_caches(engine: Engine) -> int:
    """Those of our images that are gone. Return the bytes freed."""
    kept: list[str] = []
    for image in engine.images(INPUTS_LABEL):
        kept += [kernel_cache_name(tag) for tag in image.tags]
    freed = 0
    for cache in (paths.cache() / "kernels", paths.cache() / "files" / MODULES):
        for folder in cache.glob(f"{REPOSITORY}-sm_*"):
            if not folder.name.startswith(tuple(kept)):
                freed += _remove(folder)
    return freed

"""Models on this node, in the Hugging Face cache or in a folder, and whether they are whole."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkbuild.node import folder_files, folders, hub_cache, storage, weights

TOKENIZER = re.compile(r"tok.*\.model|tokenizer\.json|vocab|tekken|piece|\.tiktoken")
NUMBERED_SHARD = re.compile(r"(?P<start>.*\D)\d+(?P<end>-of-(?P<count>\d+)\.\w+)")
CONFIGS = ("config.json", "params.json")
INDEX = "model.safetensors.index.json"


class Wanted(folder_files.FolderPlace):
    revision: str  # If the commit is empty, this node's cache gives the revision's.
    needs: list[str]  # "weights", "tokenizer"
    hashed: bool  # Only comparing copies is worth reading a folder whole.


class Copy(folder_files.FolderContents):
    complete: bool  # Nothing is missing or damaged.
    damaged: dict[str, str]  # What is wrong, by name.
    config: str
    shards: dict[str, int]  # The weights' sizes, by name.


def _place(wanted: Wanted) -> folder_files.FolderPlace:
    repository = wanted["repository"]
    commit = ""
    if repository:
        commit = wanted["commit"] or hub_cache.commit_of(repository, wanted["revision"])
    return {"repository": repository, "commit": commit, "path": wanted["path"]}


def _has_all_shards(names: set[str]) -> bool:
    """By their names, such as model-00001-of-00004.safetensors."""
    for name in names:
        if not name.endswith(weights.SUFFIXES):
            continue
        if shard := NUMBERED_SHARD.fullmatch(name):
            start, end, count = shard.group("start", "end", "count")
            siblings = [other for other in names if other.startswith(start) and other.endswith(end)]
            return len(siblings) >= int(count)
    return True


def _indexed_shards(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
        return set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    return set()


def _has_weights(names: set[str], indexed: set[str]) -> bool:
    if names.isdisjoint(CONFIGS) or not weights.shards(dict.fromkeys(names, 0)):
        return False
    if indexed:
        return indexed <= names
    return _has_all_shards(names)


def has_weights(folder: Path) -> bool:
    """By the files' names alone, which is quick enough for a whole cache."""
    names = {file.name for file in folder.glob("*") if os.access(file, os.F_OK)}
    # Numbered shards say how many there are, and an index can be tens of megabytes.
    is_numbered = any(NUMBERED_SHARD.fullmatch(name) for name in names)
    return _has_weights(names, set() if is_numbered else _indexed_shards(folder))


def _has_what_it_needs(names: set[str], indexed: set[str], needs: list[str]) -> bool:
    if "weights" in needs and not _has_weights(names, indexed):
        return False
    if "tokenizer" in needs and not any(TOKENIZER.search(name) for name in names):
        return False
    return bool(names)


def _read_by_vllm(sizes: dict[str, int], indexed: set[str], needs: list[str]) -> set[str]:
    """Only these must be sound. A clone may have pointers in place of the other formats."""
    read: set[str] = set()
    if "weights" in needs:
        shards = set(weights.shards(sizes))
        # vLLM skips what the index leaves out, unless the index is that of another layout.
        read |= indexed if indexed & shards else shards
        read |= {INDEX, *CONFIGS}
    if "tokenizer" in needs:
        if "tokenizer.json" in sizes:
            read.add("tokenizer.json")
        else:
            read |= {name for name in sizes if TOKENIZER.search(name) and "/" not in name}
        read.add("tokenizer_config.json")
    return read & sizes.keys()


def describe(wanted: Wanted) -> Copy:
    contents = folder_files.describe(_place(wanted), wanted["hashed"])
    folder = Path(contents["folder"])
    sizes = {name: file["size"] for name, file in contents["files"].items()}
    indexed = _indexed_shards(folder)
    damaged = {}
    for name in sorted(_read_by_vllm(sizes, indexed, wanted["needs"])):
        if damage := weights.damage(folder / name):
            damaged[name] = damage
    config = ""
    with suppress(OSError):
        config = (folder / "config.json").read_text("utf-8-sig", "replace")
    return {
        **contents,
        "complete": _has_what_it_needs(set(sizes), indexed, wanted["needs"]) and not damaged,
        "damaged": damaged,
        "config": config,
        "shards": weights.shards(sizes),
    }


def whole_commits(wanted: Wanted) -> list[str]:
    """The repository's snapshots that could serve, the newest first."""
    whole = []
    for commit in hub_cache.commits(wanted["repository"]):
        copy = describe({**wanted, "commit": commit, "hashed": False})
        if copy["complete"]:
            whole.append(commit)
    return whole


class View(TypedDict):
    """What it takes for a container to see a cached model as we do."""

    mounts: dict[str, str]  # Sources, by target.
    other_ref: str  # In the container: the revision's file, if it names another commit.


def make_visible(wanted: Wanted) -> View:
    repository = wanted["repository"]
    revision = wanted["revision"]
    place = _place(wanted)
    commit = place["commit"]
    ref = hub_cache.ref_file(repository, revision)
    if revision != commit and not ref.exists():  # One that is there stays: other tools follow it.
        storage.write(ref, commit)
    snapshot = folder_files.locate(place)
    read = [*folder_files.walk(snapshot), *folder_files.walk(ref)]
    other_ref = ""
    if hub_cache.commit_of(repository, revision) != commit:
        other_ref = str(hub_cache.IN_CONTAINER / ref.relative_to(folders.hub()))
    return {"mounts": hub_cache.mounts_for_links(read), "other_ref": other_ref}


def drop_page_cache(more_folders: list[str]) -> None:
    """CUDA counts cached weight files as used memory. Dropping one's own needs no root."""
    tops = [folders.hub(), folders.cached_files()]
    tops += [Path(folder) for folder in more_folders]
    for top in tops:
        for path in folder_files.walk(top):
            with suppress(OSError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

"""The models that take up this node's disk: listing them, and removing one.

They are in the Hugging Face cache, or they are our copies of a folder on another machine.
"""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypedDict

from sparkbuild.node import NodeError, folders, hub_cache, model_users, models, weights

MODEL_PREFIX = "models--"
COPY_NAME = re.compile(r".*-[0-9a-f]{8}")
# huggingface_hub keeps big files in this folder of the cache, once for all repositories.
SHARED = "blobs"
SHARED_MARKER = ".huggingface-shared-blobs"

Sizes = dict[str, int]  # By each file's path, after following links.


class Stored(TypedDict):
    name: str
    folder: str
    bytes: int
    whole: bool  # It has a configuration and all of its weights.
    used_by: list[str]


class Removal(TypedDict):
    """What removing a model would do, and what stands in its way."""

    folder: str
    freed_bytes: int
    kept_bytes: int  # In files that it only links to.
    used_by: list[str]
    linked_from: list[str]  # Other repositories that would lose files.
    unwritable: list[str]


def _target(link: str, real_folder: Callable[[str], str]) -> str:
    """As `realpath`, which would look at every folder on the way again for each of many links."""
    while True:
        try:
            text = os.readlink(link)  # noqa: PTH115 - a Path for each costs more than the call.
        except OSError:  # It is the file itself.
            return link
        folder, name = os.path.split(os.path.join(link.rpartition("/")[0], text))  # noqa: PTH118
        link = f"{real_folder(folder)}/{name}"


def _sizes(folder: Path) -> Sizes:
    """Each file once, however many snapshots link to it. Unfinished downloads count too."""
    sizes: Sizes = {}
    pending = [os.path.realpath(folder)]
    visited = set(pending)
    real_folder = cache(os.path.realpath)
    while pending:
        entries: list[os.DirEntry[str]] = []
        with suppress(OSError):
            entries = list(os.scandir(pending.pop()))
        for entry in entries:
            with suppress(OSError):  # A link may lead nowhere.
                found = entry.stat()
                if not stat.S_ISDIR(found.st_mode):
                    path = _target(entry.path, real_folder) if entry.is_symlink() else entry.path
                    sizes[path] = found.st_size
                elif (path := os.path.realpath(entry.path)) not in visited:
                    visited.add(path)
                    pending.append(path)
    return sizes


def _repositories() -> list[Path]:
    """Of any kind: a data set's folder can share a file with a model's."""
    return sorted(path for path in folders.hub().glob("*--*") if os.path.isdir(path))  # noqa: PTH112


def _stored_folders() -> dict[str, Path]:
    """By name. Only these can ever be removed, so no name can lead elsewhere."""
    found = {}
    for folder in _repositories():
        if folder.name.startswith(MODEL_PREFIX):
            found[folder.name.removeprefix(MODEL_PREFIX).replace("--", "/", 1)] = folder
    for folder in sorted(folders.cached_files().glob("*/")):
        if COPY_NAME.fullmatch(folder.name):
            files = (file.name for file in folder.glob("*"))
            if any(suffix in name for name in files for suffix in weights.SUFFIXES):
                found.setdefault(folder.name, folder)
    return found


def names() -> list[str]:
    return list(_stored_folders())


def _is_whole(name: str, folder: Path) -> bool:
    if not folder.name.startswith(MODEL_PREFIX):
        return models.has_weights(folder)
    snapshots = (hub_cache.snapshot_folder(name, commit) for commit in hub_cache.commits(name))
    return any(map(models.has_weights, snapshots))


def _users(
    name: str,
    folder: Path,
    files: Collection[str],
    containers: Iterable[model_users.Server],
    processes: Iterable[model_users.Server],
) -> list[str]:
    """A container's own processes would only repeat it."""
    users = [server.name for server in containers if server.reads(name, folder, files)]
    return users or [server.name for server in processes if server.names(name, folder)]


def stored() -> list[Stored]:
    containers = []
    with suppress(NodeError):  # Sizes need no engine. A removal does insist on its answer.
        containers = model_users.in_containers()
    processes = list(model_users.in_processes())
    listed: list[Stored] = []
    for name, folder in _stored_folders().items():
        sizes = _sizes(folder)
        listed.append(
            {
                "name": name,
                "folder": str(folder),
                "bytes": sum(sizes.values()),
                "whole": _is_whole(name, folder),
                "used_by": _users(name, folder, sizes, containers, processes),
            }
        )
    return listed


def _is_being_downloaded(name: str) -> bool:
    """We and huggingface_hub both hold a lock for each file while it arrives."""
    for lock in hub_cache.locks_folder(name).glob("*.lock"):
        with suppress(FileNotFoundError, PermissionError), lock.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def _in_shared_store(files: Iterable[str]) -> set[str]:
    store = folders.hub() / SHARED
    if not (store / SHARED_MARKER).is_file():
        return set()
    prefix = f"{store.resolve()}/"
    return {path for path in files if path.startswith(prefix)}


def _unwritable(folder: Path, shared: Iterable[str]) -> list[str]:
    """The outermost folders that would stop the removal half way, as root's leavings do."""
    parents = {folder.parent, *(Path(path).parent for path in shared)}
    blocked = [str(parent) for parent in parents if not os.access(parent, os.W_OK)]
    pending = [] if folder.is_symlink() else [folder]
    while pending:
        each = pending.pop()
        if not os.access(each, os.R_OK | os.W_OK | os.X_OK):
            blocked.append(str(each))
            continue
        entries = list(os.scandir(each))
        pending += [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return sorted(blocked)


def _examine(name: str, folder: Path) -> tuple[Removal, set[str]]:
    """Also the files in the shared store that only this model has."""
    sizes = _sizes(folder)
    inside = f"{folder.parent.resolve() / folder.name}/"  # If it is a link, no file is in there.
    own = {path for path in sizes if path.startswith(inside)}
    shared = _in_shared_store(sizes)
    linked_from = []
    for other in _repositories():
        if other != folder:
            its_files = _sizes(other)
            shared.difference_update(its_files)
            if not own.isdisjoint(its_files):
                linked_from.append(other.name)

    used_by = _users(name, folder, sizes, model_users.in_containers(), model_users.in_processes())
    if _is_being_downloaded(name):
        used_by.append("a download")
    freed = sum(sizes[path] for path in own | shared)
    removal: Removal = {
        "folder": str(folder),
        "freed_bytes": freed,
        "kept_bytes": sum(sizes.values()) - freed,
        "used_by": used_by,
        "linked_from": linked_from,
        "unwritable": _unwritable(folder, shared),
    }
    return removal, shared


def plan_removal(name: str) -> Removal | None:
    """None if this node does not have the model."""
    folder = _stored_folders().get(name)
    if folder is None:
        return None
    removal, _ = _examine(name, folder)
    return removal


def _remove_shared(blob: Path) -> None:
    """Under huggingface_hub's lock, unless a download has linked to it since we looked."""
    references = blob.with_name(f"{blob.name}.refs")
    lock = os.open(blob.with_name(f"{blob.name}.lock"), os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        links = references.read_text().splitlines() if references.exists() else []
        if all((folders.hub() / link).resolve() != blob for link in links):
            blob.unlink(missing_ok=True)
            references.unlink(missing_ok=True)
    finally:
        os.close(lock)


def remove(name: str) -> None:
    """It looks again, because a server may have started since `plan_removal`."""
    folder = _stored_folders().get(name)
    if folder is None:
        return
    removal, shared = _examine(name, folder)
    if removal["used_by"] or removal["linked_from"]:
        raise NodeError(f"{name} has just come into use", "Run 'sparkbuild models' to see by what.")
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)  # It follows no link.
    for blob in shared:
        _remove_shared(Path(blob))

"""The files of a folder on this node: listing, sending and receiving them.

A folder is a plain one, or a snapshot in the Hugging Face cache, whose files are links to blobs.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, TypedDict

from sparkbuild.node import NodeError, agent, folders, hub_cache

SHA256 = re.compile(r"[0-9a-f]{64}")
MOST_FILES = 100_000
CHUNK = 4 << 20


class FolderPlace(TypedDict):
    """Where a node keeps a folder."""

    repository: str  # Empty for a plain file or folder.
    commit: str  # The repository's snapshot.
    path: str  # The user's own, or a name among this node's cached files.


class FileEntry(TypedDict):
    size: int
    sha256: str
    blob: str  # Its name in a repository's blobs folder.
    source: str  # Where its bytes are, after following links.


Files = dict[str, FileEntry]  # By their paths inside the folder.


class FolderContents(TypedDict):
    """What a node has in a place."""

    folder: str
    commit: str
    files: Files


def cached_place(path: str) -> FolderPlace:
    return {"repository": "", "commit": "", "path": path}


def locate(place: FolderPlace) -> Path:
    if place["repository"]:
        return hub_cache.snapshot_folder(place["repository"], place["commit"] or "none")
    return folders.cached_files() / place["path"]  # An absolute path stays itself.


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - this one does not raise in a folder that is root's


def walk(top: Path) -> Iterator[Path]:
    if _is_file(top):
        yield top
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in subfolders if name not in (".git", ".cache")]
        for name in names:
            path = Path(folder, name)
            if not name.endswith(".incomplete") and _is_file(path):
                yield path


def _hash_record(path: Path) -> Path:
    """Any change to the file gives it another record."""
    stat = path.stat()
    return folders.cache() / "hashes" / f"{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"


def _remember_hash(path: Path, sha256: str) -> None:
    if path.stat().st_size > CHUNK:
        record = _hash_record(path)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(sha256)


def _sha256(path: Path) -> str:
    with suppress(OSError):
        remembered = _hash_record(path).read_text()
        if SHA256.fullmatch(remembered):
            return remembered
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    _remember_hash(path, sha256)
    return sha256


def _entry(path: Path, place: FolderPlace, hashed: bool) -> FileEntry:
    blob = ""
    if place["repository"] and path.is_symlink():
        blob = path.readlink().name
    sha256 = ""
    if SHA256.fullmatch(blob):  # The hub names big files by their hash.
        sha256 = blob
    elif hashed and os.access(path, os.R_OK):
        sha256 = _sha256(path)
    source = str(path.resolve())
    return {"size": path.stat().st_size, "sha256": sha256, "blob": blob or sha256, "source": source}


def describe(place: FolderPlace, hashed: bool) -> FolderContents:
    """Hashing reads the folder whole, which is worth it only for comparing copies."""
    top = locate(place)
    folder = top.parent if _is_file(top) else top
    files: Files = {}
    for path in walk(top):
        files[str(path.relative_to(folder))] = _entry(path, place, hashed)
        if len(files) > MOST_FILES:
            message = f"{top} holds over {MOST_FILES:,} files"
            raise NodeError(message, "Name the model's own folder.")
    return {"folder": str(folder), "commit": place["commit"], "files": files}


def _destination(place: FolderPlace, name: str, file: FileEntry) -> Path:
    if place["repository"]:
        return hub_cache.blobs_folder(place["repository"]) / file["blob"]
    return locate(place) / name


def _has_content(path: Path, file: FileEntry) -> bool:
    if path.stat().st_size != file["size"]:
        return False
    return path.name == file["sha256"] or _sha256(path) == file["sha256"]


def lacking(place: FolderPlace, files: Files) -> list[str]:
    """The files to be sent. Another revision may have brought some of them already."""
    # Two names for one blob need it only once.
    by_destination = {_destination(place, name, file): name for name, file in files.items()}
    names = []
    for path, name in by_destination.items():
        if path.is_file():
            if _has_content(path, files[name]):
                continue
            if place["repository"]:  # The cache is the user's, and this may be an edit.
                message = f"{path} differs from the {name} that was to be copied there"
                raise NodeError(message, "If you do not need it, delete it, and launch again.")
        names.append(name)
    return names


def _partial(target: Path) -> Path:
    return target.with_name(f"{target.name}.{os.getpid()}.incomplete")


def _bytes_held(target: Path, size: int) -> int:
    with suppress(OSError):
        return _partial(target).stat().st_size
    return size if _is_file(target) else 0


def bytes_to_arrive(place: FolderPlace, files: Files) -> int:
    """By their names alone. What has arrived of a copy that is under way does not count."""
    sizes = {_destination(place, name, file): file["size"] for name, file in files.items()}
    return sum(size - _bytes_held(target, size) for target, size in sizes.items())


def as_stored(place: FolderPlace, files: Files) -> Files:
    """The same files, with where this node keeps them. The folder need not show them yet."""
    return {
        name: {**file, "source": str(_destination(place, name, file))}
        for name, file in files.items()
    }


def write(files: Files, send: Callable[[bytes], None]) -> None:
    """The files' bytes, one after another: the receiver has the same list."""
    for file in files.values():
        with Path(file["source"]).open("rb") as source:
            if os.fstat(source.fileno()).st_size != file["size"]:
                raise NodeError(f"{file['source']} changed during the copy", "Try again.")
            while chunk := source.read(CHUNK):
                send(chunk)


def _read_file(stream: IO[bytes], target: Path, name: str, file: FileEntry) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(target)
    digest = hashlib.sha256()
    left = file["size"]
    with agent.finally_(lambda: partial.unlink(missing_ok=True)):
        with partial.open("wb") as out:
            while left:
                chunk = stream.read(min(CHUNK, left))
                if not chunk:
                    break
                digest.update(chunk)
                left -= out.write(chunk)
        if left:
            raise NodeError(f"the copy of {name} was cut short", "Check the link and try again.")
        if digest.hexdigest() != file["sha256"]:
            remedy = f"If it happens again, the sender's {file['source']} is damaged: delete it."
            raise NodeError(f"{name} arrived with the wrong hash", remedy)
        partial.replace(target)
    if target.name != file["sha256"]:
        _remember_hash(target, file["sha256"])


def read(stream: IO[bytes], place: FolderPlace, files: Files) -> None:
    if not place["repository"]:  # Among the user's own files may be a private key.
        folders.cached_files().mkdir(parents=True, exist_ok=True)
        folders.cached_files().chmod(0o700)
    for name, file in files.items():
        _read_file(stream, _destination(place, name, file), name, file)


def _link_blobs(place: FolderPlace, files: Files) -> None:
    snapshot = locate(place)
    for name, file in files.items():
        link = snapshot / name
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # It may lead nowhere.
            # Either folder may be a link to another disk.
            blob = _destination(place, name, file).resolve()
            link.symlink_to(os.path.relpath(blob, link.parent.resolve()))


def _remove_other_files(place: FolderPlace, files: Files) -> None:
    top = locate(place)
    for path in list(walk(top)):
        if str(path.relative_to(top)) not in files:
            path.unlink()


def finish(place: FolderPlace, files: Files) -> FolderContents:
    """Once all of `files` have arrived, make the folder show them."""
    if place["repository"]:
        _link_blobs(place, files)
    else:  # The folder is ours alone, so what the original has lost can go.
        _remove_other_files(place, files)
    return describe(place, hashed=True)

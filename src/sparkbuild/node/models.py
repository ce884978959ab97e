"""Models on this node, in the Hugging Face cache or in a folder, and copying their files."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, TypedDict

from sparkbuild.node import NodeError, agent, folders, storage

SHA256 = re.compile(r"[0-9a-f]{64}")
WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
TOKENIZER = re.compile(r"tok.*\.model|tokenizer\.json|vocab|tekken|piece|\.tiktoken")
MOST_FILES = 100_000
CHUNK = 4 << 20


class Wanted(TypedDict):
    repository: str  # Empty for a file or folder of the user's.
    revision: str
    path: str  # The user's own, or the name of our copy in this node's cache.
    needs: list[str]  # "weights", "tokenizer"
    hashed: bool  # Only comparing copies is worth reading a folder whole.


class File(TypedDict):
    size: int
    sha256: str
    blob: str  # Its name in a repository's blobs folder.
    source: str  # Where its bytes are, after following links.


class Copy(TypedDict):
    folder: str
    commit: str
    complete: bool
    files: dict[str, File]
    config: str
    weight_bytes: int


def repository_folder(repository: str) -> Path:
    return folders.hub() / f"models--{repository.replace('/', '--')}"


def _locate(wanted: Wanted) -> tuple[Path, str]:
    if not wanted["repository"]:
        return folders.cache() / "files" / wanted["path"], ""  # An absolute path stays itself.
    repository, commit = repository_folder(wanted["repository"]), wanted["revision"]
    if not re.fullmatch("[0-9a-f]{40}", commit):
        ref = repository / "refs" / commit
        commit = ref.read_text().strip() if ref.is_file() else ""
    return repository / "snapshots" / (commit or "none"), commit


def _walk(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in subfolders if name not in (".git", ".cache")]
        paths = (Path(folder, name) for name in names if not name.endswith(".incomplete"))
        yield from filter(Path.is_file, paths)


def _hash_record(path: Path) -> Path:
    stat = path.stat()
    return folders.cache() / "hashes" / f"{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"


def _remember_hash(path: Path, sha256: str) -> None:
    if path.stat().st_size > CHUNK:
        (record := _hash_record(path)).parent.mkdir(parents=True, exist_ok=True)
        record.write_text(sha256)


def _sha256(path: Path) -> str:
    with suppress(OSError):
        if SHA256.fullmatch(known := _hash_record(path).read_text()):
            return known
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    _remember_hash(path, sha256)
    return sha256


def _file(path: Path, wanted: Wanted) -> File:
    blob = path.readlink().name if wanted["repository"] and path.is_symlink() else ""
    # The hub names big files by their hash.
    sha256 = blob if SHA256.fullmatch(blob) else _sha256(path) if wanted["hashed"] else ""
    source = str(path.resolve())
    return {"size": path.stat().st_size, "sha256": sha256, "blob": blob or sha256, "source": source}


def weight_bytes(sizes: dict[str, int]) -> int:
    """Some repositories hold the weights twice, in two formats or two layouts."""
    for suffix in WEIGHTS:
        top = {
            name: size for name, size in sizes.items() if name.endswith(suffix) and "/" not in name
        }
        consolidated = sum(size for name, size in top.items() if name.startswith("consolidated"))
        if top:
            return sum(top.values()) - consolidated or consolidated
    return 0


def _has_all_shards(names: set[str]) -> bool:
    weights = (name for name in names if name.endswith(WEIGHTS))
    for name in weights:
        if shard := re.fullmatch(r"(.*\D)\d+(-of-(\d+)\.\w+)", name):
            siblings = (n for n in names if n.startswith(shard[1]) and n.endswith(shard[2]))
            return sum(1 for _ in siblings) >= int(shard[3])
    return True


def _is_complete(folder: Path, names: set[str], needs: list[str], weights: int) -> bool:
    if "weights" in needs:
        listed = set()
        with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
            index = json.loads((folder / "model.safetensors.index.json").read_bytes())
            listed = set(index["weight_map"].values())
        whole = listed <= names if listed else _has_all_shards(names)
        if not (weights and whole and {"config.json", "params.json"} & names):
            return False
    return bool(names) and ("tokenizer" not in needs or any(map(TOKENIZER.search, names)))


def describe(wanted: Wanted) -> Copy:
    top, commit = _locate(wanted)
    folder = top.parent if top.is_file() else top
    files: dict[str, File] = {}
    for path in _walk(top):
        files[str(path.relative_to(folder))] = _file(path, wanted)
        if len(files) > MOST_FILES:
            raise NodeError(
                f"{top} holds over {MOST_FILES:,} files", "Name the model's own folder."
            )
    weights = weight_bytes({name: file["size"] for name, file in files.items()})
    config = folder / "config.json"
    return {
        "folder": str(folder),
        "commit": commit,
        "complete": _is_complete(folder, set(files), wanted["needs"], weights),
        "files": files,
        "config": config.read_text("utf-8-sig", "replace") if "config.json" in files else "",
        "weight_bytes": weights,
    }


def _destination(wanted: Wanted, name: str, file: File) -> Path:
    if wanted["repository"]:
        return repository_folder(wanted["repository"]) / "blobs" / file["blob"]
    return _locate(wanted)[0] / name


def lacking(wanted: Wanted, files: dict[str, File]) -> list[str]:
    """The files to be sent. Another revision may have brought some of them already."""

    def present(name: str) -> bool:
        path, file = _destination(wanted, name, files[name]), files[name]
        if not path.is_file() or path.stat().st_size != file["size"]:
            return False
        return path.name == file["sha256"] or _sha256(path) == file["sha256"]

    by_place = {_destination(wanted, name, file): name for name, file in files.items()}
    return [name for name in by_place.values() if not present(name)]


def write(files: dict[str, File], send: Callable[[bytes], None]) -> None:
    """The files' bytes, one after another: the receiver has the same list."""
    for file in files.values():
        with Path(file["source"]).open("rb") as source:
            if os.fstat(source.fileno()).st_size != file["size"]:
                raise NodeError(f"{file['source']} changed during the copy", "Try again.")
            while chunk := source.read(CHUNK):
                send(chunk)


def _read_file(stream: IO[bytes], target: Path, name: str, file: File) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}.incomplete")
    digest, left = hashlib.sha256(), file["size"]
    with agent.finally_(lambda: partial.unlink(missing_ok=True)):
        with partial.open("wb") as out:
            while left and (chunk := stream.read(min(CHUNK, left))):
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


def read(stream: IO[bytes], wanted: Wanted, files: dict[str, File]) -> None:
    if not wanted["repository"]:  # Among the user's own files may be a private key.
        (folders.cache() / "files").mkdir(parents=True, exist_ok=True)
        (folders.cache() / "files").chmod(0o700)
    for name, file in files.items():
        _read_file(stream, _destination(wanted, name, file), name, file)


def set_revision(wanted: Wanted, commit: str) -> None:
    if wanted["revision"] != commit:
        ref = repository_folder(wanted["repository"]) / "refs" / wanted["revision"]
        storage.write(ref, commit)


def finish(wanted: Wanted, commit: str, files: dict[str, File]) -> Copy:
    """Give the files that have arrived their names."""
    if not wanted["repository"]:
        top = _locate(wanted)[0]  # Ours alone, so what the original has lost can go.
        for path in [*_walk(top)]:
            if str(path.relative_to(top)) not in files:
                path.unlink()
        return describe(wanted)
    snapshot = repository_folder(wanted["repository"]) / "snapshots" / commit
    for name, file in files.items():
        (link := snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        blob = _destination(wanted, name, file)
        if link.resolve() != blob.resolve():
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
    set_revision(wanted, commit)
    return describe(wanted)


def drop_page_cache(more_folders: list[str]) -> None:
    """CUDA counts cached weight files as used memory. Dropping one's own needs no root."""
    for top in (folders.hub(), folders.cache() / "files", *map(Path, more_folders)):
        for path in _walk(top):
            with suppress(OSError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

"""Asking the Hugging Face hub about a model, and downloading it into the standard cache."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import huggingface_hub
from huggingface_hub import RepoFile, errors
from huggingface_hub.utils import disable_progress_bars

from sparkbuild import terminal
from sparkbuild.errors import HostError, PrerequisiteError
from sparkbuild.launch import hub_blobs
from sparkbuild.launch.assets import Asset, ownership_repair
from sparkbuild.launch.overlap import Stopped
from sparkbuild.launch.shape import Model
from sparkbuild.node import folder_files, folders, hub_cache, storage, weights
from sparkbuild.node.folder_files import Files, FolderPlace
from sparkbuild.progress import Job

PARALLEL_FILES = 8
TIMEOUT_SECONDS = 30
SECONDS_BETWEEN_LOOKS = 0.25
USUAL_HEADER = 256 << 10  # Bytes of a shard. A longer one takes a second request.
OTHER_RUNTIMES = re.compile(
    r"^(original|metal|onnx|openvino|coreml)/|\.(onnx|h5|msgpack|ot|tflite)$"
)
OLDER_FORMATS = re.compile(r"^(pytorch_model|training_args|consolidated).*\.(bin|pth?)$|\.gguf$")


@dataclass(frozen=True)
class Listing:
    asset: Asset
    token: str | None
    commit: str
    files: list[RepoFile]
    config: str

    @property
    def model(self) -> Model:
        return Model.read(self.config, _shards(self.files), "the hub")

    @property
    def missing_bytes(self) -> int:
        held = sum(hub_blobs.bytes_held(self.asset.source, file) for file in self.files)
        return self.total_bytes - held

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def place(self) -> FolderPlace:
        return {"repository": self.asset.source, "commit": self.commit, "path": ""}

    @staticmethod
    def entries(files: Iterable[RepoFile]) -> Files:
        """As a node would list them. The hub gives the SHA-256 only of big files."""
        entries: Files = {}
        for file in files:
            blob = hub_blobs.blob_name(file)
            sha256 = blob if folder_files.SHA256.fullmatch(blob) else ""
            entries[file.path] = {"size": file.size, "sha256": sha256, "blob": blob, "source": ""}
        return entries


def _shards(files: list[RepoFile]) -> dict[str, int]:
    return weights.shards({file.path: file.size for file in files})


def _credential(token: str | None) -> str | bool:
    """Given None, huggingface_hub would open the token's file itself, and fail if it is root's."""
    return token or False


def _login_advice(token: str | None) -> str:
    if token:
        return "Check that your token may read it."
    file = folders.hub_token_file()
    if file.exists() and not os.access(file, os.R_OK):
        return f"You may not read your token's file. {ownership_repair([str(file)])}"
    return "Set HF_TOKEN, or run 'hf auth login'."


def _status(error: Exception) -> int:
    """0 if the hub gave no answer."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", 0)


@contextmanager
def _explained(asset: Asset, token: str | None) -> Iterator[None]:
    name = asset.source
    login = _login_advice(token)
    try:
        yield
    except errors.GatedRepoError:
        remedy = f"Accept its licence on its page. {login}"
        raise PrerequisiteError(f"{name} is gated", remedy) from None
    except errors.RevisionNotFoundError:
        raise PrerequisiteError(f"{name} has no revision {asset.revision}", "Check it.") from None
    except errors.OfflineModeIsEnabled:
        message = f"{name} is not wholly in the cache, and we are offline"
        remedy = "Unset HF_HUB_OFFLINE to download it, or name a folder as the model."
        raise PrerequisiteError(message, remedy) from None
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError, errors.FileMetadataError) as error:
        status = _status(error)
        if status in (401, 403, 404):
            message = f"the hub has no {name}, or will not show it to you (HTTP {status})"
            raise PrerequisiteError(message, f"Check the name. {login}") from None
        # Not the error's text, which may hold a signed URL.
        cause = f"HTTP {status}" if status else type(error).__name__
        remedy = "Check the network and HF_ENDPOINT, and try again: the download will resume."
        raise HostError(f"cannot get {name} from the hub: {cause}", remedy) from None
    except errors.HFValidationError:
        raise PrerequisiteError(f"{name} is not a repository's name", "Write org/name.") from None


def _needed(files: list[RepoFile], asset: Asset) -> list[RepoFile]:
    files = [file for file in files if not OTHER_RUNTIMES.search(file.path)]
    if "weights" not in asset.needs:
        return [file for file in files if not file.path.endswith(weights.SUFFIXES)]
    if any(file.path.endswith(".safetensors") for file in files):
        return [file for file in files if not OLDER_FORMATS.search(file.path)]
    return files


def _read(repository: str, commit: str, path: str, token: str | None, most: int = 0) -> bytes:
    """Into memory: looking a model up must not write to the cache. `most` bytes, or all."""
    url = huggingface_hub.hf_hub_url(repository, path, revision=commit)
    headers = dict(hub_blobs.authorization(token))
    if most:
        headers["Range"] = f"bytes=0-{most - 1}"
    content = bytearray()
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
    ) as response:
        huggingface_hub.hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            content += chunk
            if 0 < most <= len(content):  # A mirror may ignore the range.
                return bytes(content[:most])
    return bytes(content)


def read(listing: Listing, path: str, most: int = 0) -> bytes:
    with _explained(listing.asset, listing.token):
        return _read(listing.asset.source, listing.commit, path, listing.token, most)


def read_header(listing: Listing, path: str) -> bytes:
    """A safetensors file without its tensors."""
    start = read(listing, path, USUAL_HEADER)
    end = weights.LENGTH_BYTES + weights.header_length(start)
    return start[:end] if end <= len(start) else read(listing, path, end)


def commit_of(asset: Asset, token: str | None) -> str:
    huggingface_hub.logging.set_verbosity_error()
    api = huggingface_hub.HfApi(token=_credential(token))
    with _explained(asset, token):
        found = api.model_info(asset.source, revision=asset.revision, timeout=TIMEOUT_SECONDS)
    return str(found.sha)


def look_up(asset: Asset, token: str | None) -> Listing:
    """This also proves that the token may read the weights."""
    disable_progress_bars()
    name = asset.source
    commit = commit_of(asset, token)
    api = huggingface_hub.HfApi(token=_credential(token))
    with _explained(asset, token):
        tree = api.list_repo_tree(name, revision=commit, recursive=True)
        files = _needed([entry for entry in tree if isinstance(entry, RepoFile)], asset)
        if "weights" in asset.needs and not _shards(files):
            raise PrerequisiteError(f"{name} holds no weights", "Check the model's name.")
        # A gated repository lists its files to anyone, and refuses only the files themselves.
        biggest = max(files, key=lambda file: file.size)
        url = huggingface_hub.hf_hub_url(name, biggest.path, revision=commit)
        huggingface_hub.get_hf_file_metadata(url, token=_credential(token))
        config = ""
        if any(file.path == "config.json" for file in files):
            config = _read(name, commit, "config.json", token).decode("utf-8-sig", "replace")
    return Listing(asset, token, commit, files, config)


def _fetch(listing: Listing, file: RepoFile, stopping: threading.Event) -> None:
    repository = listing.asset.source
    if stopping.is_set():
        raise Stopped
    with _explained(listing.asset, listing.token):
        if hub_blobs.can_resume(file):
            hub_blobs.download(repository, listing.commit, file, listing.token, stopping)
        huggingface_hub.hf_hub_download(
            repository, file.path, revision=listing.commit, token=_credential(listing.token)
        )


def _in_background(
    listing: Listing, files: list[RepoFile], stopping: threading.Event
) -> list[Future[RepoFile]]:
    """On daemon threads: an executor's would hold up Ctrl-C while they waited for the hub."""
    turns = threading.Semaphore(PARALLEL_FILES)

    def work(file: RepoFile, future: Future[RepoFile]) -> None:
        with turns:
            try:
                _fetch(listing, file, stopping)
                future.set_result(file)
            except BaseException as error:
                future.set_exception(error)

    futures: list[Future[RepoFile]] = [Future() for _ in files]
    for file, future in zip(files, futures, strict=True):
        threading.Thread(target=work, args=(file, future), daemon=True).start()
    return futures


def _fetch_all(listing: Listing, stopping: threading.Event) -> Iterator[list[RepoFile]]:
    """Yield the files that have just arrived, which may be none, a few times a second."""
    shards = [file for file in listing.files if file.path.endswith(weights.SUFFIXES)]
    others = [file for file in listing.files if file not in shards]
    for files in (others, shards):  # Weights last, so that a copy which has them has everything.
        pending = set(_in_background(listing, files, stopping))
        while pending:
            done, pending = wait(pending, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
            if stopping.is_set():
                raise Stopped
            yield [future.result() for future in done]


def _show(listing: Listing, job: Job) -> None:
    total = listing.total_bytes
    held = total - listing.missing_bytes
    job.measure(held, total)
    rate = f", {job.pace / 1e6:.1f} MB/s" if job.pace else ""
    job.doing = f"{terminal.size(held)} of {terminal.size(total)}{rate}"


def download(
    listing: Listing, on_arrival: Callable[[Files], object], stopping: threading.Event
) -> None:
    """Once `stopping` is set, it keeps what it has and raises `Stopped`.

    After a failure, set `stopping` to end the other files' downloads.
    """
    asset = listing.asset
    with terminal.job(f"Downloading {asset.source}") as job:
        _show(listing, job)
        for arrived in _fetch_all(listing, stopping):
            _show(listing, job)
            if arrived:
                on_arrival(listing.entries(arrived))
    if asset.revision != listing.commit:
        storage.write(hub_cache.ref_file(asset.source, asset.revision), listing.commit)

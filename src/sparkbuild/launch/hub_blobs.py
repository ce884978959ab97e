"""Downloading one big file into the Hugging Face cache's blobs, from where it last stopped.

huggingface_hub starts an interrupted file again, and one file can be 50 GB. Once a blob is in the
cache, `hf_hub_download` takes it as it is, and only links it into the snapshot.
"""

import hashlib
import os
import re
import threading
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path

import httpx2
from filelock import FileLock
from huggingface_hub import RepoFile, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError

from sparkbuild.errors import HostError
from sparkbuild.launch.overlap import Stopped
from sparkbuild.node import hub_cache

BIGGEST_FILE = 50 * 10**9  # The hub serves no bigger one over plain HTTP.
TIMEOUT_SECONDS = 10
RETRIES = 5  # In a row, with nothing gained.
LONGEST_BACKOFF_SECONDS = 8
BUSY = (408, 429)
BROKEN_CONNECTION = (
    httpx2.ConnectError,
    httpx2.ReadError,
    httpx2.RemoteProtocolError,
    httpx2.TimeoutException,
)
# The RateLimit header, when no requests remain: "resolvers";r=0;t=55
RATE_LIMIT_REACHED = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")


def authorization(token: str | None) -> dict[str, str]:
    """httpx2 leaves this header out when it follows a redirect to another host."""
    return {"Authorization": f"Bearer {token}"} if token else {}


def blob_name(file: RepoFile) -> str:
    return file.lfs.sha256 if file.lfs else file.blob_id


def _blob(repository: str, file: RepoFile) -> Path:
    return hub_cache.blobs_folder(repository) / blob_name(file)


def _partial(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.incomplete")


def bytes_held(repository: str, file: RepoFile) -> int:
    blob = _blob(repository, file)
    for path in (blob, _partial(blob), blob):  # It may be renamed between the two.
        with suppress(FileNotFoundError):
            return path.stat().st_size
    return 0


def _timeout() -> int:
    """By huggingface_hub's variable, so that one setting covers all of a model's files."""
    return int(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", 0)) or TIMEOUT_SECONDS


class _HashedFile:
    """Hashed as it is written, so that it is ready with its last byte, and is not read again."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        file.seek(0)
        self.digest = hashlib.file_digest(file, "sha256")

    def tell(self) -> int:
        return self._file.tell()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._file.flush()  # Or its end would be lost with a thread that is left behind.
        self.digest.update(chunk)

    def empty(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self.digest = hashlib.sha256()


def _pause(seconds: float, stopping: threading.Event) -> None:
    if stopping.wait(min(seconds, threading.TIMEOUT_MAX)):
        raise Stopped


def _append_the_rest(
    out: _HashedFile, url: str, token: str | None, stopping: threading.Event
) -> None:
    headers = authorization(token)
    if out.tell():
        headers["Range"] = f"bytes={out.tell()}-"
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_timeout()
    ) as response:
        hf_raise_for_status(response)
        if response.status_code == 200:  # It is the whole file, even if we asked for a part.
            out.empty()
        for chunk in response.iter_bytes():
            out.write(chunk)
            if stopping.is_set():
                raise Stopped


def _seconds_to_wait(busy: httpx2.Response, retries: int) -> float:
    # One more than the hub asks for, because it rounds.
    limit = RATE_LIMIT_REACHED.search(busy.headers.get("RateLimit", ""))
    if limit and busy.status_code == 429:
        return int(limit[1]) + 1
    retry_after = busy.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return int(retry_after) + 1
    return min(2.0**retries, LONGEST_BACKOFF_SECONDS)


def _fill(
    out: _HashedFile, size: int, url: str, token: str | None, stopping: threading.Event
) -> None:
    """A long download may break any number of times, as long as it is getting on."""
    retries = 0
    while out.tell() < size:
        held_before = out.tell()
        try:
            _append_the_rest(out, url, token, stopping)
            return
        except BROKEN_CONNECTION:
            if out.tell() > held_before:
                retries = 0
            if retries == RETRIES:
                raise
            _pause(1, stopping)
        except HfHubHTTPError as error:
            if error.response.status_code not in BUSY or retries == RETRIES:
                raise
            _pause(_seconds_to_wait(error.response, retries), stopping)
        retries += 1


def can_resume(file: RepoFile) -> bool:
    """Only a file in LFS comes with the SHA-256 that shows whether its parts fit together."""
    return file.lfs is not None and file.size <= BIGGEST_FILE


def download(
    repository: str, commit: str, file: RepoFile, token: str | None, stopping: threading.Event
) -> None:
    blob = _blob(repository, file)
    partial = _partial(blob)
    blob.parent.mkdir(parents=True, exist_ok=True)
    # huggingface_hub takes the same lock.
    with FileLock(hub_cache.locks_folder(repository) / f"{blob.name}.lock"):
        if blob.exists():
            return
        url = hf_hub_url(repository, file.path, revision=commit)
        with partial.open("a+b") as opened:
            out = _HashedFile(opened)
            _fill(out, file.size, url, token, stopping)
        if partial.stat().st_size < file.size:
            remedy = "Try again: the download will resume."
            raise HostError(f"{file.path} of {repository} was cut short", remedy)
        if out.digest.hexdigest() != blob.name:
            partial.unlink()
            message = f"{file.path} of {repository} arrived with the wrong hash"
            raise HostError(message, "Try again.")
        partial.replace(blob)

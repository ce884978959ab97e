"""A Hugging Face hub on loopback, with one model whose weights are made as they are sent."""

import hashlib
import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = "some/model"
COMMIT = "a" * 40
BLOCK = 1 << 20  # A shard's bytes repeat after this many.
HEADER_BYTES = 120
# As a link's buffers would, it makes up for a reader's pause of this length, and no more.
BUFFERED_SECONDS = 0.1


class File:
    """`start`, and then `filling` over and over, up to `size` bytes."""

    def __init__(self, start: bytes, filling: bytes = b"", size: int = 0) -> None:
        self._start = start
        self._filling = memoryview(filling)
        self.size = size or len(start)
        self.is_big = bool(filling)
        digest = hashlib.sha256()
        for chunk in self.chunks(0, self.size):
            digest.update(chunk)
        self.sha256 = digest.hexdigest()
        self.blob = self.sha256 if self.is_big else self.sha256[:40]

    def chunks(self, position: int, end: int) -> Iterator[bytes | memoryview]:
        while position < end:
            chunk: bytes | memoryview = self._start[position:]
            if not chunk:
                chunk = self._filling[(position - len(self._start)) % len(self._filling) :]
            chunk = chunk[: end - position]
            yield chunk
            position += len(chunk)


def _shards(count: int, size: int) -> dict[str, File]:
    """Sound safetensors files of `size` bytes, each with one tensor of noise."""
    length = size - 8 - HEADER_BYTES
    files = {}
    for number in range(1, count + 1):
        tensor = {"dtype": "U8", "shape": [length], "data_offsets": [0, length]}
        header = json.dumps({f"noise{number}": tensor}).encode().ljust(HEADER_BYTES)
        start = HEADER_BYTES.to_bytes(8, "little") + header
        name = f"model-{number:05}-of-{count:05}.safetensors"
        files[name] = File(start, random.Random(number).randbytes(BLOCK), size)
    return files


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, files: Mapping[str, File]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files
        self.bytes_per_second = 0.0  # Over all connections. 0 is no limit.
        self.stalled: set[str] = set()  # These files stop halfway, for as long as they are here.
        self.refused: set[str] = set()  # These are cut off, and then answered with 403.
        self.sent: Counter[str] = Counter()  # Bytes, by file.
        self._link = threading.Lock()
        self._link_free_at = 0.0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def take_turn(self, name: str, length: int) -> None:
        """Wait until the link has had the time for these bytes."""
        now = time.monotonic()
        with self._link:
            self.sent[name] += length
            if not self.bytes_per_second:
                return
            start = max(self._link_free_at, now - BUFFERED_SECONDS)
            end = self._link_free_at = start + length / self.bytes_per_second
        time.sleep(max(end - now, 0))

    @contextmanager
    def serving(self) -> Iterator[Hub]:
        with self:
            threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield self
            finally:
                self.stalled.clear()
                self.shutdown()


def _listed(name: str, file: File) -> dict[str, object]:
    entry: dict[str, object] = {"type": "file", "path": name, "size": file.size}
    entry["oid"] = file.sha256[:40]
    if file.is_big:
        entry["lfs"] = {"oid": file.sha256, "size": file.size, "pointerSize": 1}
    return entry


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *_: object) -> None:
        pass

    def _start_reply(self, status: int, length: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, value: object) -> None:
        body = json.dumps(value).encode()
        self._start_reply(200, len(body), {})
        self.wfile.write(body)

    def _send_file(self, name: str) -> None:
        hub = self.server
        file = hub.files[name]
        position, end = 0, file.size
        headers = {"X-Repo-Commit": COMMIT, "ETag": file.blob}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            position = int(asked[1])
            end = min(int(asked[2] or end) + 1, end)
        self._start_reply(206 if asked else 200, end - position, headers)
        if self.command == "HEAD":
            return
        for chunk in file.chunks(position, end):
            while name in hub.stalled and position > file.size / 2 and name not in hub.refused:
                time.sleep(0.01)
            if name in hub.refused:
                return
            hub.take_turn(name, len(chunk))
            self.wfile.write(chunk)
            position += len(chunk)

    def do_GET(self) -> None:
        hub = self.server
        name = self.path.partition(f"/{MODEL}/resolve/{COMMIT}/")[2]
        if self.path.startswith(f"/api/models/{MODEL}/tree/"):
            self._send_json([_listed(*each) for each in hub.files.items()])
        elif self.path.startswith(f"/api/models/{MODEL}"):
            self._send_json({"id": MODEL, "sha": COMMIT})
        elif name not in hub.files:
            self._start_reply(404, 0, {})
        elif name in hub.refused:
            self._start_reply(403, 0, {})
        else:
            with suppress(ConnectionError):  # The download was stopped.
                self._send_file(name)

    do_HEAD = do_GET


def with_shards(folder: Path, count: int, size: int) -> dict[str, File]:
    """A model: the folder's configuration and tokenizer, and weights of noise."""
    small = {file.name: File(file.read_bytes()) for file in folder.glob("*.json")}
    return small | _shards(count, size)

"""A registry that lasts for one copy, on this machine's loopback, for its own engine to push to.

It has the part of the OCI distribution API that engines use. It says that it has the blobs which
nobody needs, so that the engine does not read them.
"""

import hashlib
import io
import secrets
import shutil
import socket
import socketserver
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import IO, TypedDict
from urllib.parse import parse_qs, urlsplit

from sparkbuild.node import NodeError

# Always the same few. An engine remembers 50 places for a layer, so a new port for each copy would
# make it forget the real registries that have the layer.
PORTS = range(29480, 29488)
REPOSITORY = "sparkbuild-copy"
CHUNK = 1 << 20
TLS_HANDSHAKE = b"\x16"
SECONDS_TO_NOTICE_THE_END = 0.02


class Descriptor(TypedDict):
    mediaType: str
    digest: str
    size: int


@dataclass(frozen=True)
class Blob:
    file: IO[bytes]
    size: int
    digest: str
    media_type: str

    def descriptor(self) -> Descriptor:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}

    def chunks(self) -> Iterator[bytes]:
        self.file.seek(0)
        while chunk := self.file.read(CHUNK):
            yield chunk

    def content(self) -> bytes:
        return b"".join(self.chunks())


class Registry(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # An engine may ask about all layers at once.

    def __init__(self, port: int, files: ExitStack, room: int) -> None:
        super().__init__(("127.0.0.1", port), _Request)
        self.repository = f"127.0.0.1:{self.socket.getsockname()[1]}/{REPOSITORY}"
        # Blobs and manifests, by digest. A manifest that was pushed is also under its tag.
        self.offered: dict[str, Blob] = {}
        self.pushed: dict[str, Blob] = {}
        self.uploads: dict[str, IO[bytes]] = {}
        self.claims: Callable[[str], bool] = lambda digest: False
        # An engine would try again for a minute, so whoever started it must stop it.
        self.give_up: Callable[[], object] = lambda: None
        self.failure = ""
        self._files = files
        self._room = room

    def new_file(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile())

    def finished(self, file: IO[bytes], media_type: str = "") -> Blob:
        file.seek(0)
        digest = hashlib.sha256()
        while chunk := file.read(CHUNK):
            digest.update(chunk)
        return Blob(file, file.tell(), f"sha256:{digest.hexdigest()}", media_type)

    def keep(self, content: io.BufferedIOBase, media_type: str) -> Blob:
        file = self.new_file()
        shutil.copyfileobj(content, file, CHUNK)
        return self.finished(file, media_type)

    def offer(self, content: bytes, media_type: str) -> Blob:
        blob = self.keep(io.BytesIO(content), media_type)
        self.offered[blob.digest] = blob
        return blob

    def store(self, chunk: bytes, file: IO[bytes]) -> None:
        self._room -= len(chunk)
        try:
            if self._room < 0:
                raise OSError("the engine sent layers that were not asked for")
            file.write(chunk)
            file.flush()
        except OSError as error:
            self.failure = str(error)
            self.give_up()
            raise


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Registry

    def handle(self) -> None:
        with suppress(OSError, ValueError, KeyError):  # The engine reports a failed request.
            # Engines try TLS first, and go on without it once they are answered in plain HTTP.
            if self.connection.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
                self.connection.recv(CHUNK)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _answer(self, status: HTTPStatus, headers: dict[str, object] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": 0, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _subject(self) -> tuple[str, str]:
        """The last two parts of the path, such as "blobs" and a digest."""
        rest, _, name = urlsplit(self.path).path.rpartition("/")
        return rest.rpartition("/")[2], name

    def _copy(self, length: int, file: IO[bytes]) -> None:
        while length > 0:
            chunk = self.rfile.read(min(length, CHUNK))
            if not chunk:
                raise ConnectionError
            self.server.store(chunk, file)
            length -= len(chunk)

    def _receive(self, file: IO[bytes]) -> None:
        if self.headers["Transfer-Encoding"] != "chunked":
            self._copy(int(self.headers["Content-Length"] or 0), file)
            return
        # Each chunk follows a line with its length, and has a line's end after it.
        while length := int(self.rfile.readline(), 16):
            self._copy(length, file)
            self.rfile.readline()
        self.rfile.readline()

    def _await_more(self, upload: str) -> None:
        last_byte = max(self.server.uploads[upload].tell() - 1, 0)
        headers: dict[str, object] = {
            "Location": f"/v2/{REPOSITORY}/blobs/uploads/{upload}",
            "Docker-Upload-UUID": upload,
            "Range": f"0-{last_byte}",
        }
        self._answer(HTTPStatus.ACCEPTED, headers)

    def do_GET(self) -> None:
        kind, name = self._subject()
        blob = self.server.offered.get(name)
        if self.command == "HEAD":  # This machine's other users must not read what was pushed.
            blob = blob or self.server.pushed.get(name)
        if kind == "v2":
            self._answer(HTTPStatus.OK, {"Docker-Distribution-API-Version": "registry/2.0"})
        elif self.command == "HEAD" and kind == "blobs" and self.server.claims(name):
            self._answer(HTTPStatus.OK, {"Docker-Content-Digest": name, "Content-Length": 1})
        elif blob is None:
            self._answer(HTTPStatus.NOT_FOUND)
        else:
            headers = {
                "Docker-Content-Digest": blob.digest,
                "Content-Length": blob.size,
                "Content-Type": blob.media_type,
            }
            self._answer(HTTPStatus.OK, headers)
            if self.command == "GET":
                self.wfile.write(blob.content())

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_POST(self) -> None:
        upload = secrets.token_hex(16)
        self.server.uploads[upload] = self.server.new_file()
        self._await_more(upload)

    def do_PATCH(self) -> None:
        _, upload = self._subject()
        self._receive(self.server.uploads[upload])
        self._await_more(upload)

    def do_DELETE(self) -> None:
        self._answer(HTTPStatus.NO_CONTENT)

    def do_PUT(self) -> None:
        kind, name = self._subject()
        file = self.server.new_file() if kind == "manifests" else self.server.uploads.pop(name)
        self._receive(file)
        blob = self.server.finished(file, self.headers["Content-Type"] or "")
        if kind == "manifests":
            self.server.pushed[name] = blob
        elif parse_qs(urlsplit(self.path).query).get("digest") != [blob.digest]:
            self._answer(HTTPStatus.BAD_REQUEST)
            return
        self.server.pushed[blob.digest] = blob
        self._answer(HTTPStatus.CREATED, {"Docker-Content-Digest": blob.digest})


def _bound(files: ExitStack, room: int) -> Registry:
    for port in PORTS:
        with suppress(OSError):
            return Registry(port, files, room)
    raise NodeError(f"the ports {PORTS[0]} to {PORTS[-1]} on its loopback are taken")


@contextmanager
def serving(files: ExitStack, room: int) -> Iterator[Registry]:
    """It takes `room` bytes at most. Its blobs can be read until `files` is closed."""
    with _bound(files, room) as registry:
        serve = registry.serve_forever
        threading.Thread(target=serve, args=[SECONDS_TO_NOTICE_THE_END], daemon=True).start()
        try:
            yield registry
        finally:
            registry.shutdown()

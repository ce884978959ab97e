"""One file's download, from a server on loopback that breaks off, is busy or ignores a range."""

import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import RepoFile
from huggingface_hub.errors import HfHubHTTPError

from sparkbuild.errors import HostError
from sparkbuild.launch import hub_blobs
from sparkbuild.launch.overlap import Stopped
from sparkbuild.node import hub_cache

CONTENT = random.Random(0).randbytes(1000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()
LFS = {"oid": SHA256, "size": len(CONTENT), "pointerSize": 1}
FILE = RepoFile(path="model.safetensors", size=len(CONTENT), oid="0" * 40, lfs=LFS)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.server.starts.append(start)
        self.server.logins.append(self.headers["Authorization"])
        fault = self.server.faults.pop(0) if self.server.faults else {}
        if fault.get("ignores_range"):
            start = 0
        self.send_response(fault.get("status", 206 if start else 200))
        for name, value in fault.get("headers", {}).items():
            self.send_header(name, value)
        body = b"" if "status" in fault else CONTENT[start:]
        if not fault.get("no_length"):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: fault.get("sends")])


@pytest.fixture
def server(new_home, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.starts, server.logins, server.waits = [], [], [], []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/file"
        monkeypatch.setattr(hub_blobs, "hf_hub_url", lambda *_, **__: url)
        monkeypatch.setattr(hub_blobs, "_pause", lambda seconds, _: server.waits.append(seconds))
        yield server
        server.shutdown()


def download(stopping=None):
    hub_blobs.download("some/model", "a" * 40, FILE, "hf_token", stopping or threading.Event())
    return (hub_cache.blobs_folder("some/model") / SHA256).read_bytes()


def test_a_download_that_is_getting_on_may_break_any_number_of_times(server):
    server.faults = [{"sends": 100}] * 9
    assert download() == CONTENT
    assert server.starts == list(range(0, 1000, 100))


def test_a_server_that_ignores_the_range_starts_the_file_again(server):
    server.faults = [{"sends": 300}, {"ignores_range": True, "sends": 200}]
    assert download() == CONTENT
    assert server.starts == [0, 300, 200]


def test_a_busy_hub_is_given_the_time_that_it_asks_for(server):
    server.faults = [
        {"status": 429, "headers": {"RateLimit": '"resolvers";r=0;t=55'}},
        {"status": 429, "headers": {"RateLimit": '"resolvers";r=9;t=55', "Retry-After": "20"}},
        {"status": 408},
    ]
    assert download() == CONTENT
    assert server.waits == [56, 21, 4]


@pytest.mark.parametrize(("status", "requests"), [(429, 1 + hub_blobs.RETRIES), (403, 1)])
def test_it_gives_up(server, status, requests):
    server.faults = [{"status": status}] * 20
    with pytest.raises(HfHubHTTPError):
        download()
    assert len(server.starts) == requests


def test_an_answer_that_ends_early_is_kept_for_the_next_try(server):
    server.faults = [{"no_length": True, "sends": 400}]
    with pytest.raises(HostError, match="cut short"):
        download()
    assert download() == CONTENT
    assert server.starts == [0, 400]


def test_the_token_does_not_follow_a_redirect_to_another_server(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as store:
        store.faults, store.starts, store.logins = [], [], []
        threading.Thread(target=store.serve_forever, args=[0.02], daemon=True).start()
        moved = {"Location": f"http://127.0.0.1:{store.server_port}/file"}
        server.faults = [{"sends": 100}, {"status": 302, "headers": moved}]
        assert download() == CONTENT
        store.shutdown()
    assert server.logins == ["Bearer hf_token"] * 2
    assert (store.logins, store.starts) == ([None], [100])


def test_a_download_that_is_stopped_keeps_what_has_come(server):
    stopping = threading.Event()
    stopping.set()
    server.faults = [{"sends": 300}]
    with pytest.raises(Stopped):
        download(stopping)
    assert download() == CONTENT
    assert server.starts == [0, 300]

"""Downloads, from a hub on loopback that can be gated, stall and lie."""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from rig import safetensors, wait_for
from support import SPARKBUILD, TINY_CONFIG, cli, cli_json, write

pytestmark = pytest.mark.usefixtures("no_engine", "new_home")
ENGINE = os.environ.get("DOCKER_HOST", "")
COMMIT, TOKEN = "a" * 40, "hf_theRightOne"
WEIGHTS = safetensors(random.Random(0).randbytes(24 << 20))
FILES = {
    "config.json": json.dumps(TINY_CONFIG).encode(),
    "tokenizer.json": b"{}",
    "model.safetensors": WEIGHTS,
    "onnx/model.onnx": b"for another runtime",
}
DOWNLOAD = """
from threading import Event
from sparkbuild.launch import assets, hub
listing = hub.look_up(assets.Asset("some/model", ("weights",)), assets.hub_token({}))
hub.download(listing, print, Event())
"""


def entry(name):
    sha256, size = hashlib.sha256(FILES[name]).hexdigest(), len(FILES[name])
    lfs = {"lfs": {"oid": sha256, "size": size, "pointerSize": 1}} if size > 1000 else {}
    return {"type": "file", "path": name, "size": size, "oid": sha256[:40], **lfs}


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.stall_after])
            if self.server.stall_after and len(body) > self.server.stall_after:
                self.rfile.read()

    def do_GET(self):
        name = self.path.partition(f"/resolve/{COMMIT}/")[2]
        if "some/model" not in self.path:
            self.reply(401, X_Error_Code="RepoNotFound")
        elif "/tree/" in self.path:
            self.reply(200, json.dumps([*map(entry, FILES)]).encode())
        elif not name:
            self.reply(200, json.dumps({"id": "some/model", "sha": COMMIT}).encode())
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, X_Error_Code="GatedRepo")
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            self.server.starts += [start] * (self.command == "GET" and name == "model.safetensors")
            tag = entry(name).get("lfs", entry(name))["oid"]
            self.reply(206 if start else 200, FILES[name][start:], X_Repo_Commit=COMMIT, ETag=tag)

    do_HEAD = do_GET


@pytest.fixture
def hub(new_home, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.starts, server.stall_after = [], None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def without_privileges(*arguments, **options):
    """Even root then obeys a file's mode."""
    drop = ["--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    return cli(*drop, SPARKBUILD, *arguments, program="setpriv", **options)


def recipe(folder, model="some/model"):
    return write(folder / "r.yaml", f"extends: vllm-0.34\nmodel: {model}")


def test_the_token_is_checked_and_found_by_variable_or_file(hub, tmp_path):
    errors = cli("plan", "-r", recipe(tmp_path), expect=3).stderr
    assert "is gated" in errors and "HF_TOKEN" in errors
    assert cli_json("plan", "-r", recipe(tmp_path), env={"HF_TOKEN": TOKEN})["source"] == "the hub"
    write(Path.home() / ".cache/huggingface/token", f"{TOKEN}\r\n")
    assert cli_json("plan", "-r", recipe(tmp_path))["weights_gib"] == round(24 / 1024, 3)
    assert "Check the name" in cli("plan", "-r", recipe(tmp_path, "no/such"), expect=3).stderr
    assert (
        "offline"
        in cli("plan", "-r", recipe(tmp_path), env={"HF_HUB_OFFLINE": "1"}, expect=3).stderr
    )
    assert not hub.starts


def test_a_token_file_that_may_not_be_read_matters_only_for_a_gated_model(hub, tmp_path):
    token = write(Path.home() / ".cache/huggingface/token", TOKEN)
    token.chmod(0)
    without_privileges("launch", "--dry-run", "--", "--trust-remote-code")
    errors = without_privileges("plan", "-r", recipe(tmp_path), expect=3).stderr
    assert "is gated" in errors and f'sudo chown -R "$USER" {token}' in errors


@pytest.mark.outside
def test_doctor_names_locks_that_would_stop_a_download(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("DOCKER_HOST", ENGINE)
    (locks := Path.home() / ".cache/huggingface/hub/.locks").mkdir(parents=True, mode=0o555)
    options = ("--solo", "--json", "-r", recipe(tmp_path))
    checks = json.loads(without_privileges("doctor", *options, expect=3).stdout)["checks"]
    [fix] = [c["fix"] for c in checks if c["result"] == "failed" and "not write" in c["found"]]
    assert fix.endswith(f'sudo chown -R "$USER" {locks}')


def test_a_timeout_of_many_years_is_no_error(hub, tmp_path):
    patient = {"HF_HUB_ETAG_TIMEOUT": str(10**10), "HF_TOKEN": TOKEN}
    assert cli_json("plan", "-r", recipe(tmp_path), env=patient)["source"] == "the hub"


def test_a_hub_that_is_down_is_named(tmp_path):
    assert (
        "cannot get some/model from the hub" in cli("plan", "-r", recipe(tmp_path), expect=7).stderr
    )


@pytest.mark.parametrize("damaged", [False, True])
def test_an_interrupted_download_resumes_within_a_file(hub, tmp_path, monkeypatch, damaged):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    cache = Path.home() / ".cache/huggingface/hub/models--some--model"
    hub.stall_after = 15 << 20
    with subprocess.Popen([sys.executable, "-c", DOWNLOAD], stderr=subprocess.DEVNULL) as download:
        partial = cache / f"blobs/{hashlib.sha256(WEIGHTS).hexdigest()}.incomplete"
        wait_for(lambda: partial.exists() and partial.stat().st_size == hub.stall_after)
        download.send_signal(signal.SIGINT)
        download.wait(10)
    assert cli_json("plan", "-r", recipe(tmp_path))["source"] == "the hub"
    hub.stall_after = None
    if damaged:
        os.pwrite(os.open(next(cache.glob("blobs/*.incomplete")), os.O_WRONLY), b"bad", 0)
        failed = subprocess.run([sys.executable, "-c", DOWNLOAD], capture_output=True, text=True)
        assert "wrong hash" in failed.stderr
    cli("-c", DOWNLOAD, program=sys.executable)
    assert hub.starts[1] == 15 << 20
    snapshot = cache / "snapshots" / COMMIT
    assert (snapshot / "model.safetensors").read_bytes() == WEIGHTS and not (
        snapshot / "onnx"
    ).exists()
    assert (
        cli_json("plan", "-r", recipe(tmp_path), env={"HF_HUB_OFFLINE": "1"})["source"]
        == "its files"
    )


def test_a_rehearsal_fetches_headers_and_leaves_the_users_cache_alone(hub, tmp_path):
    def fetched():
        script = (
            "from sparkbuild.launch.assets import Asset;"
            "from sparkbuild.launch.rehearsal.small_files import gather;"
            f"print(gather(Asset('some/model', ('weights',)), '{TOKEN}').name)"
        )
        name = cli("-c", script, program=sys.executable).stdout.strip()
        return Path.home() / ".cache/sparkbuild/files" / name / "snapshots" / COMMIT

    snapshot = fetched()
    assert {file.name for file in snapshot.iterdir()} == FILES.keys() - {"onnx/model.onnx"}
    header = (snapshot / "model.safetensors").read_bytes()
    assert WEIGHTS.startswith(header) and json.loads(header[8:])
    assert not (Path.home() / ".cache/huggingface/hub").exists()
    assert fetched() == snapshot and hub.starts == [0]

"""The registry that an engine pushes an image's top layers to, and the archive made of them."""

import hashlib
import http.client
import io
import json
import os
import socket
import ssl
import tarfile
from contextlib import ExitStack, closing

import pytest

from sparkbuild.node import NodeError, engine_push, loopback_registry, top_layers
from sparkbuild.node.engine_push import CONFIG, PLAIN_LAYER, Top

ROOM = 1000
UPLOADS = "/v2/sparkbuild-copy/blobs/uploads/"


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(loopback_registry, "PORTS", [0])
    with ExitStack() as files, loopback_registry.serving(files, ROOM) as serving:
        yield serving


def ask(registry, method, path, body=None):
    with closing(http.client.HTTPConnection(*registry.server_address, timeout=5)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        response.read()
        return response


def upload(registry, chunks, digest):
    place = ask(registry, "POST", UPLOADS).headers["Location"]
    place = ask(registry, "PATCH", place, iter(chunks)).headers["Location"]
    return ask(registry, "PUT", f"{place}?digest={digest}").status


def test_a_blob_arrives_in_chunks_and_is_not_handed_out(registry):
    chunks = [b"\r\n0\r\n", b"a" * 300]
    digest = digest_of(b"".join(chunks))
    path = f"/v2/sparkbuild-copy/blobs/{digest}"
    assert ask(registry, "HEAD", path).status == 404
    assert upload(registry, chunks, digest) == 201
    assert registry.pushed[digest].content() == b"".join(chunks)
    assert ask(registry, "HEAD", path).status == 200
    assert ask(registry, "GET", path).status == 404


def test_a_blob_with_another_digest_is_refused(registry):
    assert upload(registry, [b"this"], digest_of(b"that")) == 400
    assert not registry.pushed


def test_more_than_was_asked_for_stops_the_push(registry):
    stopped = []
    registry.give_up = lambda: stopped.append(True)
    with pytest.raises(ConnectionError):
        upload(registry, [bytes(ROOM + 1)], digest_of(bytes(ROOM + 1)))
    assert stopped and "not asked for" in registry.failure


def test_tls_is_answered_at_once_in_plain_http(registry):
    with (
        socket.create_connection(registry.server_address, timeout=5) as connection,
        pytest.raises(ssl.SSLError),
    ):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(connection, server_hostname="here")


def test_taken_ports_are_named(registry, monkeypatch):
    monkeypatch.setattr(loopback_registry, "PORTS", [registry.server_address[1]])
    with pytest.raises(NodeError, match="are taken"), loopback_registry.serving(ExitStack(), ROOM):
        pass


def test_only_an_engine_in_our_network_is_told_to_push(tmp_path, monkeypatch):
    here = {"Name": os.uname().nodename}
    monkeypatch.setattr(engine_push, "OWN_SOCKETS", tmp_path / "sockets")
    (tmp_path / "link").symlink_to(tmp_path)
    listening = f"0: 2 0 00010000 0001 01 5 {tmp_path}/link/docker.sock"
    connected = f"0: 3 0 00000000 0001 03 6 {tmp_path}/rootless/docker.sock"
    engine_push.OWN_SOCKETS.write_text(f"{listening}\n{connected}\n")
    assert engine_push.shares_our_loopback(f"unix://{tmp_path}/docker.sock", here)
    assert not engine_push.shares_our_loopback(f"unix://{tmp_path}/rootless/docker.sock", here)
    assert not engine_push.shares_our_loopback(f"unix://{tmp_path}/docker.sock", {"Name": "a vm"})
    assert not engine_push.shares_our_loopback("ssh://builder", here)


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("sparkbuild:mine", "docker.io/library/sparkbuild:mine"),
        ("team/vllm", "docker.io/team/vllm:latest"),
        ("example.com/vllm:1", "example.com/vllm:1"),
        ("localhost/vllm:1", "localhost/vllm:1"),
        ("registry:5000/vllm", "registry:5000/vllm:latest"),
    ],
)
def test_full_names(name, full):
    assert top_layers.full_name(name) == full


def files_of(top, held):
    content = b"".join(top_layers.archive("sparkbuild:mine", top, held))
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {each.name.rpartition("/")[2]: archive.extractfile(each).read() for each in archive}


def test_each_receiver_gets_what_it_lacks_and_its_own_files_are_named(registry):
    config = registry.offer(b"{}", CONFIG)
    middle, upper = (registry.offer(text, PLAIN_LAYER) for text in (b"middle", b"upper"))
    described = [None, middle.descriptor(), upper.descriptor()]
    top = Top(config, described, {each.digest: each for each in (middle, upper)}, manifest=None)
    assert {b"middle", b"upper"} < set(files_of(top, {"count": 1, "files": None}).values())

    docker_type = "application/vnd.docker.image.rootfs.diff.tar.gzip"
    own = [
        {"mediaType": docker_type, "digest": digest_of(text), "size": 1} for text in (b"a", b"b")
    ]
    files = files_of(top, {"count": 2, "files": own})
    assert b"upper" in files.values() and b"middle" not in files.values()
    [entry] = json.loads(files["index.json"])["manifests"]
    manifest = json.loads(files[entry["digest"].removeprefix("sha256:")])
    as_oci = [each | {"mediaType": f"{PLAIN_LAYER}+gzip"} for each in own]
    assert manifest["layers"] == [*as_oci, upper.descriptor()]

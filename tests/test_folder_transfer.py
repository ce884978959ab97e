"""Copying folders between agents on this machine, each with a home of its own."""

import os
import shutil
from functools import partial

import pytest
from support import COMMIT, write, write_cached_model, write_model

from sparkbuild.cluster import ssh, transfer
from sparkbuild.cluster.connection import Node
from sparkbuild.cluster.folder_transfer import send_as_they_come, send_folder, send_model
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import HostError, PrerequisiteError
from sparkbuild.launch.assets import Asset
from sparkbuild.node import folder_files, models

STORE = folder_files.cached_place("modules/ready")
WANTED = partial(Asset("some/model", ("weights", "tokenizer")).wanted, hashed=True)


@pytest.fixture
def peers(new_home, tmp_path, monkeypatch):
    started = []
    for name in "abc":
        monkeypatch.setenv("HOME", str(tmp_path / name))
        node = Node(ssh.HERE)
        node.host = name
        disks = {disk: {"folder": disk, "free": 1 << 40} for disk in ("hub", "cache")}
        started.append(Peer(node, {"interfaces": [], "disks": disks}))
    yield started
    for peer in started:
        peer.node.close()


@pytest.fixture
def stores(tmp_path):
    return [tmp_path / name / ".cache/sparkbuild/files/modules/ready" for name in "abc"]


def link(first, second, subnet):
    """As a RoCE cable would, but on loopback."""
    for number, peer in enumerate((first, second), 1):
        interface = {"name": f"en{subnet}", "mtu": 9000, "rdma": f"roce{subnet}"}
        peer.facts["interfaces"].append({**interface, "addresses": [f"127.0.{subnet}.{number}/24"]})


def texts(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def describe_stores(peers):
    return {peer: peer.node.call(folder_files.describe, STORE, True).result() for peer in peers}


def send_store(peers, contents=None):
    places = dict.fromkeys(peers[1:], STORE)
    return send_folder("modules", peers[0], places, contents or describe_stores(peers))


def send_cached_model(peers):
    for peer in peers:
        peer.facts["models"] = [peer.node.call(models.describe, WANTED(True)).result()]
    return send_model(0, WANTED, peers[0], peers)


def test_only_what_differs_is_sent_and_what_the_original_lacks_goes(peers, stores):
    original = {"big.so": "x" * 10_000, "deep/page.json": "new"}
    for store in stores:
        for name, text in original.items():
            write(store / name, text)
    write(stores[1] / "deep/page.json", "old")
    write(stores[2] / "stale.so", "stale")
    sent = send_store(peers)
    assert list(sent) == ["b"] and sent["b"] < 100
    assert texts(stores[1]) == texts(stores[2]) == original
    assert not send_store(peers)


def test_a_node_passes_on_its_own_copy(peers, stores, capsys):
    link(peers[0], peers[1], subnet=1)
    link(peers[1], peers[2], subnet=2)
    write(stores[0] / "page.json", "{}")
    assert list(send_store(peers)) == ["b", "c"]
    assert texts(stores[2]) == {"page.json": "{}"}
    assert "from b to 127.0.2.2" in capsys.readouterr().err


def test_nothing_is_sent_unless_every_node_has_room(peers, stores):
    write(stores[0] / "page.json", "{}")
    peers[2].facts["disks"]["cache"]["free"] = transfer.SPARE_BYTES
    with pytest.raises(PrerequisiteError, match="c: the copy needs"):
        send_store(peers)
    assert not stores[1].exists()


def test_a_file_that_changes_is_named_by_the_end_that_knows(peers, stores):
    write(stores[0] / "page.json", "{}")
    contents = describe_stores(peers)
    write(stores[0] / "page.json", "longer")
    with pytest.raises(HostError, match=r"page\.json changed during the copy"):
        send_store(peers, contents)
    assert not texts(stores[1])


def test_a_cached_model_arrives_as_blobs_and_links_and_the_facts_say_so(peers, tmp_path):
    model = write_model(tmp_path / "model", size=5 << 20)
    write_cached_model(tmp_path / "a", model)
    shutil.rmtree(write_cached_model(tmp_path / "c", model))  # It keeps the blobs.
    assert list(send_cached_model(peers)) == ["b"]
    for peer in peers:
        [copy] = peer.facts["models"]
        snapshot = (
            tmp_path / peer.host / ".cache/huggingface/hub/models--some--model/snapshots" / COMMIT
        )
        assert copy["complete"] and copy["folder"] == str(snapshot)
        for file in model.iterdir():
            assert (snapshot / file.name).resolve().parent.name == "blobs"
            assert (snapshot / file.name).read_bytes() == file.read_bytes()


def test_an_edited_blob_is_not_overwritten(peers, tmp_path):
    model = write_model(tmp_path / "model")
    write_cached_model(tmp_path / "a", model)
    edited = write(write_cached_model(tmp_path / "b", model) / "tokenizer.json", "mine")
    with pytest.raises(HostError, match=r"differs from the tokenizer\.json"):
        send_cached_model(peers)
    assert edited.read_text() == "mine"


def blobs_on(home):
    return {file.name for file in home.glob(".cache/huggingface/hub/*/blobs/*")}


@pytest.fixture
def download(peers, tmp_path):
    """The place and the files of a model that the first node has, and each shard by itself."""
    write_cached_model(tmp_path / "a", write_model(tmp_path / "model", shards=3))
    files = peers[0].node.call(models.describe, WANTED(True, hashed=False)).result()["files"]
    shards = [{name: files[name]} for name in sorted(files) if name.endswith(".safetensors")]
    return WANTED(True, commit=COMMIT), files, shards


def test_each_shard_is_passed_on_before_the_next_has_come(peers, download, tmp_path):
    link(peers[0], peers[1], subnet=1)
    link(peers[1], peers[2], subnet=2)
    place, files, shards = download

    def batches():
        come = set()
        for shard in shards:
            assert blobs_on(tmp_path / "b") == blobs_on(tmp_path / "c") == come
            come |= {file["blob"] for file in shard.values()}
            yield shard

    sent = send_as_they_come(peers[0], peers, place, files, batches())
    assert sent["b"] == sent["c"] > 300_000
    assert all(size < 1000 for size in send_cached_model(peers).values())  # Only the small files.
    assert all(peer.facts["models"][0]["complete"] for peer in peers)


def test_shards_that_came_before_a_failure_need_neither_room_nor_sending(peers, download):
    place, files, shards = download

    def to_arrive():
        return peers[1].node.call(folder_files.bytes_to_arrive, place, files).result()

    def failing():
        yield shards[0]
        raise HostError("the hub is down")

    at_first = to_arrive()
    with pytest.raises(HostError, match="the hub is down"):
        send_as_they_come(peers[0], peers, place, files, failing())
    assert to_arrive() == at_first - 100_000
    assert 200_000 < send_as_they_come(peers[0], peers, place, files, shards)["b"] < 201_000


def test_half_a_file_that_is_arriving_does_not_count_as_still_to_come(new_home):
    files = {"big": {"size": 1000, "sha256": "", "blob": "", "source": ""}}
    write(folder_files.locate(STORE) / "big.1.incomplete", "of a copy that died")
    assert folder_files.bytes_to_arrive(STORE, files) == 1000
    write(folder_files.locate(STORE) / f"big.{os.getpid()}.incomplete", "x" * 400)
    assert folder_files.bytes_to_arrive(STORE, files) == 600

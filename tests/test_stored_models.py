"""`models`, on this machine's own cache."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, cli_json, write, write_cached_model, write_model

from sparkbuild.node import NodeError, docker, model_store, model_users
from sparkbuild.node.model_users import Server

pytestmark = pytest.mark.usefixtures("new_home")
WEIGHTS = 200_000  # Of `write_model`.


@pytest.fixture
def hub():
    return Path.home() / ".cache/huggingface/hub"


@pytest.fixture
def cache(hub, tmp_path):
    """Puts a model there. Servers of other tests run on this machine, and use some/model."""

    def add(name, **options):
        snapshot = write_cached_model(Path.home(), write_model(tmp_path / name, **options))
        return snapshot.parents[1].rename(hub / f"models--{name.replace('/', '--')}")

    return add


def listed():
    return {model["name"]: model for model in cli_json("models")["models"]}


def tree(folder):
    return sorted(folder.rglob("*"))


def share(hub, content, *repositories):
    """As huggingface_hub keeps a big file: once, with a link from each repository."""
    write(hub / "blobs/.huggingface-shared-blobs", "1\n")
    blob = write(hub / "blobs" / (content[0] * 2) / (content[0] * 64), content)
    links = [folder / "blobs" / blob.name for folder in repositories]
    for link in links:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    write(blob.with_suffix(".refs"), "".join(f"{link.relative_to(hub)}\n" for link in links))
    return blob


def test_an_empty_cache_is_said_to_be_so():
    assert cli("models").stdout == "There is no model on localhost.\n"


def test_each_file_counts_once_and_the_largest_model_comes_first(cache, hub):
    small = cache("a/small")
    [snapshot] = (small / "snapshots").iterdir()
    snapshot.copy(snapshot.with_name("2" * 40), follow_symlinks=False)
    broken = cache("a/large", shards=3)
    next(broken.glob("snapshots/*/model-00002*")).resolve().unlink()
    (broken / "blobs/rest.incomplete").write_bytes(bytes(50_000))
    write(hub / "datasets--a--b/blobs/x", "not a model")

    models = listed()
    assert list(models) == ["a/large", "a/small"]
    assert WEIGHTS < models["a/small"]["bytes"] < WEIGHTS + 1000
    assert WEIGHTS + 50_000 < models["a/large"]["bytes"] < WEIGHTS + 51_000
    assert [model["whole"] for model in models.values()] == [False, True]
    assert "localhost a/small 0.20 MB whole" in " ".join(cli("models").stdout.split())


def test_our_copy_of_a_folder_is_a_model_and_our_other_files_are_not():
    files = Path.home() / ".cache/sparkbuild/files"
    copy = write_model(files / "tuned-0123abcd")
    write(files / "chat.jinja-0123abcd/chat.jinja", "{{ messages }}")
    write_model(files / "rehearsals")
    assert list(listed()) == ["tuned-0123abcd"]
    cli("models", "--remove", copy.name)
    assert sorted(path.name for path in files.iterdir()) == ["chat.jinja-0123abcd", "rehearsals"]


def test_only_the_named_model_goes(cache, hub):
    named = cache("a/model")
    cache("a/model-fp8")
    write(hub / "datasets--a--model/blobs/x", "not a model")
    before = tree(hub)
    size = listed()["a/model"]["bytes"]
    assert "Would remove a/model" in cli("models", "--remove", "a/model", "--dry-run").stdout
    assert tree(hub) == before
    [removed] = cli_json("models", "--remove", "a/model")["removed"]
    assert removed == {"node": "localhost", "name": "a/model", "freed_bytes": size, "kept_bytes": 0}
    assert tree(hub) == [path for path in before if not path.is_relative_to(named)]


@pytest.mark.parametrize("name", ["", "a", "a/", "a/*", "A/model", "..", "a/model/../model", "/"])
def test_a_name_that_is_not_exactly_a_models_stops_every_removal(cache, hub, name):
    cache("a/model")
    before = tree(hub)
    said = cli_json("models", "--remove", "a/model", "--remove", name, expect=2)
    assert said["error"] == f"there is no model named {name!r} on localhost"
    assert tree(hub) == before


@pytest.mark.parametrize("moved", ["", "blobs"])
def test_what_is_on_another_disk_is_counted_and_left_there(cache, tmp_path, moved):
    folder = cache("a/model")
    (folder / moved).rename(tmp_path / "disk")
    (folder / moved).symlink_to(tmp_path / "disk")
    (tmp_path / "disk/loop").symlink_to(tmp_path / "disk")
    there = tree(tmp_path / "disk")
    assert listed()["a/model"]["bytes"] > WEIGHTS
    assert "Another 0.20 MB stays" in cli("models", "--remove", "a/model").stdout
    assert not os.path.lexists(folder) and tree(tmp_path / "disk") == there


def test_a_shared_file_goes_with_the_last_repository_that_has_it(cache, hub):
    first, second = cache("a/first"), cache("a/second")
    own = share(hub, "a" * 1000, first)
    of_both = share(hub, "b" * 2000, first, second)
    of_a_data_set = share(hub, "c" * 4000, first, hub / "datasets--a--b")
    [removed] = cli_json("models", "--remove", "a/first")["removed"]
    assert removed["kept_bytes"] == 6000
    assert not own.exists() and of_both.exists()
    cli("models", "--remove", "a/second")
    assert not of_both.exists() and of_a_data_set.exists()


def test_a_model_that_another_links_into_stays(cache):
    first, second = cache("a/first"), cache("a/second")
    (second / "blobs/borrowed").symlink_to(next((first / "blobs").iterdir()))
    said = cli_json("models", "--remove", "a/first", expect=3)
    assert "models--a--second links to" in said["error"] and first.exists()


def test_a_model_that_is_being_downloaded_stays(cache, hub):
    folder = cache("a/model")
    with write(hub / ".locks" / folder.name / "blob.lock", "").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "in use by a download" in cli("models", "--remove", "a/model", expect=3).stderr
    cli("models", "--remove", "a/model")


def test_a_model_that_a_server_outside_docker_uses_stays(cache):
    folder = cache("outside/served")
    cache("outside/serve")
    command = [sys.executable, "-IS", "-c", "input()", "/bin/vllm", "serve", "outside/served"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as server:
        assert listed()["outside/served"]["used_by"] == [f"process {server.pid}"]
        cli("models", "--remove", "outside/serve", "--remove", "outside/served", expect=3)
        with pytest.raises(NodeError, match="has just come into use"):
            model_store.remove("outside/served")
        cli("models", "--remove", "outside/serve")
        server.communicate(b"\n")
    assert folder.exists()


@pytest.mark.parametrize(
    ("words", "mount", "reads"),
    [
        ("vllm serve a/b", "/hub", True),
        ('vllm serve x --speculative-config {"model": "a/b"}', "/hub", True),
        ("vllm serve x --lora-modules mine=a/b", "/", True),
        ("vllm serve /root/hub/models--a--b/snapshots/1", "/hub", True),
        ("vllm serve /models/x", "/hub/models--a--b/blobs/1", True),
        ("vllm serve /models/x", "/hub/blobs/ab/shared", True),
        ("vllm serve a/b-fp8", "/hub", False),
        ("vllm serve aa/b", "/hub", False),
        ("vllm serve a/b", "/another-users-hub", False),
        ("vllm serve /models/x", "/hub/models--a--b-fp8", False),
    ],
)
def test_which_containers_read_a_model(words, mount, reads):
    server = Server("mine", words, [mount])
    assert server.reads("a/b", Path("/hub/models--a--b"), ["/hub/blobs/ab/shared"]) is reads


def test_nothing_goes_while_the_engine_will_not_say_what_runs(cache, monkeypatch):
    def refuse(path):
        raise NodeError("you may not use the Docker engine")

    folder = cache("a/model")
    monkeypatch.setattr(docker, "api", refuse)
    monkeypatch.setattr(model_users.shutil, "which", lambda name: name)
    assert [model["name"] for model in model_store.stored()] == ["a/model"]
    with pytest.raises(NodeError, match="may not use"):
        model_store.remove("a/model")
    assert folder.exists()

"""`models` and `export`, on nodes whose user is not root."""

import json
import shutil

import pytest
import yaml
from rig import run
from support import NATIVE, write_cached_model

PAIR = ("--nodes", "spark1,spark2")
REMOVE = ("--remove", "some/model", *PAIR)


@pytest.fixture
def folders(owner, rig):
    """Of some/model, in the caches of two nodes."""
    made = []
    for node in rig.nodes[:2]:
        shutil.rmtree(node.home / ".cache/huggingface", ignore_errors=True)
        made.append(write_cached_model(node.home, owner.model).parents[1])
        run("chown", "-R", node.uid, node.home)
    owner.write_recipe("some/model")
    yield made
    for folder in made:
        shutil.rmtree(folder, ignore_errors=True)


def test_a_served_model_is_listed_exported_and_not_removed(owner, rig, folders):
    key = {"VLLM_API_KEY": "5ecret5ecret"}
    owner.run("launch", "--nodes", "spark2", "--host", "0.0.0.0", "-d", env=key)
    models = owner.json("models", *PAIR)["models"]
    users = {each["node"]: each["used_by"] for each in models if each["name"] == "some/model"}
    assert users == {"spark1": [], "spark2": ["mine"]}
    assert "on spark2 is in use by mine" in owner.run("models", *REMOVE, expect=3).stderr
    assert all(folder.exists() for folder in folders)

    [entry] = yaml.safe_load(owner.run("export", "litellm", *PAIR).stdout)["model_list"]
    assert entry["litellm_params"] == {
        "model": "hosted_vllm/some/model",
        "api_base": f"http://{rig.nodes[1].address}:8000/v1",
        "api_key": "os.environ/SPARKBUILD_KEY_MINE",
    }

    options = ("compose", owner.recipe, "--platform", NATIVE, "--host", "0.0.0.0", "-n", "spark2")
    written = owner.run("export", *options, env=key).stdout
    assert "5ecret" not in written and owner.run("export", *options).stdout == written
    service = yaml.safe_load(written)["services"]["mine"]
    [running] = json.loads(rig.nodes[1].docker("inspect", "sparkbuild-mine"))
    assert service["command"] == running["Config"]["Cmd"]
    assert sorted(service["volumes"]) == sorted(running["HostConfig"]["Binds"])
    assert service["user"] == running["Config"]["User"]

    owner.run("stop", "mine", *PAIR)
    assert len(owner.json("models", *REMOVE)["removed"]) == 2
    assert not any(folder.exists() for folder in folders)
    assert "does not have some/model yet" in owner.run("export", *options, expect=3).stderr


def test_roots_leavings_on_one_node_keep_the_model_on_all(owner, folders):
    run("chown", "-R", "0:0", folders[1] / "snapshots")
    said = owner.json("models", *REMOVE, expect=3)
    assert said["remedy"].endswith("/models--some--model/snapshots")
    assert all(any((folder / "blobs").iterdir()) for folder in folders)


def test_a_node_that_does_not_answer_is_named(owner, folders):
    nodes = ("--nodes", "spark1,10.77.0.99")
    done = owner.run("models", "--remove", "some/model", *nodes, expect=7)
    assert "may still be a copy on 10.77.0.99" in done.stderr and not folders[0].exists()

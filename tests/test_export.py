"""What `export` writes. tests/full/native/test_exports.py hands it to the real programs."""

import json
import re
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import cli, write

from sparkbuild.cluster import topology
from sparkbuild.export import compose, litellm
from sparkbuild.launch.container import plan_run
from sparkbuild.launch.decision import decide
from sparkbuild.launch.options import Options
from sparkbuild.launch.site import Site
from sparkbuild.node import folders
from sparkbuild.recipe.writer import as_yaml

pytestmark = pytest.mark.usefixtures("new_home")
SECRET = "5ecret5ecret5ecret"


def exported(recipe="qwen35-122b", **options):
    """The file as Compose reads it, its variables, and the `docker run` that it stands for."""
    deployment = compose.hiding_secrets(decide(Options(recipe=str(recipe), **options)))
    site = Site("localhost", True, folders.account() | {"groups": [27]}, topology.LOOPBACK)
    argv = plan_run(deployment, [site], 0, True, "compose").argv
    result = compose.document_of(deployment, argv)
    return yaml.safe_load(as_yaml(result.document)), result.variables, argv


def test_every_word_of_the_launchs_docker_run_is_in_the_service():
    document, variables, argv = exported(restart=True, name="My.model", mounts=["data:/data"])
    service = document["services"]["My.model"]
    assert service["command"] == argv[argv.index(service["image"]) + 1 :]
    text = json.dumps(service)
    for word in argv[2 : argv.index(service["image"])]:
        if not word.startswith("-"):
            assert all(json.dumps(part)[1:-1] in text for part in word.split("=", 1)), word
    assert (service["restart"], service["network_mode"]) == ("unless-stopped", "host")
    assert service["ulimits"] == {"memlock": -1, "nofile": 1048576}
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == "all"
    assert document["name"] == "sparkbuild-my-model"
    assert document["volumes"] == {"data": {"name": "data"}}
    assert variables == []


def test_no_secret_is_written_wherever_it_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"hf_{SECRET}")
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{SECRET}@proxy.test:3128")
    config = {"store": {"password": SECRET}, "all": [{"api_key": SECRET}], "eos_token": "<end>"}
    args = {"api-key": SECRET, "trust-remote-code": True, "additional-config": config}
    serve = {"args": args, "env": {"MY_TOKEN": SECRET, "HF_HUB_OFFLINE": "0"}}
    recipe = write(tmp_path / "mine.yaml", json.dumps({"extends": "qwen35-122b", "serve": serve}))
    document, variables, _ = exported(recipe, env=[f"DATABASE_URL=pg://me:{SECRET}@db"])
    text = json.dumps(document)
    assert SECRET not in text and "<end>" in text
    assert set(variables) >= {
        *("VLLM_API_KEY", "HF_TOKEN", "MY_TOKEN", "DATABASE_URL", "HTTPS_PROXY"),
        *("ADDITIONAL_CONFIG_STORE_PASSWORD", "ADDITIONAL_CONFIG_ALL_0_API_KEY"),
    }
    assert set(re.findall(r"\$\{(\w+):\?", text)) == set(variables)


def test_an_exposed_server_cannot_start_without_a_key():
    document, variables, _ = exported(shorthands=["--host=0.0.0.0"])
    key = document["services"]["qwen35-122b"]["environment"]["VLLM_API_KEY"]
    assert variables == ["VLLM_API_KEY"] and key.startswith("${VLLM_API_KEY:?")


@pytest.fixture(scope="module")
def deployment():
    return decide(Options(recipe="qwen35-122b"))


@given(st.text("$ {}:?-#'\"\\\nA0é") | st.sampled_from(["no", "1:30", "~", "${HOME}", "$$"]))
def test_a_users_text_stays_text(deployment, text):
    argv = ["docker", "run", "-e", f"NOTE={text}", "-v", "/a:/a", "image", text]
    document = yaml.safe_load(as_yaml(compose.document_of(deployment, argv).document))
    [service] = document["services"].values()
    for written in (service["environment"]["NOTE"], *service["command"]):
        assert "$" not in written.replace("$$", "")
        assert written.replace("$$", "$") == text


def test_a_cluster_is_refused_with_the_way_out():
    said = json.loads(cli("export", "compose", "qwen35-122b-2x", "--json", expect=2).stdout)
    assert "needs 2 nodes" in said["error"] and "--solo" in said["remedy"]


def test_a_mistake_names_the_formats_own_help():
    said = cli("export", "litellm", "--recipe", "a", expect=2).stderr
    assert "See 'sparkbuild export litellm --help'." in said


def server(name, url="http://127.0.0.1:8000", host="localhost", **changes):
    plain = litellm.Server(name, host, host == "localhost", url, {name: name}, "chat", False)
    return replace(plain, **changes)


def routes(*servers):
    result = litellm.export(servers)
    entries = result.document["model_list"]
    return {entry["model_name"]: entry["litellm_params"] for entry in entries}, result.notices


def test_each_server_gets_an_address_that_this_machine_reaches(monkeypatch):
    monkeypatch.setattr(litellm.ssh, "address_of", {"me@spark-1": "fd00::1"}.get)
    found, notices = routes(
        server("hidden", host="spark-2"),
        server("hidden-too", host="spark-3"),
        server("here", "http://0.0.0.0:8000"),
        server("open", "https://[::]:8000", "me@spark-1"),
        server("bound", "http://10.0.0.4:9000", "spark-4"),
    )
    assert {name: route["api_base"] for name, route in found.items()} == {
        "hidden": "http://127.0.0.1:8001/v1",
        "hidden-too": "http://127.0.0.1:8002/v1",
        "here": "http://127.0.0.1:8000/v1",
        "open": "https://[fd00::1]:8000/v1",
        "bound": "http://10.0.0.4:9000/v1",
    }
    assert any(notice.endswith("ssh -N -L 8002:127.0.0.1:8000 spark-3") for notice in notices)


def test_each_key_has_a_variable_of_its_own():
    found, _ = routes(server("a.b", has_key=True), server("a-b", has_key=True), server("c"))
    assert [route.get("api_key") for route in found.values()] == [
        "os.environ/SPARKBUILD_KEY_A_B",
        "os.environ/SPARKBUILD_KEY_A_B_2",
        None,
    ]


def test_copies_share_a_name_and_other_models_do_not():
    copies = [server(name, models={"chat": "org/a"}) for name in ("one", "two")]
    assert [each["model_name"] for each in litellm.export(copies).document["model_list"]] == [
        "chat",
        "chat",
    ]
    found, _ = routes(copies[0], server("other", models={"chat": "org/b"}))
    assert list(found) == ["one/chat", "other/chat"]
    assert {route["model"] for route in found.values()} == {"hosted_vllm/chat"}


@pytest.mark.parametrize("name", ["os.environ/HOME", "org/*", "a,b"])
def test_a_name_that_litellm_would_misread_is_left_out(name):
    found, notices = routes(server("mine", models={name: "org/a", "plain": "org/a"}))
    assert list(found) == ["plain"] and repr(name) in notices[-1]

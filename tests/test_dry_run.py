"""What a launch would run. None of this may need an engine, a node or a network."""

import json
import os
import shlex
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import LOCK, cli, cli_json, write, write_mod, write_model

from sparkbuild.cluster import ssh
from sparkbuild.errors import UsageError
from sparkbuild.image import last_built
from sparkbuild.launch import arguments
from sparkbuild.launch.assets import hub_is_switched_off
from sparkbuild.launch.decision import decide
from sparkbuild.launch.options import Options
from sparkbuild.recipe.loader import load_recipe

pytestmark = pytest.mark.usefixtures("no_engine", "new_home")
SECRET = "hf_5ecret5ecret5ecret"


def planned(*options, **keywords):
    return cli_json("launch", "--dry-run", *options, **keywords)


def values(argv, flag):
    return [value for word, value in pairwise(argv) if word == flag]


def vllm(argv):
    return argv[argv.index("vllm") :]


def recipe(folder, **keys):
    return write(folder / "mine.yaml", json.dumps({"extends": "qwen35-122b", **keys}, indent=1))


def test_the_default_is_the_recipe_built_last(tmp_path):
    assert "Using qwen35-122b, the default" in cli("launch", "--solo", "--dry-run").stderr
    last_built.remember(load_recipe("gemma4-26b"), "linux/amd64", None)
    last_built.remember(load_recipe("vllm-0.34"), "linux/arm64", None)  # It has no model.
    done = cli("launch", "--solo", "--dry-run", "--json")
    assert "Using gemma4-26b, the recipe that was built last" in done.stderr
    assert "amd64" in json.loads(done.stdout)["image"]


def test_solo_is_safe_by_default():
    plan = planned("--solo")
    [node] = plan["nodes"]
    argv = node["argv"]
    assert plan["image"] == cli_json("build", "--dry-run")["image"] and plan["blockers"] == []
    assert values(argv, "--user") == [f"{os.getuid()}:{os.getgid()}"]
    assert values(argv, "--host") == ["127.0.0.1"]
    assert not {"--privileged", "--ipc", "--cap-add", "--device", "--restart"} & set(argv)
    assert {"VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo", "MAX_JOBS=2"} <= set(
        values(argv, "-e")
    )
    assert (
        shlex.split(cli("launch", "--solo", "--dry-run").stdout.replace("\\\n", ""), comments=True)
        == argv
    )


def test_the_launcher_flags_all_take_effect(tmp_path):
    flags = (
        "-n a,me@b --name x -d -e A=1 -e B -v data:/named -v ./d:/d:ro --eth-if eth9 --ib-if r1,r2 "
        "--master-port 1234 --nccl-debug --port 9 --host 0.0.0.0 --tp 2 --gpu-mem 0.5 "
        "--max-model-len 4K -t theirs:1 -- --no-enable-prefix-caching --max_num_seqs=3 "
        "--enable-cascade-attn "
        "--speculative-config.num_speculative_tokens 2 --served-model-name one two --seed -1"
    )
    head, worker = planned(*flags.split(), env={"B": "b"}, cwd=tmp_path)["nodes"]
    argv, served = head["argv"], vllm(head["argv"])
    assert (head["host"], worker["host"], values(argv, "--name")) == ("a", "me@b", ["sparkbuild-x"])
    assert {
        "A=1",
        "B=b",
        "NCCL_SOCKET_IFNAME==eth9",
        "NCCL_IB_HCA==r1,r2",
        "NCCL_DEBUG=INFO",
    } <= set(values(argv, "-e"))
    assert {"data:/named", f"{tmp_path}/d:/d:ro"} <= set(values(argv, "-v")) and "theirs:1" in argv
    wanted = {
        "--master-port": "1234",
        "--port": "9",
        "--host": "0.0.0.0",
        "--tensor-parallel-size": "2",
        "--gpu-memory-utilization": "0.5",
        "--max-model-len": "4K",
        "--max-num-seqs": "3",
        "--speculative-config": (
            '{"method": "mtp", "num_speculative_tokens": 2, "moe_backend": "triton"}'
        ),
    }
    assert {flag: values(served, flag) for flag in wanted} == {f: [v] for f, v in wanted.items()}
    assert "--enable-prefix-caching" not in served and "--no-enable-prefix-caching" in served
    assert "--no-disable-cascade-attn" in served
    assert "--served-model-name one two --seed=-1" in " ".join(served)
    assert "--headless" in worker["argv"] and "VLLM_API_KEY" not in worker["argv"]


def test_no_node_is_told_the_controllers_home(tmp_path):
    write_model(Path.home() / "model")
    file = recipe(
        Path.home(),
        model="./model",
        serve={"mounts": ["./data:/data"], "args": {"chat-template": "./t.jinja"}},
    )
    write(Path.home() / "t.jinja", "{{ x }}")
    for node in planned("-r", file, "-n", "a,b")["nodes"]:
        assert str(Path.home()) not in json.dumps(node) and "<home>/data:/data" in node["argv"]
        [template] = values(node["argv"], "--chat-template")
        assert any(mount.endswith(f":{template}:ro") for mount in values(node["argv"], "-v"))


@pytest.mark.parametrize("where", ["variable", "file", "recipe", "flag"])
def test_a_token_is_found_and_appears_by_name_only(tmp_path, where):
    args = {"trust-remote-code": True, "api-key": SECRET}
    env = {"HF_TOKEN": SECRET} if where == "recipe" else {}
    file = recipe(
        tmp_path, serve={"args": args, "env": env | {"https_proxy": f"http://a:{SECRET}@b"}}
    )
    if where == "file":
        write(Path.home() / ".cache/huggingface/token", f"{SECRET}\n")
    options = ["-r", file, "--dry-run", *(["--", "--hf-token", SECRET] if where == "flag" else [])]
    variables = {"HF_TOKEN": SECRET} if where == "variable" else {}
    done = cli("launch", "--json", *options, env=variables)
    argv = json.loads(done.stdout)["nodes"][0]["argv"]
    assert {"HF_TOKEN", "VLLM_API_KEY", "https_proxy"} <= set(values(argv, "-e"))
    assert SECRET not in done.stdout + done.stderr + cli("check", "-r", file, "--json").stdout


def test_a_server_that_needs_no_hub_gets_no_token():
    argv = planned(env={"HF_TOKEN": SECRET})["nodes"][0]["argv"]
    assert "HF_TOKEN" not in argv and "HF_HUB_OFFLINE=1" in argv


@pytest.mark.parametrize(
    ("ours", "servers", "is_off"),
    [
        ({}, {}, False),
        ({"HF_HUB_OFFLINE": "yes"}, {}, True),
        ({"TRANSFORMERS_OFFLINE": "1"}, {}, True),
        ({"HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "1"}, {}, False),
        ({"HF_HUB_OFFLINE": "1"}, {"HF_HUB_OFFLINE": "0"}, False),
    ],
)
def test_the_hub_is_switched_off_by_its_own_rules(monkeypatch, ours, servers, is_off):
    monkeypatch.setattr("os.environ", ours)
    assert hub_is_switched_off(servers) == is_off


def test_only_a_server_that_may_use_the_hub_gets_the_users_way_to_it(tmp_path):
    users = {
        "HF_ENDPOINT": "https://hub.example",
        "https_proxy": f"http://me:{SECRET}@proxy.example",
        "no_proxy": "inside.example",
        "SSL_CERT_FILE": str(write(tmp_path / "ca.pem", "ours")),
    }

    def given(*options):
        argv = planned(*options, env=users)["nodes"][0]["argv"]
        assert SECRET not in str(argv)
        return {each for each in values(argv, "-e") if each.partition("=")[0] in users}, argv

    assert given()[0] == set()
    variables, argv = given("--", "--trust-remote-code")
    assert "--try-hub" in argv and variables == {
        "HF_ENDPOINT=https://hub.example",
        "https_proxy",
        "no_proxy=inside.example",
        "SSL_CERT_FILE=/sparkbuild/ca-bundle.pem",
    }
    assert "--try-hub" not in given("-e", "HF_HUB_OFFLINE=0")[1]


def test_vllm_asks_nvidia_nothing_and_loads_our_plugin_among_the_users():
    variables = values(planned("-e", "VLLM_PLUGINS=theirs")["nodes"][0]["argv"], "-e")
    assert {"VLLM_HAS_FLASHINFER_CUBIN=1", "VLLM_PLUGINS=theirs,sparkbuild"} <= set(variables)


def test_a_mistake_on_a_secrets_line_does_not_show_it(tmp_path):
    file = write(
        tmp_path / "r.yaml", f"extends: qwen35-122b\nserve:\n  env:\n    VLLM_APY_KEY: {SECRET}\n"
    )
    errors = cli("check", "-r", file, expect=2).stderr
    assert "Did you mean VLLM_API_KEY" in errors and SECRET not in errors


def test_only_the_command_line_exposes_a_server_and_then_with_a_key(tmp_path):
    file = recipe(tmp_path, serve={"args": {"host": "0.0.0.0", "gpu-memory-utilization": None}})
    argv = planned("-r", file)["nodes"][0]["argv"]
    assert values(argv, "--host") == ["127.0.0.1"] and values(argv, "--gpu-memory-utilization") == [
        "0.8"
    ]
    for options in (["--host", "::"], ["--", "--host=0.0.0.0"]):
        argv = planned(*options)["nodes"][0]["argv"]
        assert "VLLM_API_KEY" in argv and values(argv, "--middleware")


def test_each_image_has_its_own_caches(tmp_path):
    def home(*options):
        mounts = values(planned(*options)["nodes"][0]["argv"], "-v")
        return next(mount for mount in mounts if mount.endswith(":/home/sparkbuild"))

    mod = tmp_path / write_mod(tmp_path, "m", "true")
    stock = recipe(tmp_path, build={"patches": []})
    assert home() == home("-r", "gemma4-26b")
    assert len({home(), home("-r", stock), home("--apply-mod", mod), home("-t", "a:1")}) == 4


def test_what_would_block_a_launch_is_listed(tmp_path):
    file = recipe(tmp_path, build={"mods": ["./gone"]}, serve={"args": {"tensor-parallel-size": 2}})
    plan = planned("-r", file, "--apply-mod", "absent", "--gpu-mem", 0.2)
    assert [node["host"] for node in plan["nodes"]] == ["<node-0>", "<node-1>"]
    for blocker, word in zip(
        plan["blockers"], ["gone", "absent", "2 nodes", "weights"], strict=True
    ):
        assert word in blocker


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--solo -n a", "contradict"),
        ("--solo --tp 2", "Use --nodes"),
        ("-r qwen35-397b -n a,b", "needs 4 nodes"),
        ("-r vllm-0.34", "names no model"),
        ("-n a,a", "named twice"),
        ("-n a,-oProxyCommand=id", "not a node's name"),
        ("-n a:2222", "ssh/config"),
        ("--name ../x", "cannot name"),
        ("--host example", "not an IP address"),
        ("--port 70000", "1 to 65535"),
        ("--gpu-mem 80", "fraction"),
        ("--gpu-mem nan", "fraction"),
        ("--tp 0", "1 or more"),
        ("-e MAX_JOBS=20", "1 or 2"),
        ("-e VLLM_HOST_IP=0.0.0.0", "--eth-if"),
        ("-e NOT_SET_ANYWHERE", "not set here"),
        ("-v nowhere", "not a mount"),
        ("--ignore memry", "Did you mean memory"),
        ("gemma4-26b glm47-4x", "glm47-4x"),
        ("-- --enable-prefx-caching", "Did you mean enable-prefix-caching"),
        ("-t theirs -- --hos 0.0.0.0", "Did you mean host"),
        ("-t theirs -- --dry-run", "before the --"),
        ("-- --grpc", "API key"),
        ("-- --config x.yaml", "serve.args"),
        ("-- --port.x 1", "no fields"),
        ("-- --chat-template ./typo.jinja", "there is no"),
        ("--solo -- --prefill-context-parallel-size 2", "Use --nodes"),
        ("-- --revision ../../x", "not a revision"),
        ('-- --hf-overrides {"a":', "not valid JSON"),
    ],
)
def test_mistakes_are_named(options, message):
    assert message in cli("launch", "--dry-run", *options.split(), expect=2).stderr


def test_a_recipes_field_that_cannot_take_effect_is_refused_on_its_line(tmp_path):
    file = write(
        tmp_path / "r.yaml",
        "extends: qwen35-122b\nserve:\n  args:\n    nnodes: 2\n  env:\n    HOME: /x\n",
    )
    problems = cli_json("launch", "-r", file, "--dry-run", expect=2)["problems"]
    assert [problem["line"] for problem in problems] == [4, 6]


def test_flags_pasted_from_a_forum_mean_what_they_meant():
    pasted = ["\u2013speculative-config", "\u2018{\u201cmethod\u201d:\u201cmtp\u201d}\u2019"]
    assert planned("--", *pasted) == planned("--", "--speculative-config", '{"method":"mtp"}')


@pytest.mark.parametrize("spelling", ["t.jinja", "./t.jinja", "~/t.jinja", "{home}/t.jinja"])
def test_a_file_is_mounted_however_its_path_is_spelled(spelling):
    file = write(Path.home() / "t.jinja", "{{ x }}")
    flags = ("--chat-template", spelling.format(home=Path.home()), "--lora-modules", "a=./t.jinja")
    argv = planned("--", *flags, cwd=Path.home())["nodes"][0]["argv"]
    [inside] = values(argv, "--chat-template")
    assert f"{file}:{inside}:ro" in argv and f"a={inside}" in argv


def test_a_fixed_cache_claims_only_what_it_uses():
    argv = planned("-r", "gemma4-26b", "--", "--kv-cache-memory-bytes", "4G")["nodes"][0]["argv"]
    assert values(argv, "--gpu-memory-utilization") == ["0.29"]


json_values = st.recursive(
    st.text() | st.integers() | st.booleans(),
    lambda inner: st.dictionaries(st.text(), inner) | st.lists(inner),
    max_leaves=5,
)


@given(st.text(), st.dictionaries(st.text(), json_values))
def test_any_text_stays_one_argument_through_a_remote_shell(text, config):
    words = [*arguments.words({"chat-template": text, "hf-overrides": config}, LOCK.vllm)]
    assert shlex.split(ssh.command("a", words)[-1]) == words
    assert words[:-2] in (["--chat-template", text], [f"--chat-template={text}"])
    assert json.loads(words[-1]) == config


@given(
    st.lists(
        st.sampled_from(
            ["--seed", "-tp", "2", "-1", "--", "=", "--a.b", "-O3", "{", "", "--host=", "-cc.x+"]
        )
        | st.text(max_size=4)
    )
)
def test_any_words_for_vllm_are_parsed_or_refused(words):
    try:
        settings = arguments.merge(arguments.parse(words, LOCK.vllm, may_have_more=False))
    except UsageError as error:
        assert error.remedy
    else:
        assert set(settings) <= set(LOCK.vllm.flags)


def test_the_prebuilt_twin_changes_only_the_image(capsys):
    plain = decide(Options("qwen35-122b-2x", solo=True))
    assert "--solo: using" in capsys.readouterr().err
    twin = plain.prebuilt()
    built = cli_json("build", "-r", "qwen35-122b-2x", "--prebuild", "--dry-run")
    assert plain.image != twin.image == built["image"]
    assert replace(twin, image_choice=plain.image_choice) == plain
    assert capsys.readouterr().err == ""

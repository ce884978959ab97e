"""The real Compose and the real LiteLLM run what `export` writes, with real vLLM on the CPU."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import requests
import uv
from rig import cpu, wait_for
from support import NATIVE, cli, cli_json, docker, write

from .models import CHAT, ONE_PROCESS, snapshot_of

pytestmark = [pytest.mark.full, pytest.mark.sweep]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
KEY = "key-5f1c0de5ecret"
MASTER_KEY = "sk-ma5ter-5f1c0de5ecret"
AWKWARD = "$HOME ${X:-y} $$ $ 'a' \"b\" #c: \\ é\nno"
SERVED_NAME = "chat $HOME"
# LiteLLM would fetch each of these from its makers.
LOCAL = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in (*LOCAL, "POLICY_TEMPLATES")}
NO_GPU = "services: {talker: {deploy: !reset null}}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def compose(tmp_path):
    """The machine's own, or else conda-forge's."""
    if not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
        return ["docker", "compose"]
    if not shutil.which("micromamba"):
        pytest.skip("it needs Docker's compose plugin, or micromamba to install Compose")
    prefix = tmp_path / "compose"
    cli("create", "-y", "-p", prefix, "-c", "conda-forge", "docker-compose", program="micromamba")
    return [str(prefix / "bin/docker-compose")]


@pytest.fixture
def litellm(tmp_path):
    venv = tmp_path / "litellm"
    cli("venv", "--python", sys.executable, venv, program=uv.find_uv_bin())
    cli("pip", "install", "--python", venv, "litellm[proxy]>=1.116", program=uv.find_uv_bin())
    return venv / "bin/litellm"


@pytest.fixture
def options(cpu_stack, tmp_path, made_up_gpu, real_hub_cache):
    def for_server(name, model, args):
        serve = {"args": cpu.ARGS | args, "env": cpu.ENV | ONE_PROCESS | {"NOTE": AWKWARD}}
        recipe = {"extends": str(cpu_stack[0]), "model": model, "serve": serve}
        file = write(tmp_path / f"{name}.yaml", json.dumps(recipe))
        return file, "--platform", NATIVE, "--port", free_port(), "--gpu-mem", 0.3

    yield for_server
    names = "--filter=name=^sparkbuild-(talker|embedder)$"
    if left := docker("ps", "--all", "--quiet", names).split():
        docker("rm", "--force", *left)


@contextmanager
def gateway(litellm, config, variables):
    """Yields a function that asks LiteLLM, by default with its own key."""
    port = free_port()
    command = [litellm, "--config", config, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--telemetry", "False"]
    env = {"PATH": os.environ["PATH"], "HOME": str(config.parent), **OFFLINE, **variables}

    def ask(path, body=None, key=MASTER_KEY):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        method = "POST" if body else "GET"
        return session.request(method, f"http://127.0.0.1:{port}{path}", json=body, headers=headers)

    def is_up():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return ask("/health/liveliness").ok

    with requests.Session() as session, subprocess.Popen(command, env=env) as process:
        session.trust_env = False
        try:
            wait_for(is_up, 600)
            yield ask
        finally:
            process.kill()


def test_one_server_from_compose_and_one_from_launch_answer_through_litellm(
    options, compose, litellm, tmp_path
):
    key = {"VLLM_API_KEY": KEY}
    snapshot_of(CHAT)
    talker = options("talker", CHAT, {"served-model-name": SERVED_NAME})
    file = tmp_path / "compose.yaml"
    file.write_text(cli("export", "compose", *talker, "--restart", env=key).stdout)
    assert KEY not in file.read_text()
    program, *words = [*compose, "-f", file, "-f", write(tmp_path / "no-gpu.yaml", NO_GPU)]
    assert "VLLM_API_KEY" in cli(*words, "up", "-d", program=program, expect=1).stderr
    cli(*words, "up", "--wait", program=program, env=key)
    assert docker("exec", "sparkbuild-talker", "printenv", "NOTE") == AWKWARD
    [checked] = cli_json("status", "talker", "--check")["deployments"]
    assert checked["state"] == "ready"
    assert "in use by talker" in cli("models", "--remove", CHAT, expect=3).stderr

    embedder = options("embedder", EMBEDDER, {"max-model-len": 128})
    cli("launch", "-d", *embedder, "--ignore", "rehearsal")
    config = tmp_path / "litellm.yaml"
    config.write_text(cli("export", "litellm", env=key).stdout)
    assert KEY not in config.read_text()
    variables = {"SPARKBUILD_KEY_TALKER": KEY, "LITELLM_MASTER_KEY": MASTER_KEY}
    with gateway(litellm, config, variables) as ask:
        assert {each["id"] for each in ask("/v1/models").json()["data"]} >= {SERVED_NAME, EMBEDDER}
        question = {"role": "user", "content": "What is the capital of Italy?"}
        chat = {"model": SERVED_NAME, "messages": [question], "temperature": 0, "max_tokens": 16}
        assert ask("/v1/chat/completions", chat, key=None).status_code == 401
        [choice] = ask("/v1/chat/completions", chat).json()["choices"]
        assert "Rome" in choice["message"]["content"]
        [vector] = ask("/v1/embeddings", {"model": EMBEDDER, "input": "Hi"}).json()["data"]
        assert len(vector["embedding"]) == 384
        for name in (SERVED_NAME, EMBEDDER):  # Each is probed in the way that its mode says.
            health = ask(f"/health?model={name}").json()
            assert (health["healthy_count"], health["unhealthy_count"]) == (1, 0), health

    cli(*words, "down", program=program, env=key)
    assert "talker" not in [each["name"] for each in cli_json("status")["deployments"]]

"""`new` sizes by the image's own vLLM, and what it writes serves."""

import json
import socket

import pytest
from rig import cpu
from support import NATIVE, cli, cli_json, write

from .models import CHAT, ONE_PROCESS

pytestmark = pytest.mark.full

# In BF16, its matrices have 3.8 GiB, and one token's cache has 1 MiB.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "num_attention_heads": 512,
    "head_dim": 128,
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "vocab_size": 112_000,
    "max_position_embeddings": 131_072,
}


def test_a_configuration_alone_is_sized_by_rehearsal(built, tmp_path):
    folder = write(tmp_path / "model/config.json", json.dumps(CONFIG)).parent
    written = cli_json("new", folder, "--image", built["image"])
    assert written["notices"][0] == "Sized for one Spark by rehearsal."
    assert "#   quantization: online\n" in written["yaml"]  # Only offered.
    args = written["recipe"]["serve"]["args"]
    assert (args["max-model-len"], args["gpu-memory-utilization"]) == (65_536, 0.8)
    assert "3.8 GiB of weights" in written["yaml"] and "takes 64.0 GiB" in written["yaml"]


def test_a_model_is_launched_by_its_name(cpu_stack, made_up_gpu, real_hub_cache):
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    options = ["--solo", "-d", "--image", cpu_stack[1], "--platform", NATIVE, "--port", port]
    options += [f"--env={name}={value}" for name, value in (cpu.ENV | ONE_PROCESS).items()]
    flags = [f"--{name}" if each is True else f"--{name}={each}" for name, each in cpu.ARGS.items()]
    started = cli_json("launch", CHAT, *options, "--", *flags)
    cli("stop", started["name"])
    assert started["name"] == "smollm2-135m-instruct"
    assert started["output"].startswith("2 known answers are right")

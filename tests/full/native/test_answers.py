"""`bench` compares the answers of a real model, on the real vLLM."""

import json
import shutil

import pytest
from rig import cpu
from support import NATIVE, cli_json, write

from sparkbuild.node import weights

from .models import CHAT, ONE_PROCESS, snapshot_of

pytestmark = [pytest.mark.full, pytest.mark.sweep]

SMALL = ("--solo", "--offline", "--port", 18434, "--pp", 64, "--tg", 16, "--runs", 1, "--rounds", 2)
# The low byte of a BF16 number ends with its seven bits of mantissa. This keeps two of them, and
# takes the middle of what is lost.
ROUNDED = bytes((byte & 0b1110_0000) | 0b1_0000 for byte in range(256))


def round_projections(shard):
    content = bytearray(shard.read_bytes())
    start = weights.LENGTH_BYTES + weights.header_length(bytes(content[: weights.LENGTH_BYTES]))
    for name, tensor in json.loads(content[weights.LENGTH_BYTES : start]).items():
        if name.endswith("_proj.weight"):
            assert tensor["dtype"] == "BF16"
            first, end = tensor["data_offsets"]
            low_bytes = slice(start + first, start + end, 2)
            content[low_bytes] = content[low_bytes].translate(ROUNDED)
    shard.write_bytes(content)


@pytest.fixture
def against_original(cpu_stack, tmp_path, made_up_gpu, real_hub_cache):
    def recipe(name, model):
        serve = {"args": cpu.ARGS, "env": cpu.ENV | ONE_PROCESS}
        content = {"extends": str(cpu_stack[0]), "model": str(model), "serve": serve}
        return write(tmp_path / f"{name}.yaml", json.dumps(content))

    def measure(change):
        copy = shutil.copytree(snapshot_of(CHAT), tmp_path / "copy")
        change(copy / "model.safetensors")
        sides = ("-r", recipe("copy", copy), "--against", recipe("original", CHAT))
        result = cli_json("bench", *sides, "--platform", NATIVE, *SMALL)
        print(json.dumps(result["answers"]), *result["findings"], sep="\n")
        assert result["precision"] == ["model"]
        return result["answers"][1]

    return measure


def test_coarsely_rounded_weights_give_worse_answers(against_original):
    found = against_original(round_projections)
    assert found["verdict"] == "worse"
    assert 0.5 < found["agreement"] < 0.98


def test_an_exact_copy_gives_the_same_answers(against_original):
    found = against_original(lambda shard: None)
    assert found["verdict"] == "no measurable difference"
    assert found["ratio"]["value"] == pytest.approx(1, abs=1e-4) and found["agreement"] > 0.999

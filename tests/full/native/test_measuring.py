"""`bench` on real containers through the real llama-benchy, and tuned tiles in the real vLLM."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from rig import cpu
from support import NATIVE, ROOT, SPARKBUILD, cli, cli_json, docker, in_image, read_until, write

from sparkbuild.bench import gpu_jobs
from sparkbuild.formats.tiles import FP8, Layer, Tile

from .models import CHAT, ONE_PROCESS

pytestmark = pytest.mark.full

LAYER = Layer(128, 8, 2816, 704, FP8)
SMALL = ("--solo", "--offline", "--port", 18432, "--pp", 64, "--tg", 16, "--runs", 1, "--rounds", 2)


@pytest.fixture
def recipe(built, native_recipe, tmp_path, made_up_gpu, real_hub_cache, remove_new_images):
    def written(serve=(), extends=native_recipe, **build):
        content = {
            "extends": str(extends),
            "model": CHAT,
            "build": build,
            "serve": dict(serve),
        }
        return "-r", write(tmp_path / "mine.yaml", json.dumps(content)), "--platform", NATIVE

    return written


def test_a_real_server_is_measured(recipe, cpu_stack):
    own = recipe({"args": cpu.ARGS, "env": cpu.ENV | ONE_PROCESS}, extends=cpu_stack[0])
    result = cli_json("bench", *own, *SMALL, "--rounds", 1)
    [[start]] = result["rounds"]
    assert start["output"].startswith("2 known answers are right, and")
    assert {figure["metric"] for figure in result["figures"]} == {"prefill", "decode"}
    assert all(figure["tokens_per_second"] > 0 for figure in result["figures"])


@pytest.mark.sweep
def test_a_real_server_against_its_stock_twin(recipe, cpu_stack):
    own = recipe({"args": cpu.ARGS, "env": cpu.ENV | ONE_PROCESS}, extends=cpu_stack[0])
    done = cli("bench", *own, *SMALL, "--against", "stock", "--json")
    turns = [
        line.partition(": ")[2] for line in done.stderr.splitlines() if line.startswith("Round")
    ]
    assert turns == ["stock", "mine", "mine", "stock"]
    result = json.loads(done.stdout)
    stock, mine = (each["image"] for each in result["contenders"])
    assert "_sparkbuild_C" in in_image(mine, "find /usr/local -name '_sparkbuild_C*'")
    assert not in_image(stock, "find /usr/local -name '_sparkbuild_C*'")
    assert result["machines"][0]["driver"] == "580.95.05"
    [output] = {start["output"] for each in result["rounds"] for start in each}
    assert output.startswith("2 known answers are right, and")
    assert all(figure["tokens_per_second"] > 0 for figure in result["figures"])
    assert "never reaches the patched kernels" in Path(result["files"]["html"]).read_text()
    assert not docker("ps", "--all", "--quiet", "--filter=name=sparkbuild-bench")


def test_a_sweep_resumes_counts_tokens_and_writes_its_winner(recipe, tmp_path):
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "moe_backend": None}
    serve = {"args": {"speculative-config": speculation}}
    serve["args"]["max-model-len"] = 8192  # All that the model takes.
    serve["env"] = cpu.ENV  # Or launch would rehearse, and compile the modules for a GPU.
    own = recipe(serve, mods=[str(ROOT / "scripts/rig/stand-in")])
    options = [*map(str, (*own, *SMALL, "--no-verify", "--sweep", "speculative-tokens=0,1"))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([SPARKBUILD, "bench", *options], **pipes) as first:
        read_until(first, "Round 2")
        first.send_signal(signal.SIGINT)
        first.communicate()
    done = cli("bench", *options, "--json")
    assert "Round 1" not in done.stderr and "Round 2" in done.stderr
    result = json.loads(done.stdout)
    # 36 tokens in at least 0.9 s. Counting chunks would give under 10 a second.
    slow = next(f for f in result["figures"] if f["metric"] == "decode")
    assert 10 < slow["tokens_per_second"] < 45
    assert [start["acceptance"] for start in result["rounds"][0]] == [[], [0.75]]
    best = cli_json("check", result["winner"]["recipe"])["recipe"]["serve"]["args"]
    assert best["speculative-config"] == {"method": "ngram", "num_speculative_tokens": 1}


def test_tuned_tiles_are_compiled_for_their_exact_size(recipe, tmp_path):
    name = LAYER.file_name("NVIDIA GB10")
    write(tmp_path / name, json.dumps({"64": Tile(64, 128, 128, 1, 4, 4).config()}))
    result = cli_json("build", *recipe(moe_configs=[name]))
    [check] = (each for each in result["verification"]["checks"] if each["name"] == "tiles")
    assert [*check["facts"]["bytes"].values()] == [73_728]
    # A mod gets round the estimate of `check`, and not round this.
    big = json.dumps({"64": Tile(128, 256, 128, 1, 8, 4).config()})
    write(tmp_path / "big/run.sh", f"#!/bin/sh\necho '{big}' > $VLLM_TUNED_CONFIG_FOLDER/{name}\n")
    assert (
        "needs 147,456 B"
        in cli("build", *recipe(moe_configs=[name], mods=["big"]), expect=6).stdout
    )


def test_tune_reaches_the_gpus_door(recipe):
    own = recipe()
    write(own[1], own[1].read_text().replace(CHAT, "RedHatAI/gemma-4-26B-A4B-it-FP8-dynamic"))
    assert "CUDA finds no GPU" in cli("tune", *own, expect=7).stderr


def test_the_server_takes_our_kernel_only_from_the_measured_batch(built):
    script = """
import os, torch
from vllm import sparkbuild_gate
from vllm.model_executor.layers.fused_moe.experts.triton_cutlass_moe import TritonOrCutlassExperts
sparkbuild_gate.is_open_here = lambda: True
class Named(str):
    def workspace_shapes(self, *_): return self
both = object.__new__(TritonOrCutlassExperts)
both.is_sm100, both.experts, both.fallback_experts = True, Named("o"), Named("t")
for first in ("", "4", "64", "never"):
    os.environ["SPARKBUILD_FP8_FROM_BATCH"] = first
    chosen = [both._select_experts_impl(torch.empty(m, 1), None, None) for m in (1, 8, 63, 64)]
    assert chosen == [both.workspace_shapes(m, *[0] * 7) for m in (1, 8, 63, 64)]
    print("".join(chosen), end=" ")
"""
    said = in_image(built["image"], 'python -c "$SCRIPT"', f"--env=SCRIPT={script}")
    assert said.endswith("ttoo tooo ttto tttt")


@pytest.mark.sweep
def test_the_kernel_benchmark_compiles_in_the_image(built):
    """Its smallest unit."""
    script = """
import ctypes, pathlib
from sparkbuild.inside.tuning import gemms
gemms.units = lambda every=gemms.units(): {"mxfp8_dense": every["mxfp8_dense_128x128"]}
[library] = gemms.compiled(pathlib.Path("/sparkbuild"), "sm_121f", pathlib.Path("/tmp/own"))
names = [name for name, _ in gemms.block_scaled.kernels(str(library))]
print(sum(hasattr(ctypes.CDLL(library), name + "_timed") for name in names))
"""
    options = (*gpu_jobs.MOUNTS, f"--env=SCRIPT={script}")
    assert in_image(built["image"], 'python -c "$SCRIPT"', *options).endswith("\n2")

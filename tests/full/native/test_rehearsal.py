"""The image's own vLLM is rehearsed on a made-up GB10. The models' files are reconstructed."""

import json
import re

import pytest
from support import NATIVE, ROOT, cli, cli_json, write

from sparkbuild.launch import choices
from sparkbuild.launch.decision import decide
from sparkbuild.launch.options import Options
from sparkbuild.launch.rehearsal import answers, question
from sparkbuild.node import hub_cache

from .probing import probe
from .reconstructed import QWEN, nvfp4, write_shipped, write_without_weights

pytestmark = pytest.mark.full

CLOSED_PORT = "127.0.0.1:9"  # Stands for NVIDIA's server, in a container with no network.
FP8_KERNEL = "CutlassFP8ScaledMMLinearKernel"
# Each with its backends, its block if linear attention decides that, and our kernels.
RECIPES = {
    "qwen35-122b": ("FLASHINFER", "FLASHINFER_CUTLASS", 4288, "k64-tiles"),
    "qwen35-122b-fast": ("FLASHINFER", "FLASHINFER_CUTLASS", 4288, "k64-tiles"),
    "qwen35-122b-2x": ("FLASHINFER", "FLASHINFER_CUTLASS", 4288, "k64-tiles"),
    "qwen35-397b": ("FLASHINFER", "FLASHINFER_CUTLASS", 2112, "k64-tiles"),
    "gemma4-26b": ("TRITON_ATTN", "VLLM_CUTLASS", None, "fp8-grouped-gemm"),
    "glm47-4x": ("FLASHINFER", "VLLM_CUTLASS", None, "fp8-grouped-gemm"),
}

SMALL = {"num_hidden_layers": 4, "hidden_size": 1024, "vocab_size": 32000}
DENSE = SMALL | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 4096}
IN_LAYERS = 4 * 1024 * (2 * 1024 + 2 * 256 + 3 * 4096)  # DENSE's numbers that can be quantised.
TABLE = 2 * 32000 * 1024  # The bytes of its embeddings, and of its head.
PROJECTIONS = [f"self_attn.{each}_proj" for each in "qkvo"]
PROJECTIONS += [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
PACKED = [(f"model.layers.{n}.{name}.qweight", "I32") for n in range(4) for name in PROJECTIONS]
FOUR_BITS = {"bits": 4, "group_size": 128}
# Each with the bytes that one of those numbers takes, scales included.
FORMATS = {
    "bf16": (None, 2),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "dynamic"}, 1),
    "nvfp4": (nvfp4(), 0.5625),
    "awq": ({"quant_method": "awq", "zero_point": True, **FOUR_BITS}, 0.52),
    "gptq": ({"quant_method": "gptq", "sym": True, "desc_act": False, **FOUR_BITS}, 0.516),
}
OTHERS = {
    "mxfp4": SMALL
    | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "latent": SMALL | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"},
}
WITH_AN_OFFER = ("qwen35-122b", "bf16", "split", "fp8")  # Each may take a second rehearsal.


def deployment_of(name):
    return decide(Options(recipe=name))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    write_shipped(folder)
    return folder


@pytest.fixture(scope="module")
def outputs(built, hub, tmp_path_factory):
    """In one container, as importing vLLM is most of a rehearsal."""
    models = tmp_path_factory.mktemp("models")
    cases = {name: (question.command_of(deployment_of(name)), {}) for name in RECIPES}
    for name, (quantization, _) in FORMATS.items():
        config = DENSE | {"quantization_config": quantization} if quantization else DENSE
        write_without_weights(models / name, config, PACKED if name in ("awq", "gptq") else ())
    for name, config in OTHERS.items():
        write_without_weights(models / name, config)
    for name in (*FORMATS, *OTHERS):
        cases[name] = (["serve", f"/models/{name}", "--max-model-len=2048"], {})
    split = ["-pp=2", "-tp=2", "--nnodes=4", "--node-rank=0"]
    cases["split"] = ([*cases["bf16"][0], *split], {})
    cases["quantised as it loads"] = ([*cases["bf16"][0], "--quantization=fp8"], {})
    cases["no such backend"] = ([*cases["mxfp4"][0], "--moe-backend=flashinfer_trtllm"], {})
    cases["without our variable"] = (cases["qwen35-122b"][0], {"VLLM_HAS_FLASHINFER_CUBIN": "0"})

    for name in WITH_AN_OFFER:
        cases[name] = (*cases[name], True)

    variables = question.variables_of(deployment_of("qwen35-122b")) | {
        "VLLM_TARGET_DEVICE": "cuda",
        "FLASHINFER_CUBINS_REPOSITORY": f"http://{CLOSED_PORT}",
        "PYTHONPATH": "/code",
    }
    options = [f"--env={name}={value}" for name, value in variables.items()]
    options += [
        f"--volume={ROOT}/src/sparkbuild:/code/sparkbuild:ro",
        f"--volume={hub}:{hub_cache.IN_CONTAINER}:ro",
        f"--volume={models}:/models:ro",
        f"--volume={write(models / 'cases.json', json.dumps(cases))}:/cases.json",
    ]
    return probe(built["image"], "python /probes/rehearsals.py", *options)


def accepted(output):
    rehearsal = answers.read_output(output)
    assert rehearsal.accepted and not rehearsal.untried, output[-3000:]
    return rehearsal


@pytest.mark.parametrize("name", RECIPES)
def test_a_shipped_recipe_gets_its_backends_and_lists_its_modules(outputs, name):
    attention, moe, block, ours = RECIPES[name]
    rehearsal = accepted(outputs[name])
    deployment = deployment_of(name)
    assert rehearsal.backends["attention"] == [attention]
    assert rehearsal.backends["moe"][0] == moe
    assert rehearsal.our_kernels == [ours]
    assert rehearsal.cudagraph_mode == "FULL_AND_PIECEWISE"
    assert sorted(rehearsal.modules) == deployment.modules
    assert "connects to" not in outputs[name]
    assert rehearsal.chunks_end_on_blocks == bool(block)
    if block:
        assert rehearsal.block_size == block
        least = choices.whole_blocks(deployment, block)
        assert least <= deployment.chunk < least + block // 4


def test_the_fast_recipe_reads_under_8_gb_and_is_what_a_rehearsal_offers(outputs):
    usual = accepted(outputs["qwen35-122b"])
    fast = accepted(outputs["qwen35-122b-fast"])
    assert fast.gb_per_token < 8 < usual.gb_per_token
    halved = usual.read_by_part["linear_attention"] / 2
    assert fast.read_by_part == pytest.approx(
        usual.read_by_part | {"linear_attention": halved}, 0.01
    )
    assert usual.offer.read == sum(fast.read_by_part.values())
    # The offer's own rehearsal stays out of the answer.
    assert set(fast.backends["dense"]) - set(usual.backends["dense"]) == {FP8_KERNEL}


def test_an_unquantised_model_is_offered_fp8_and_a_quantised_one_nothing(outputs):
    offer = accepted(outputs["bf16"]).offer
    assert offer.args["quantization"] == "online"
    assert offer.read == pytest.approx(IN_LAYERS + TABLE, rel=0.01)
    split = accepted(outputs["split"]).offer
    assert split.args == offer.args and split.read == pytest.approx(offer.read / 2, rel=0.01)
    assert accepted(outputs["fp8"]).offer is None


def test_without_our_variable_vllm_asks_nvidia_and_loses_graphs(outputs):
    output = outputs["without our variable"]
    assert f"connects to {CLOSED_PORT}" in output
    assert accepted(output).cudagraph_mode in ("NONE", "PIECEWISE")


@pytest.mark.parametrize("name", [*FORMATS, "quantised as it loads"])
def test_each_number_format_has_its_size(outputs, name):
    _, bytes_each = FORMATS.get(name, FORMATS["fp8"])
    rehearsal = accepted(outputs[name])
    [stage] = rehearsal.stages
    in_layers = IN_LAYERS * bytes_each
    assert stage.weights == pytest.approx(in_layers + 2 * TABLE, rel=0.02)
    assert stage.read["mlp"] + stage.read["attention"] == pytest.approx(in_layers, rel=0.02)
    assert stage.read["lm_head"] == TABLE
    assert stage.sequence[2048] == 2048 * 4 * 2 * 2 * 128 * 2


def test_tensor_and_pipeline_parallelism_divide_the_weights_and_the_cache(outputs):
    whole = accepted(outputs["bf16"])
    split = accepted(outputs["split"])
    assert len(split.stages) == 2
    for stage in split.stages:
        assert stage.weights == pytest.approx(whole.stages[0].weights / 4, rel=0.02)
        assert stage.sequence[2048] == whole.stages[0].sequence[2048] / 4
    assert split.gb_per_token == pytest.approx(whole.gb_per_token / 2, rel=0.01)


def test_latent_attention_keeps_one_vector_and_a_window_keeps_less(outputs):
    latent = accepted(outputs["latent"])
    assert "MLA" in latent.backends["attention"][0]
    assert latent.stages[0].sequence[2048] == 2048 * 4 * (512 + 64) * 2
    assert accepted(outputs["mxfp4"]).backends["moe"]
    gemma = accepted(outputs["gemma4-26b"]).stages[0].sequence
    assert gemma[262144] - gemma[131072] == pytest.approx(131072 * 10_240, rel=0.01)


def test_a_refusal_while_the_model_is_built_is_vllms_own(outputs):
    rehearsal = answers.read_output(outputs["no such backend"])
    assert rehearsal.refused and "TRTLLM" in rehearsal.message.upper()


@pytest.fixture
def own_recipe(built, native_recipe, hub, tmp_path, monkeypatch):
    """qwen35-122b with no list of modules, on the tests' image."""
    monkeypatch.setenv("HF_HUB_CACHE", str(hub))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return native_recipe


def test_a_rehearsal_is_kept_and_plan_and_launch_follow_it(own_recipe):
    assert cli_json("plan", "-r", own_recipe)["source"] == "its files"
    found = cli_json("rehearse", "-r", own_recipe)
    assert (found["model"], found["our_kernels"]) == (QWEN, ["k64-tiles"])
    # The speculative head is in BF16, and on Triton.
    assert found["module_kernels"]["moe-nvfp4"] == ["nvfp4 x nvfp4 to bfloat16"]
    assert found["weights_gib"] == pytest.approx(75.9, rel=0.02)  # As owners report.
    assert found["gb_per_token"] == pytest.approx(10.8, rel=0.02)
    assert found["gb_per_token_by_part"]["linear_attention"] == pytest.approx(6.4, rel=0.02)
    assert (found["fits"], found["ceiling_tokens_per_second"]) == (False, None)  # An RTX 5090.

    again = cli("rehearse", "-r", own_recipe, "--gpu-mem", "0.9")
    assert "rehearsing" not in again.stderr
    assert re.search("sparkbuild's kernels +reached: the K=64 tiles", again.stdout)
    planned = cli_json("plan", "-r", own_recipe)
    assert planned["source"] == "a rehearsal"
    assert planned["fewer_bytes"] == found["fewer_bytes"]
    assert "linear_attn.out_proj: fp8_per_channel" in again.stdout
    assert planned["weights_gib"] == pytest.approx(found["weights_gib"], abs=0.001)
    dry = cli("launch", "-r", own_recipe, "--solo", "--platform", NATIVE, "--dry-run").stdout
    assert "flashinfer/data/aot" in dry  # The modules that it did not list are mounted.


def test_a_refusal_stops_a_launch_and_names_its_line(own_recipe, tmp_path, made_up_gpu):
    write_without_weights(tmp_path / "model", DENSE)
    text = f"""
        extends: {own_recipe}
        model: ./model
        serve:
          args:
            speculative-config: null
            max-model-len: 2048
            enable-chunked-prefill: false
            max-num-batched-tokens: 512
        """
    recipe = write(tmp_path / "refused.yaml", text)
    options = ("-r", recipe, "--solo", "-d", "--platform", NATIVE, "--port", 18432)
    [problem] = cli_json("launch", *options, expect=2)["problems"]
    assert (problem["file"], problem["line"]) == (str(recipe), 8)
    assert "max_num_batched_tokens (512) is smaller than max_model_len" in problem["message"]
    assert "--ignore rehearsal" in problem["suggestion"]


def test_a_launch_holds_its_start_to_the_rehearsal(
    own_recipe, tmp_path, made_up_gpu, remove_new_images
):
    """The scripted server names an attention backend that the real vLLM does not choose here."""
    write_without_weights(tmp_path / "model", DENSE)
    args = {"speculative-config": None, "max-model-len": 2048, "attention-backend": "TRITON_ATTN"}
    content = {"extends": str(own_recipe), "model": "./model", "serve": {"args": args}}
    content["build"] = {"mods": [str(ROOT / "scripts/rig/stand-in")]}
    recipe = write(tmp_path / "followed.yaml", json.dumps(content))
    options = ("-r", recipe, "--solo", "-d", "--platform", NATIVE, "--port", 18433, "--no-verify")
    says = ("-e", "SAY=INFO Using FLASHINFER attention backend")
    launched = cli_json("launch", *options, *says, "--ignore", "modules")
    cli("stop", "followed")
    [attention] = (each for each in launched["rehearsal"] if each["what"] == "attention backend")
    assert (attention["rehearsed"], attention["agrees"]) == (["TRITON_ATTN"], False)
    assert any("differs from its rehearsal" in warning for warning in launched["warnings"])

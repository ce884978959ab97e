"""The host's side of a rehearsal. tests/full/native/test_rehearsal.py has the real vLLM."""

import json

import pytest
from support import cli_json, write, write_cached_model, write_model

from sparkbuild.cluster.topology import LOOPBACK
from sparkbuild.errors import RecipeError, UsageError
from sparkbuild.formats.rehearsal import ACCEPTED, RESULT_PREFIX
from sparkbuild.launch import memory
from sparkbuild.launch.assets import WEIGHTS, Asset
from sparkbuild.launch.decision import decide
from sparkbuild.launch.memory import GIB, SPARK
from sparkbuild.launch.options import Options
from sparkbuild.launch.rehearsal import (
    answers,
    before_launch,
    comparison,
    refusal,
    small_files,
    summary,
)
from sparkbuild.launch.rehearsal.question import assets_of
from sparkbuild.launch.rehearsal.result import Rehearsal, Stage
from sparkbuild.launch.server_log import ServerLog
from sparkbuild.launch.shape import Model
from sparkbuild.launch.site import Site
from sparkbuild.node import folders, weights

pytestmark = pytest.mark.usefixtures("new_home")


def stage(weights_gib=70, gib_for_32k=2):
    sequence = {1 << power: gib_for_32k * GIB >> (15 - power) for power in range(8, 16)}
    return Stage(
        weights=weights_gib * GIB, speculative_weights=0, sequence=sequence, read={"mlp": 10**10}
    )


def rehearsal(**changes):
    found = {"outcome": ACCEPTED, "capability": 121, "stages": [stage()], "context": 32768}
    found |= {"chunk": 2048, "sequences": 256, "block_size": 64}
    return Rehearsal(**found | changes)


@pytest.fixture
def deployment(tmp_path):
    def decided(*flags, args="", extends="vllm-0.34", more="", **options):
        if not (tmp_path / "model").exists():
            write_model(tmp_path / "model")
        text = f"extends: {extends}\nmodel: ./model\n{more}serve:\n  args:\n    seed: 7\n{args}"
        recipe = write(tmp_path / "mine.yaml", text)
        return decide(Options(recipe=str(recipe), vllm=flags, **options))

    return decided


def key_of(deployment):
    return answers.ask(deployment).key


def test_small_files_have_each_shards_header_and_none_of_its_tensors(tmp_path):
    model = write_model(tmp_path / "model")
    write(model / "README.md", "unread")
    files = small_files.gather(Asset(str(model), WEIGHTS), token=None)
    files.make()
    copied = {
        file.name: file.read_bytes() for file in (folders.cached_files() / files.name).iterdir()
    }
    assert copied.keys() == {file.name for file in model.iterdir()} - {"README.md"}
    shard = copied["model-00001-of-00002.safetensors"]
    assert len(shard) == weights.LENGTH_BYTES + weights.header_length(shard)
    assert json.loads(shard[weights.LENGTH_BYTES :])


def test_an_edit_in_a_cached_snapshot_is_noticed(tmp_path):
    snapshot = write_cached_model(tmp_path / "home", write_model(tmp_path / "model"))
    asset = Asset("some/model", WEIGHTS)
    before = small_files.gather(asset, token=None)
    before.make()
    assert (folders.cached_files() / before.name / "refs/main").read_text() == snapshot.name
    (snapshot / "config.json").write_text('{"edited": true}')
    assert small_files.gather(asset, token=None).identity != before.identity


def test_the_key_follows_what_vllm_decides_by_and_nothing_else(deployment, tmp_path):
    usual = key_of(deployment())
    assert key_of(deployment(shorthands=["--port=9", "--gpu-memory-utilization=0.5"])) == usual
    assert key_of(deployment(name="other", ready_timeout=5, env=["VLLM_API_KEY=secret"])) == usual
    changed = {
        key_of(deployment("--kv-cache-dtype=fp8")),
        key_of(deployment(env=["VLLM_BATCH_INVARIANT=1"])),
        key_of(deployment(nodes=["a,b"])),
        key_of(deployment(more="build: {arch: sm_120f}\n")),
    }
    write(tmp_path / "model/config.json", '{"num_hidden_layers": 3}')
    assert len({usual, *changed, key_of(deployment())}) == 6


def test_a_rehearsal_gets_no_secret_no_gpu_and_no_network(deployment, tmp_path):
    key = write(tmp_path / "server.key", "private")
    decided = deployment(f"--ssl-keyfile={key}", env=["VLLM_API_KEY=secret", "HF_TOKEN=hf_secret"])
    assert [asset.source for asset in assets_of(decided)] == [str(tmp_path / "model")]
    argv = answers.ask(decided).run_on(Site("", True, folders.account(), LOOPBACK)).argv
    assert not any(word in " ".join(argv) for word in ("secret", "TOKEN", "server.key", "--gpus"))
    assert argv[argv.index("--network") + 1] == "none"


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("max_num_batched_tokens (512) is smaller than max_model_len (2048).", 6),
        ("num_speculative_tokens:3 must be divisible by n_predict=2", 10),
        ("Selected backend FLASH_ATTN is not valid for this configuration.", 11),
        ("Model architectures ['Unheard'] are not supported for now.", 2),
    ],
)
def test_a_refusal_points_at_the_line_that_it_names(deployment, message, line):
    args = (
        "    max-num-batched-tokens: 512\n    max-model-len: 2048\n    speculative-config:\n"
        "      method: mtp\n      num_speculative_tokens: 3\n    attention-backend: FLASH_ATTN\n"
    )
    error = refusal.error_for(deployment(args=args), message)
    assert isinstance(error, RecipeError)
    assert [(each.line, message in each.message) for each in error.problems] == [(line, True)]


def test_a_refusal_of_a_typed_flag_blames_no_line(deployment):
    error = refusal.error_for(deployment("--block-size=24"), "block_size 24 is not supported")
    assert (type(error), error.remedy) == (UsageError, "Change --block-size.")


def test_a_container_that_dies_is_no_refusal():
    output = "ModuleNotFoundError: the image has no vLLM\n"
    found = answers.read_output(
        f"{output}sparkbuild: the server has ended: it exited with status 1"
    )
    assert not (found.accepted or found.refused) and "the image has no vLLM" in found.message


def test_backends_are_read_as_from_a_real_start():
    output = f'Using FLASHINFER attention backend out of\n{RESULT_PREFIX}{{"outcome": "accepted"}}'
    assert answers.read_output(output).backends["attention"] == ["FLASHINFER"]


def test_the_fullest_stage_decides_the_plan():
    settings = {"gpu-memory-utilization": 0.8}
    found = rehearsal(stages=[stage(70), stage(90)])
    plan = memory.plan_memory([], settings, SPARK, found)
    assert (plan.weights, plan.full_sequences) == (90 * GIB, 1)
    assert found.ceiling == pytest.approx(273 / 20)


def test_suggestions_and_an_automatic_context_use_the_rehearsed_sizes():
    model = Model({}, 70 * GIB, "its files", largest_shard=GIB)
    found = rehearsal(stages=[stage(100, gib_for_32k=32)])
    settings = {"gpu-memory-utilization": 0.92}
    ways = memory.suggest([model], settings, SPARK, found)
    assert ways == ["--max-model-len 4096", "--tp 2"]
    automatic = memory.plan_memory([model], settings | {"max-model-len": "auto"}, SPARK, found)
    assert (automatic.context, automatic.obstacles) == (4096, [])


def test_each_node_gets_its_stage(deployment):
    decided = deployment("-tp=2", "-pp=2", nodes=["a,b,c,d"])
    nodes = summary.as_json(decided, rehearsal(stages=[stage(10), stage(20)]))["nodes"]
    assert [node["weights_gib"] for node in nodes] == [10, 10, 20, 20]


def test_a_shipped_list_of_modules_gives_way_and_the_users_own_does_not(deployment):
    found = rehearsal(modules={"sampling": [], "attention-128": []})
    inherited = deployment(extends="qwen35-122b")
    assert before_launch.following(inherited, found).modules == ["attention-128", "sampling"]
    unfinished = found.model_copy(update={"untried": ["a failure"]})
    assert "moe-nvfp4" in before_launch.following(inherited, unfinished).modules
    own = deployment(more="build: {modules: [page]}\n")
    assert before_launch.following(own, found).modules == ["attention-128", "page", "sampling"]


def test_a_chunk_that_nobody_chose_is_raised_to_hold_a_block(deployment):
    hybrid = rehearsal(block_size=2096, chunks_end_on_blocks=True)
    assert before_launch.following(deployment(), hybrid).chunk == 2096 + 255
    assert before_launch.following(deployment("--max-num-batched-tokens=512"), hybrid).chunk == 512
    assert (
        "max-num-batched-tokens" not in before_launch.following(deployment(), rehearsal()).settings
    )


def test_a_start_is_compared_with_its_rehearsal():
    log = ServerLog()
    log.feed(
        "Model loading took 70.4 GiB memory and 9.07 seconds\n"
        "Available KV cache memory: 24.0 GiB\n"
        "Maximum concurrency for 32,768 tokens per request: 8.00x\n"
    )
    found = rehearsal(backends={"attention": ["FLASHINFER"], "moe": ["MARLIN"], "dense": []})
    started = {"attention": ["FLASHINFER"], "moe": ["TRITON"], "dense": []}
    entries = list(comparison.compare(found, started, log))
    assert [entry["agrees"] for entry in entries] == [True, False, True, False]
    assert list(comparison.surprises(entries)) == [
        "The start differs from its rehearsal in moe backend: TRITON, and not MARLIN.",
        "The start differs from its rehearsal in GiB of cache for a sequence: 3.0, and not 2.0.",
    ]


def test_with_no_hub_a_shipped_recipe_falls_back_to_arithmetic_and_says_so():
    found = cli_json("rehearse", "-r", "qwen35-122b", env={"HF_HUB_OFFLINE": "1"})
    assert (found["rehearsed"], found["source"]) == (False, "reported figures")
    assert "backends" not in found and "assembled" in found["gb_per_token_source"]


def test_a_compressed_cache_is_called_unknown_and_not_refused():
    config = {"num_hidden_layers": 43, "num_attention_heads": 64, "num_key_value_heads": 1}
    config |= {"head_dim": 512, "sliding_window": 128, "compress_ratios": [0, 4, 128]}
    settings = {"gpu-memory-utilization": 0.8, "tensor-parallel-size": 2, "max-model-len": 500_000}
    plan = memory.plan_memory([Model(config, 149 * GIB, "its files")], settings, SPARK)
    assert (plan.kv_per_sequence, plan.obstacles) == (None, [])


def test_an_answer_that_is_cut_short_is_no_refusal():
    found = answers.read_output(f'{RESULT_PREFIX}{{"outcome": "refu')
    assert not (found.accepted or found.refused)

"""`bench` and `tune`, short of servers and GPUs."""

import json
import random
from dataclasses import replace
from html.parser import HTMLParser
from math import exp, log2

import pytest
from simulated import WORKLOAD, simulated
from support import ROOT, cli, write, write_model, write_recipe

from sparkbuild.bench import contenders, gpu_jobs, kernel_report, rounds, serving_report
from sparkbuild.bench.statistics import FASTER, NO_DIFFERENCE, estimate
from sparkbuild.bench.student_t import critical_value
from sparkbuild.bench.verdicts import winner
from sparkbuild.cli.tune import write_tuned
from sparkbuild.errors import UsageError
from sparkbuild.formats.tiles import FP8, SHARED_MEMORY, Layer, Tile
from sparkbuild.image.plan import make_plan
from sparkbuild.inside.tuning import halving
from sparkbuild.launch import arguments
from sparkbuild.launch.decision import decide
from sparkbuild.launch.options import Options
from sparkbuild.recipe import writer
from sparkbuild.recipe.loader import load_recipe

pytestmark = pytest.mark.usefixtures("no_engine", "new_home")

H100 = json.loads((ROOT / "tests/h100.json").read_bytes())
GEMMA = Layer(128, 8, 2816, 704, FP8, per_channel=True)


def verdicts(results):
    return {figure.ratio.verdict for figure in serving_report.figures(results) if figure.ratio}


@pytest.mark.parametrize(
    ("servers", "drift", "least"), [(2, 0, 0.035), (4, 0, 0.03), (2, 0.01, 0.02)]
)
def test_equal_servers_are_called_different_in_about_one_report_of_twenty(servers, drift, least):
    trials = 2000
    wrong = sum(
        verdicts(simulated(n, [1] * servers, drift)) != {NO_DIFFERENCE} for n in range(trials)
    )
    print(servers, drift, wrong / trials)
    assert least < wrong / trials < 0.062


def test_a_real_gain_is_found_and_a_sweep_says_how_sure_it_is():
    assert sum(verdicts(simulated(seed, (1, 1.2))) == {FASTER} for seed in range(200)) > 180
    assert winner(simulated(0, (1, 2, 1)), "decode") == (
        1,
        "b has the fastest decode, measurably ahead of all.",
    )
    assert winner(simulated(0, (1, 2, 2)), "decode")[1].endswith(("from b.", "from c."))


def test_users_text_stays_text():
    label = '<script>alert(1)</script> "x" | [a](b)'
    report = serving_report.report(simulated(0, labels=["a", label]), [])
    tags, texts = set(), []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        handle_data = staticmethod(texts.append)

    Page().feed(report.as_html())
    assert "script" not in tags and {"svg", "circle", "table"} <= tags and label in texts
    assert r'\<script\>alert(1)\</script\> "x" \| \[a\](b)' in report.as_markdown()


def test_the_stock_twin_differs_only_in_its_patches():
    recipe = load_recipe("gemma4-26b")
    twin = contenders.stock_twin(recipe).recipe
    ours, theirs = make_plan(recipe), make_plan(twin)
    assert theirs.inputs == {k: v for k, v in ours.inputs.items() if not k.startswith("patch ")}
    assert theirs.readable_tag(twin) == "sparkbuild:gemma4-26b-stock"


@pytest.mark.parametrize(
    "given", ["speculative-tokens=0..3", "max_num_seqs=4,16", "enforce-eager=true,false", "A=1,2"]
)
def test_a_winners_recipe_serves_what_was_measured(tmp_path, given):
    recipe = load_recipe("qwen35-122b")
    entrants = contenders.sweep(recipe, given)
    decided = rounds.deployments(entrants, Options())
    assert len({(str(each.settings), str(each.env), each.cache) for each in decided}) == len(
        entrants
    )
    for entrant, deployment in zip(entrants, decided, strict=True):
        file = writer.write_child(recipe, tmp_path / "best.yaml", "", serve=entrant.change)
        written = decide(Options(recipe=str(file)))
        assert (written.settings, written.env) == (deployment.settings, deployment.env)
        assert file.read_text().startswith("extends: qwen35-122b\n")
    if "speculative" in given:
        maps = [arguments.as_map(each.settings.get("speculative-config")) for each in decided]
        head = {"method": "mtp", "moe_backend": "triton"}
        assert maps == [{}, *(head | {"num_speculative_tokens": n} for n in (1, 2, 3))]


@pytest.mark.parametrize(
    "given", ["max-num-seqs", "max-nun-seqs=1,2", "max-num-seqs=a,b", "port=1,2"]
)
def test_a_wrong_sweep_is_refused(given):
    with pytest.raises(UsageError):
        contenders.sweep(load_recipe("qwen35-122b"), given)


@pytest.mark.parametrize(
    ("moe", "kernels", "env", "said"),
    [
        ("TRITON", "unused", (), "never reaches the patched kernels: its MoE backend is TRITON"),
        ("TRITON", "off", (), "self-test"),
        ("VLLM_CUTLASS", "on", (), "prefill only"),
        ("VLLM_CUTLASS", "on", ["SPARKBUILD_FP8_FROM_BATCH=4"], "4 tokens or more"),
        ("VLLM_CUTLASS", "on", ["SPARKBUILD_FP8_FROM_BATCH=never"], "never reaches"),
        ("FLASHINFER_CUTLASS", "on", (), "K=64"),
    ],
)
def test_it_says_whether_the_patched_kernel_is_reached(moe, kernels, env, said):
    assert said in rounds.reach(decide(Options("gemma4-26b", env=env)), [moe], kernels, WORKLOAD)


def test_a_tile_that_would_crash_the_server_is_refused(tmp_path):
    name = GEMMA.file_name("NVIDIA GB10")

    def check(config, expect):
        write(tmp_path / name, json.dumps({"triton_version": "3.8.0", "64": config}))
        return cli("check", write_recipe(tmp_path, moe_configs=[name]), expect=expect).stderr

    assert "needs 147,456 B" in check(Tile(128, 256, 128, 1, 8, 4).config(), 2)
    assert "power of two" in check(Tile(48, 64, 128, 1, 8, 4).config(), 2)
    assert "BLOCK_M" in check({"BLOCK_M": 64}, 2)
    check(Tile(64, 128, 128, 1, 8, 4).config(), 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_best_tile_among_few_and_passes_by_those_that_fail(seed):
    choose, asked = random.Random(seed), set()
    best = choose.choice([tile for tile in GEMMA.grid() if tile.m == 64 and tile.n < 256])

    def measure(trials, _):
        asked.update(tile for _, tile in trials)
        distance = {
            t: 1 + sum(abs(log2(a / b)) for a, b in zip(t, best, strict=True)) for _, t in trials
        }
        return {(b, t): float("inf") if t.n == 256 else distance[t] for b, t in trials}

    [ranked] = halving.search(GEMMA, [512], measure).values()
    assert ranked[0] == best and not any(tile.n == 256 for tile in ranked)
    assert len(asked) < len(GEMMA.grid()) / 6
    assert all(GEMMA.shared_memory(tile) <= SHARED_MEMORY for tile in asked)


def test_our_kernel_serves_only_from_where_it_keeps_winning():
    triton = dict.fromkeys((1, 8, 64, 512), 1.0)
    assert halving.crossover(triton, {1: 0.5, 8: 0.99, 64: 0.9, 512: 0.8}) == 64
    assert halving.crossover(triton, {1: 0.5, 8: 0.5, 64: 0.5, 512: 1.1}) is None


def test_each_node_gets_its_share_of_the_experts(tmp_path):
    assert gpu_jobs.layer_of(decide(Options("gemma4-26b"))) == GEMMA
    text = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_model(tmp_path / "model", text_config=text, quantization_config=quantization)
    file = str(write(tmp_path / "a.yaml", "extends: vllm-0.34\nmodel: ./model"))
    layer = gpu_jobs.layer_of(decide(Options(file, vllm=["-tp", "2"])))
    assert layer == Layer(64, 4, 96, 256, FP8, block=128)
    assert layer.file_name("A B", sglang=True).endswith(
        "A_B,dtype=fp8_w8a8,block_shape=[128, 128].json"
    )
    spread = gpu_jobs.layer_of(decide(Options(file, vllm=["-tp", "2", "-ep"])))
    assert spread == replace(layer, experts=32, top_k=2, intermediate=512)
    assert "FlashInfer" in cli("tune", "-r", "qwen35-122b", expect=2).stderr


def test_a_tuning_becomes_files_and_a_recipe(tmp_path, capsys):
    file = write_tuned(load_recipe("gemma4-26b"), GEMMA, H100["tune"], tmp_path)
    recipe, name = load_recipe(str(file), check_serving=True), "E=128,N=704,device_name="
    [(ours, content)] = recipe.moe_configs.items()
    assert ours == f"{name}NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8.json"
    [theirs] = tmp_path.glob("sglang/configs/triton_3_6_0/*,per_channel_quant=True.json")
    assert json.loads(theirs.read_bytes()) == json.loads(content)
    assert Tile.of(json.loads(content)["512"]) == (64, 128, 128, 1, 4, 3)
    assert recipe.settings.serve.env == {"SPARKBUILD_FP8_FROM_BATCH": "never"}
    kernel_report.tuning(H100["tune"]).show()
    assert "beats Triton at no batch size" in capsys.readouterr().out


def test_kernels_are_reported_by_tile_beside_the_published_figures():
    tiles, fp8 = kernel_report.kernels(H100["kernels"], GEMMA).tables
    assert ["dense NVFP4", "1024x2048x1024", "128x128", "18.1", "18.2"] in [
        r[:5] for r in tiles.rows
    ]
    assert {row[-1] for row in tiles.rows} == {"356", "120 to 154", ""}
    assert fp8.rows[-1] == ["experts, batch 256", "83.2", "5.0", ""]


# From SciPy's stdtrit.
@pytest.mark.parametrize(
    ("confidence", "degrees", "expected"),
    [
        (0.95, 1, 12.706204736174694),
        (0.95, 2, 4.302652729749462),
        (0.95, 3, 3.1824463052837078),
        (0.99, 4, 4.604094871349992),
        (0.975, 7, 2.841244248588211),
        (0.999, 9, 4.780912585931217),
        (0.95, 30, 2.0422724563012378),
        (0.99998, 3, 47.92772837600671),
        (0.95, 999, 1.9623414611334493),
    ],
)
def test_students_t_has_its_known_values(confidence, degrees, expected):
    assert critical_value(confidence, degrees) == pytest.approx(expected, rel=1e-9)


def test_comparisons_share_the_risk_of_a_wrong_interval():
    # The logarithms have a mean of 0 and a standard error of 1. Five comparisons need 99% each.
    found = estimate([exp(each) for each in (-3, -1, 0, 1, 3)], comparisons=5)
    assert found.value == pytest.approx(1)
    assert (found.low, found.high) == pytest.approx((exp(-4.604094871), exp(4.604094871)))

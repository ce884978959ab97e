"""`bench --search`, with made-up rehearsals and starts. All between those two is the real code."""

import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import cli, write

from sparkbuild.bench import candidates, measuring, rounds, search
from sparkbuild.bench.contenders import Entrant
from sparkbuild.bench.measuring import Bench
from sparkbuild.bench.results import Answers, Case, MeasuredStart, Passage, Workload
from sparkbuild.cli.bench import _search
from sparkbuild.errors import HostError
from sparkbuild.formats.rehearsal import ACCEPTED, REFUSED
from sparkbuild.image.options import BuildOptions
from sparkbuild.launch.decision import decide
from sparkbuild.launch.memory import GIB
from sparkbuild.launch.options import Options
from sparkbuild.launch.preparation import Prepared
from sparkbuild.launch.rehearsal.result import Rehearsal, Stage
from sparkbuild.recipe.loader import load_recipe

pytestmark = pytest.mark.usefixtures("new_home")

WORKLOAD = Workload(prompt_tokens=[64], output_tokens=16, concurrency=[1], runs=1, rounds=2)
# What each backend multiplies the speed by. vLLM refuses all others.
MOE = {"auto": 1, "flashinfer_cutlass": 1, "marlin": 1.5, "cutlass": 2, "humming": 3}
DAMAGES = "cutlass"
CRASHES = "humming"
BY_DEPTH = (0.7, 0.9, 1.3, 1, 0.9, 0.8)


def depth_of(deployment):
    return deployment.settings.get("speculative-config", {}).get("num_speculative_tokens", 0)


def rehearse(entrant, options=Options()):  # noqa: B008
    deployment = decide(options, recipe=entrant.recipe)
    moe = deployment.settings.get("moe-backend", "auto")
    attention = deployment.settings.get("attention-backend", "FLASHINFER")
    if moe not in MOE:
        return deployment, Rehearsal(outcome=REFUSED, message=f"{moe} is not supported")
    weights = (200 if depth_of(deployment) == 5 else 70) * GIB
    rehearsal = Rehearsal(
        outcome=ACCEPTED,
        capability=121,
        stages=[Stage(weights=weights, speculative_weights=0, sequence={32768: GIB}, read={})],
        context=32768,
        chunks_end_on_blocks=True,
        block_size=4000 + 190 * depth_of(deployment),
        cudagraph_mode="FULL" if attention == "FLASHINFER" else "NONE",
        backends={"moe": [moe.replace("auto", "FlashInfer CUTLASS")], "attention": [attention]},
    )
    return deployment, rehearsal


@pytest.fixture
def starts(monkeypatch):
    """The deployments that were started. A test may set `stops_at` or `speed`."""
    seen = SimpleNamespace(deployments=[], stops_at=None, speed=None)

    def turn(prepared, results, text, scores):
        if len(seen.deployments) == seen.stops_at:
            raise KeyboardInterrupt
        deployment = prepared.deployment
        seen.deployments.append(deployment)
        moe = deployment.settings.get("moe-backend", "auto")
        if moe == CRASHES:
            raise HostError("the server died: an illegal instruction")
        speed = MOE[moe] * BY_DEPTH[depth_of(deployment)]
        speed = seen.speed(speed) if seen.speed else speed
        passage = Passage(tokens="", logprob=-3 if moe == DAMAGES else -2, likeliest=["a"])
        return MeasuredStart(
            backends={"moe": [moe], "dense": [], "attention": []},
            reach="",
            output="",
            cases=[Case(prompt_tokens=64, concurrency=1, prefill=[1], decode=[speed])],
            acceptance=[],
            answers=Answers(passages=[passage] * 3) if scores else None,
        )

    survey = SimpleNamespace(peers=[])
    monkeypatch.setattr(rounds.preparation, "nodes_of", nullcontext)
    monkeypatch.setattr(rounds.preparation, "prepare", lambda own, *_: Prepared(own, survey))
    monkeypatch.setattr(rounds, "_turn", turn)
    monkeypatch.setattr(search, "rehearser", lambda _: rehearse)
    return seen


@pytest.fixture
def searched(starts, capsys):
    def run(recipe="qwen35-122b", kinds=tuple(candidates.SETTINGS)):
        bench = Bench(Options(), WORKLOAD, BuildOptions(), text_file=None, offline=True)
        _search(bench, load_recipe(recipe), list(kinds), "decode", output=None, as_json=True)
        return json.loads(capsys.readouterr().out)

    return run


def test_the_winners_recipe_serves_the_best_that_is_valid_and_no_worse(searched, starts):
    found = searched()
    assert found["winner"]["label"] == "moe-backend=marlin speculative-tokens=2"
    written = decide(Options(found["winner"]["recipe"]))
    assert (written.settings["moe-backend"], depth_of(written)) == ("marlin", 2)
    assert written.settings in [each.settings for each in starts.deployments[-2:]]

    moe, dense, attention, depth, final = found["stages"]
    assert "moe-backend=cutlass is not the winner, as its answers are worse" in moe["finding"]
    assert moe["left_out"]["moe-backend=triton"] == "vLLM refuses it: triton is not supported"
    assert "kernels of moe-backend=auto" in moe["left_out"]["moe-backend=flashinfer_cutlass"]
    assert "illegal instruction" in moe["left_out"]["moe-backend=humming"]
    assert "names no dense backend" in dense["finding"]
    assert "CUDA graphs off" in attention["left_out"]["attention-backend=TRITON_ATTN"]
    assert "does not fit" in depth["left_out"]["speculative-tokens=5"]
    assert final["results"]["answers"][1]["verdict"] == "no measurable difference"
    assert "illegal instruction" in Path(found["files"]["html"]).read_text()

    backends = [each.settings.get("moe-backend", "auto") for each in starts.deployments]
    assert backends.count(CRASHES) == 1 and "triton" not in backends
    assert {each.chunk for each in starts.deployments if depth_of(each) == 4} == {4760 + 7 * 5}


def test_an_interrupted_search_goes_on_and_a_finished_one_starts_afresh(searched, starts):
    starts.stops_at = 4  # After the first round, in which one of the four fails.
    with pytest.raises(KeyboardInterrupt):
        searched(kinds=["moe"])
    starts.stops_at = None
    [begun] = measuring.home().iterdir()
    long_ago = begun.rename(begun.with_name(f"1{begun.name}"))  # A new one may get the old name.
    winner = searched(kinds=["moe"])["winner"]
    assert (winner["label"], Path(winner["recipe"]).parent) == ("moe-backend=marlin", long_ago)
    assert len(starts.deployments) == 4 + 3 + 2 * 2
    assert Path(searched(kinds=["moe"])["winner"]["recipe"]).parent != long_ago


def test_a_gain_that_does_not_come_again_changes_nothing(searched, starts):
    starts.speed = lambda speed: speed if len(starts.deployments) <= 7 else 1
    found = searched(kinds=["moe"])
    assert "marlin has the fastest" in found["stages"][0]["finding"]
    assert found["winner"]["label"] == "qwen35-122b"
    assert "serve" not in Path(found["winner"]["recipe"]).read_text()


def test_another_backend_is_not_held_to_the_recipes_or_forced_on_its_head(searched, tmp_path):
    serve = {"args": {"speculative-config": {"moe_backend": None}}, "expect": {"moe": ["X"]}}
    file = write(tmp_path / "mine.yaml", json.dumps({"extends": "qwen35-122b", "serve": serve}))
    written = decide(Options(searched(str(file), ["moe"])["winner"]["recipe"]))
    assert written.recipe.settings.serve.expect.moe == []
    assert written.settings["speculative-config"]["moe_backend"] == "auto"


def test_memory_decides_nothing_where_the_made_up_gpu_is_too_small_for_the_recipe_itself():
    def on_a_small_gpu(entrant):
        deployment, rehearsal = rehearse(entrant)
        return deployment, rehearsal.model_copy(update={"capability": 120, "gpu_memory": 32 * GIB})

    recipe = Entrant("", load_recipe("qwen35-122b"))
    assert not candidates.field_for(recipe, "speculation", on_a_small_gpu).left_out


def test_what_is_typed_or_absent_is_not_searched():
    recipe = Entrant("", load_recipe("nemotron3-nano"))
    rehearsed = rehearse(recipe, Options(vllm=["--moe-backend=marlin"]))
    assert candidates.why_not("moe", *rehearsed) == "the command line sets --moe-backend"
    assert "no speculative-config" in candidates.why_not("speculation", *rehearsed)
    assert candidates.why_not("attention", *rehearsed) is None


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--only", "moe"], "Give --search too"),
        (["--search", "--against", "stock"], "exclude each other"),
        (["--search", "--rounds", "1"], "Give --rounds 2"),
        (["--search", "--ignore", "rehearsal"], "with --sweep"),
        (["--search", "--only", "mo"], "moe"),
    ],
)
def test_a_search_that_cannot_work_is_refused(words, said):
    assert said in cli("bench", "-r", "qwen35-122b", "--offline", *words, expect=2).stderr

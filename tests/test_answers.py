"""How `bench` compares answers, and what it makes of a ceiling. The servers are made up."""

import json
import random
from dataclasses import replace

import pytest
from simulated import simulated
from support import write

from sparkbuild.bench import (
    ceiling,
    contenders,
    precision,
    quality,
    results,
    rounds,
    scoring,
    serving_report,
    verdicts,
)
from sparkbuild.bench.contenders import Entrant
from sparkbuild.bench.results import Answers, Passage
from sparkbuild.bench.statistics import NO_DIFFERENCE
from sparkbuild.launch.decision import decide
from sparkbuild.launch.options import Options
from sparkbuild.recipe.loader import load_recipe

pytestmark = pytest.mark.usefixtures("new_home")

SPARK = [{"gpu": "NVIDIA GB10", "driver": "580", "machine": "a"}]


def server(split=list, first=(), logprob=-1.0):
    """It echoes as vLLM does: nothing for the first token, and one token of its own at the end."""

    def ask(path, body):
        if body is None:
            return 200, {"data": [{"id": "model"}]}
        tokens = [*first, *split(body["prompt"]), "!"]
        values = [None, *(logprob * len(token) for token in tokens[1:])]
        top = [None, *({token: logprob, "other": 2 * logprob} for token in tokens[1:])]
        logprobs = {"tokens": tokens, "token_logprobs": values, "top_logprobs": top}
        return 200, {"choices": [{"logprobs": logprobs}]}

    return ask


def in_pairs(text):
    return [text[start : start + 2] for start in range(0, len(text), 2)]


def answers(seed=0, loss=0.0, noise=0.0):
    """`loss` is for each of 100 tokens, and `noise` for each passage."""
    chance = random.Random(seed)
    scores = (-200 - 7 * n - 100 * chance.gauss(loss, noise) for n in range(24))
    return Answers(passages=[Passage(tokens="", logprob=x, likeliest=["a"] * 100) for x in scores])


def measured(speeds, *given):
    found = simulated(0, speeds)
    found.precision = ["kv-cache-dtype"]
    for start, each in zip(found.rounds[0], given, strict=True):
        start.answers = each
    return found


def test_each_passage_is_scored_from_the_same_place_whatever_the_tokenizer():
    plain = scoring.score(server()).passages
    assert [each.logprob for each in plain] == [-2 - len(text) for text in scoring.passages()]
    assert scoring.score(server(first=["<|begin_of_text|>"])).passages == plain
    without_a_space = server(lambda text: ["A", "text", *text.removeprefix(scoring.LEAD_IN)])
    assert scoring.score(without_a_space).passages == plain
    coarser = quality.compare(scoring.score(server(in_pairs)).passages, plain, 1)
    assert (coarser.perplexity.value, coarser.agreement) == (1, None)


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        ((400, "no logprobs here"), "HTTP 400: no logprobs here"),
        ((0, "refused"), "no answer"),
        ((200, {"choices": [{"logprobs": None}]}), "does not give the log-probabilities"),
        ((200, "text"), "does not give the log-probabilities"),
    ],
)
def test_a_server_that_cannot_score_says_why(answer, why):
    found = scoring.score(lambda path, body: answer if body else server()(path, body))
    assert not found.passages and why in found.why_not


def test_numbers_that_are_not_numbers_are_no_score_and_huge_ones_do_not_overflow():
    assert "not all numbers" in scoring.score(server(logprob=float("nan"))).why_not
    ruined = scoring.score(server(logprob=-9999))
    found = measured((1, 2), scoring.score(server()), ruined)
    assert "worse, with a perplexity of over +1000%" in serving_report.report(found, []).as_html()


def test_noise_is_seldom_called_worse_and_a_loss_of_twice_its_size_always():
    def called_worse(loss, seeds):
        reference = answers().passages
        found = (quality.compare(answers(n, loss, 0.01).passages, reference, 1) for n in seeds)
        return sum(each.verdict == quality.WORSE for each in found) / len(seeds)

    assert 0.005 < called_worse(0, range(300)) < 0.05
    assert called_worse(0.02, range(50)) == 1
    steady = quality.compare(answers(loss=1e-5).passages, answers().passages, 1)
    assert steady.verdict == NO_DIFFERENCE


@pytest.mark.parametrize(
    ("speeds", "losses", "loser"), [((1, 2), (0, 0.05), "b"), ((2, 1), (0.05, 0), "a")]
)
def test_a_faster_and_worse_side_is_not_the_winner(speeds, losses, loser):
    found = measured(speeds, *(answers(loss=loss) for loss in losses))
    text = serving_report.report(found, []).as_markdown()
    assert f"{loser} is faster, but it is not the winner, as its answers are worse" in text
    best, remark = verdicts.winner(found, "decode")
    assert "ab"[best] != loser and f"{loser} is not the winner" in remark
    assert verdicts.challenge(found, "decode")[0] == 0
    assert serving_report.as_json(found)["answers"][1]["verdict"] in ("worse", "better")


def test_the_fastest_of_those_that_hold_up_wins():
    found = measured((1, 2, 3, 4), answers(), answers(), answers(loss=0.05), Answers(why_not="x"))
    assert verdicts.winner(found, "decode") == (
        1,
        "Of those whose answers hold up, b has the fastest decode, measurably ahead of all. "
        "d is not the winner, as its answers could not be compared. "
        "c is not the winner, as its answers are worse than those of a.",
    )


def test_a_search_asks_only_for_answers_as_good_as_the_recipes():
    found = measured((2, 3, 1), answers(), answers(), answers(loss=-0.05))
    assert verdicts.winner(found, "decode")[0] == 2
    assert verdicts.winner(found, "decode", reference=0)[0] == 1


def test_where_no_side_can_be_scored_the_verdict_says_so():
    best, remark = verdicts.winner(measured((1, 2), *[Answers(why_not="x")] * 2), "decode")
    assert best == 1 and remark.endswith("their answers could not be compared.")


@pytest.mark.parametrize(
    ("swept", "counts"),
    [
        ("kv-cache-dtype=auto,fp8", True),
        ("moe-backend=marlin,cutlass", True),
        ("mamba-ssm-cache-dtype=float32,float16", True),
        ("VLLM_B12X_MOE_FP4_FORCE_A16=0,1", True),
        ("max-num-seqs=4,8", False),
        ("speculative-tokens=0,2", False),
        ("NCCL_DEBUG=INFO,WARN", False),
    ],
)
def test_which_settings_may_change_the_numbers(swept, counts):
    decided = rounds.deployments(contenders.sweep(load_recipe("qwen35-122b"), swept), Options())
    assert precision.differences(decided) == [swept.partition("=")[0]] * counts


@pytest.mark.parametrize(
    ("other", "difference"),
    [("qwen35-122b-fast", "quantization-config"), ("qwen35-122b-int4", "model")],
)
def test_another_checkpoint_or_quantisation_may_change_them(other, difference):
    entrants = [Entrant(name, load_recipe(name)) for name in ("qwen35-122b", other)]
    assert precision.differences(rounds.deployments(entrants, Options())) == [difference]


def test_results_from_before_answers_and_ceilings_still_open(tmp_path):
    old = simulated(0).model_dump(mode="json", exclude_defaults=True) | {"format": 1}
    assert not {"answers", "ceiling", "precision"} & {*old, *old["rounds"][0][0]}
    write(tmp_path / results.FILE, json.dumps(old))
    found = results.read(tmp_path)
    assert simulated(0).continues(found)
    assert [table.title for table in serving_report.report(found, []).tables] == [
        "Speed",
        "Backends",
    ]


def test_only_sparks_have_a_ceiling_and_it_is_that_of_their_number():
    one = decide(Options("qwen35-122b"))
    assert ceiling.of(one, SPARK).tokens_per_second == pytest.approx(25.3, abs=0.1)
    two = ceiling.of(decide(Options("qwen35-122b-2x")), SPARK * 2)
    assert two.tokens_per_second == pytest.approx(50.2, abs=0.1)
    assert ceiling.of(one, [{"gpu": "NVIDIA GeForce RTX 5090"}]) is None
    assert ceiling.of(one, []) is None
    assert ceiling.of(replace(one, settings=one.settings | {"dtype": "float32"}), SPARK) is None


@pytest.mark.parametrize(
    ("concurrency", "acceptance", "most"),
    [(1, [], 25), (1, [0.75, 0.25], 50), (4, [], 100), (32, [], 200), (4, [0.5], 150)],
)
def test_the_ceiling_grows_with_the_tokens_of_a_step(concurrency, acceptance, most):
    found = simulated(0, speeds=[20])
    found.machines = SPARK
    limit = ceiling.of(decide(Options("qwen35-122b")), SPARK)
    for [start] in found.rounds:
        start.ceiling = limit.model_copy(update={"tokens_per_second": 25})
        start.acceptance = acceptance
        start.cases[0].concurrency = concurrency
        start.cases[0].decode = [20]
    prefill, decode = serving_report.as_json(found)["figures"]
    assert prefill["share"] is None
    assert decode["share"]["reached"] == pytest.approx(20 / most)
    text = serving_report.report(found, []).as_markdown()
    assert f"| {most:.1f} | {20 / most:.0%} |" in text and "ceiling is arithmetic" in text

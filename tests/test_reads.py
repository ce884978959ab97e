"""The bytes that a token reads: where `plan` has them from, and the offer of fewer."""

import json
import random
import re
from fnmatch import fnmatchcase

import pytest
import yaml
from support import cli, cli_json, write

from sparkbuild.formats.rehearsal import ACCEPTED
from sparkbuild.inside.rehearsal import targets
from sparkbuild.launch.decision import decide
from sparkbuild.launch.options import Options
from sparkbuild.launch.rehearsal import before_launch, reads
from sparkbuild.launch.rehearsal.result import Rehearsal, Stage
from sparkbuild.recipe import consent, figures
from sparkbuild.recipe.loader import load_recipe

pytestmark = pytest.mark.usefixtures("new_home")


def read_by(recipe="qwen35-122b", **options):
    found = reads.of(decide(Options(str(recipe), **options)))
    return found and round(found.gb_per_token, 1)


def test_on_a_new_machine_plan_has_a_shipped_recipes_figures_and_says_whose_they_are():
    usual = cli_json("plan", "-r", "qwen35-122b")
    assert usual["gb_per_token"] == pytest.approx(10.8, abs=0.05)
    assert usual["ceiling_tokens_per_second"] == pytest.approx(273 / 10.8, abs=0.1)
    assert "assembled" in usual["gb_per_token_source"]
    fast = cli_json("plan", "-r", "qwen35-122b-fast")
    assert fast["gb_per_token"] == usual["fewer_bytes"]["gb_per_token"] < 8
    assert fast["fewer_bytes"] is None
    assert "changes the answers" in load_recipe("qwen35-122b-fast").settings.description


def test_each_shipped_recipe_finds_its_own_figures():
    for name, recorded in figures.recorded().items():
        assert read_by(name) == round(recorded.gb_per_token, 1), name


def test_they_hold_for_other_sizes_and_for_as_many_nodes_as_another_recipe_has(tmp_path):
    sizes = ["--max-model-len=8192", "--gpu-memory-utilization=0.9", "--port=9"]
    assert read_by(shorthands=sizes, env=["NCCL_DEBUG=INFO"], mods=["no-usage-stats"]) == 10.8
    assert read_by("qwen35-122b-2x", solo=True) == 10.8
    assert read_by(nodes=["a,b"]) == read_by(vllm=["-tp", "2"]) == 5.4


@pytest.mark.parametrize(
    "change",
    [
        {"model": "other/model"},
        {"build": {"arch": "sm_120f"}},
        {"build": {"mods": ["./mod"]}},
        {"serve": {"image": "theirs:1"}},
        {"serve": {"env": {"VLLM_FP8_MOE_REQUANT": "1"}}},
        {"serve": {"args": {"revision": "v2"}}},
        {"serve": {"args": {"tensor-parallel-size": 4}}},
        {"serve": {"args": {"moe-backend": "marlin"}}},
        {"serve": {"args": {"hf-overrides": {"num_experts_per_tok": 4}}}},
    ],
)
def test_they_are_not_shown_for_what_may_read_otherwise(tmp_path, change):
    write(tmp_path / "mod/run.sh", "true")
    file = write(tmp_path / "mine.yaml", json.dumps({"extends": "qwen35-122b"} | change))
    assert read_by(file) is None


def test_without_a_figure_plan_says_how_to_get_one():
    said = cli("plan", "-r", "qwen35-122b", "--", "--dtype=float16").stdout
    assert "'sparkbuild rehearse'" in said and "GB" not in said


def test_a_rehearsal_of_ones_own_counts_for_more():
    stage = Stage(weights=1, speculative_weights=0, sequence={}, read={"mlp": 3e9})
    rehearsal = Rehearsal(outcome=ACCEPTED, capability=121, stages=[stage])
    found = reads.of(before_launch.following(decide(Options("qwen35-122b")), rehearsal))
    assert (found.ceiling, found.source, found.offered_args) == (91, "a rehearsal", None)


def test_an_offer_can_be_pasted_into_a_recipe_and_needs_no_consent(tmp_path):
    offers = {name: each for name, each in figures.recorded().items() if each.offered_args}
    assert len(offers) > 3
    for name, recorded in offers.items():
        found = reads.of(decide(Options(name)))
        warning, setting = reads.offer_text(found).split("\n\n")
        assert "changes the answers" in warning
        pasted = decide(Options(str(write(tmp_path / "a.yaml", f"extends: {name}\n{setting}"))))
        assert recorded.offered_args.items() <= pasted.settings.items()
        assert not consent.requests(pasted.recipe, serving=True)
        assert yaml.safe_load("\n".join(reads.offer_remarks(found)[2:])) == recorded.offered_args


def matches(pattern, name):
    """By vLLM's rules."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], name))
    return fnmatchcase(name, pattern)


@pytest.mark.parametrize("seed", range(20))
def test_each_wanted_layer_matches_one_pattern_and_no_other_layer_any(seed):
    chance = random.Random(seed)
    shares = {kind: chance.choice((0, 0.5, 1)) for kind in ("mlp.up", "mlp.shared.mlp.up", "a.in")}
    wanted, others = {}, ["visual.blocks.0.mlp.up", "mtp.layers.0.a.in"]
    for kind, share in shares.items():
        for number in range(24):
            name = f"model.layers.{number}.{kind}"
            if chance.random() < share:
                wanted[name] = 1
            else:
                others.append(name)
    found = targets.patterns(wanted, others, total=50)
    assert all(sum(matches(pattern, name) for pattern in found) == 1 for name in wanted)
    assert not any(matches(pattern, name) for pattern in found for name in others)
    assert sum(found.values()) == len(wanted)


def test_a_small_kind_of_layer_is_left_alone():
    wanted = {"model.layers.0.large": 90, "model.layers.0.small": 0.5}
    assert targets.patterns(wanted, [], total=100) == {"model.layers.*.large": 90}

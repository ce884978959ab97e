"""Which of our kernels a launch tests, and what it tells the nodes afterwards."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sparkbuild.formats.rehearsal import FP8_GROUPED_GEMM as FP8
from sparkbuild.formats.rehearsal import K64_TILES as TILES
from sparkbuild.image.contents import CONTENTS_LABEL
from sparkbuild.inside import prebuild
from sparkbuild.launch import self_test
from sparkbuild.launch.decision import decide
from sparkbuild.launch.options import Options
from sparkbuild.launch.rehearsal.result import Rehearsal
from sparkbuild.launch.self_test import OFF_VARIABLE, OWN_OFF_VARIABLE, PASSED


def subjects(deployment):
    label = json.dumps({"patches": [patch.name for patch in deployment.recipe.patches]})
    head = SimpleNamespace(facts={"image": {"labels": {CONTENTS_LABEL: label}}})
    return self_test.subjects(deployment, head)


@pytest.mark.parametrize(
    ("options", "tested"),
    [
        (Options("qwen35-122b"), [FP8, TILES]),
        (Options("gemma4-26b"), [FP8]),
        (Options("gemma4-26b-bf16"), [FP8]),
        (Options("qwen35-122b", ignore=["modules"]), [FP8]),
        (Options("qwen35-122b", env=[f"{OWN_OFF_VARIABLE[FP8]}=comparing"]), [TILES]),
        (Options("qwen35-122b", env=[f"{OFF_VARIABLE}=comparing"]), []),
    ],
)
def test_the_tiles_are_tested_only_for_a_model_that_uses_them(options, tested):
    assert subjects(decide(options)) == tested


def test_a_rehearsal_says_whether_the_whole_module_is_there_for_the_tiles():
    deployment = decide(Options("qwen35-122b"))
    for ours, tested in (([], [FP8]), ([TILES], [FP8, TILES])):
        rehearsal = Rehearsal(outcome="accepted", modules={"moe": []}, our_kernels=ours)
        assert subjects(replace(deployment, rehearsal=rehearsal)) == tested


def told(outcomes, recipe="qwen35-122b-2x", nodes=("a,b",)):
    before = decide(Options(recipe, nodes=nodes))
    after = self_test.with_one_verdict(before, outcomes)
    return {name: value for name, value in after.env.items() if name not in before.env}


def test_each_verdict_holds_for_all_nodes_and_not_for_the_other_kernel():
    passed, failed = {"a": PASSED, "b": PASSED}, {"a": PASSED, "b": "failed (why)"}
    reason = "the self-test on b failed (why)"
    assert told({FP8: passed, TILES: passed}) == {}
    assert told({FP8: passed, TILES: failed}) == {OWN_OFF_VARIABLE[TILES]: reason}
    assert told({FP8: failed, TILES: passed}) == {OWN_OFF_VARIABLE[FP8]: reason}
    assert told({FP8: failed, TILES: failed}) == {OFF_VARIABLE: reason}
    assert self_test.by_host({FP8: failed, TILES: passed}) == failed


def test_a_cluster_never_tests_the_tiles_node_by_node():
    assert told({FP8: {"a": PASSED, "b": PASSED}}) == {OWN_OFF_VARIABLE[TILES]: self_test.UNTESTED}
    assert told({FP8: {"a": PASSED}}, "qwen35-122b", ("a",)) == {}


def test_the_whole_moe_module_does_for_its_parts(tmp_path, monkeypatch):
    listed = tmp_path / "mine.yaml"
    listed.write_text("extends: qwen35-122b\nbuild: {modules: [moe, moe-nvfp4, sampling]}")
    assert decide(Options(str(listed))).modules == ["moe", "sampling"]

    monkeypatch.setattr(prebuild, "tree_hash", lambda: "this tree")
    record = prebuild.Record(library="fused_moe_120", tree="this tree", capability=121)
    prebuild._keep("moe", record, listed, tmp_path / "store")
    assert prebuild._usable("moe-nvfp4", tmp_path / "store", 121) == record
    assert prebuild._usable("moe-nvfp4", tmp_path / "store", 120) is None
    assert prebuild._usable("sampling", tmp_path / "store", 121) is None

"""The image that users get: `sparkbuild build --recipe qwen35-122b`."""

import os

import pytest
from support import ROOT, cli_json, docker, inspect

from sparkbuild.network import read_network

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def built(real_image):
    with real_image("--recipe", "qwen35-122b") as result:
        yield result


@pytest.fixture(scope="module")
def facts(built):
    return {check["name"]: check["facts"] for check in built["verification"]["checks"]}


def test_it_is_arm64_verified_tagged_and_under_nine_gigabytes(built, facts):
    image = inspect("sparkbuild:qwen35-122b")
    assert (image["Id"], image["Architecture"]) == (built["id"], "arm64")
    assert built["verification"]["passed"]
    assert len(facts) == 14
    assert image["Size"] <= 9e9


def test_our_kernels_are_sm_121f_with_tensor_core_instructions(facts):
    assert facts["kernels"]["targets"] == ["sm_121f"]
    assert facts["kernels"]["tensor_core_instructions"] == [128, 128, 32, 32]


def test_the_gate_opens_only_for_a_spark_that_passed_the_self_test(facts):
    opened = [
        (situation, capability)
        for situation, answers in facts["gate"].items()
        for capability, is_open in answers.items()
        if is_open
    ]
    assert opened == [("after a passed self-test", "121"), ("while a pass is remembered", "121")]


def test_it_runs_on_the_580_driver_although_flash_attention_is_ptx(facts):
    assert facts["components"]["oldest_driver"] == 580
    assert list(facts["components"]["units"]["vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so"]) == [
        "PTX 9.0"
    ]


def test_another_recipe_of_the_stack_needs_no_build_and_no_verification(built):
    again = cli_json("build", "-r", "gemma4-26b")
    assert (again["id"], again["built"], again["seconds"]) == (built["id"], False, {})
    assert all(row["built"] for row in cli_json("recipes") if row["model"])


def test_the_top_level_dockerfile_builds_with_plain_buildx(built, monkeypatch):
    network = read_network()
    monkeypatch.setenv("SETTINGS", network.build_settings())
    options = ["--secret=id=settings,env=SETTINGS"]
    options += [f"--secret=id=ca,src={network.ca_bundle}"] if network.ca_bundle else []
    options += [f"--network={os.environ.get('SPARKBUILD_NETWORK', 'default')}"]
    if base := os.environ.get("SPARKBUILD_BOOTSTRAPPED_BASE"):
        options += [f"--build-arg=BASE={base}-arm64", f"--build-arg=CROSS_BASE={base}-amd64"]
    docker("buildx", "build", "--load", "--tag=sparkbuild-test:plain", *options, ROOT)
    only = [f"--only={name}" for name in ("records", "versions", "patches", "kernels")]
    report = cli_json("verify", "--image=sparkbuild-test:plain", *only)
    assert report["passed"]

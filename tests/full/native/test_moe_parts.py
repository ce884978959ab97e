"""The parts of FlashInfer's MoE module. scripts/moe_proof compares their machine code."""

import json

import pytest
from support import NATIVE, cli_json, write

from .probing import probe

pytestmark = pytest.mark.full

WHOLE = "fused_moe_120"


@pytest.fixture(scope="module")
def found(built):
    gpu = "--env=FLASHINFER_CUDA_ARCH_LIST=12.1"
    return probe(built["image"], "python /probes/moe_parts.py", gpu)


def test_a_part_has_its_formats_kernels_as_the_whole_module_has_them(found):
    assert found["kernels"] == {"nvfp4": 44, "mxfp4": 12, "bf16": 30}
    assert not found["strangers"]
    assert all(flag.startswith("-DPART_") for flag in found["other flags"])


def test_what_no_part_has_comes_from_the_whole_module(found):
    own = {name: f"{WHOLE}_{name}" for name in ("nvfp4", "mxfp4", "bf16")}
    assert found["loaded"] == own | dict.fromkeys(("fp8", "fp16 output", "left out"), WHOLE)
    assert found["beside the whole"] == [WHOLE]


def test_the_self_tests_reference_rounds_ties_to_even(found):
    assert found["rounded"] == [0, 0.5, 1, 1, 2, -2, 4, 4, 6]


@pytest.mark.sweep
def test_a_part_is_compiled_into_the_image_and_loads(
    built, native_recipe, tmp_path, remove_new_images
):
    content = {"extends": str(native_recipe), "build": {"modules": ["moe-nvfp4"]}}
    recipe = write(tmp_path / "part.yaml", json.dumps(content))
    result = cli_json("build", "-r", recipe, "--platform", NATIVE, "--prebuild")
    [check] = (each for each in result["verification"]["checks"] if each["name"] == "modules")
    assert check["summary"] == "FlashInfer loads moe-nvfp4 (sm_120f) with no compiler"

"""The check of the gate: our kernels serve after their self-test has passed, and only then."""

import json
import os
import shutil
from typing import Any

from packaging.version import Version

from sparkbuild.formats.checks import OUR_KERNEL_PATCH, OUR_TILES_PATCH
from sparkbuild.formats.layout import OVERLAY, SITE, capabilities
from sparkbuild.inside.verify import fake_gpu, image
from sparkbuild.inside.verify.image import Found, require, require_none
from sparkbuild.inside.verify.loading import OUR_OP

CAPABILITIES = (110, 120, 121, 130)


def _routed_op() -> str:
    """The op that vLLM's cutlass_moe_mm really calls."""
    import torch
    from vllm import _custom_ops

    tensors = [torch.empty(1)] * 10
    try:
        _custom_ops.cutlass_moe_mm(*tensors, True, True)
    except NotImplementedError as refusal:  # It has no CPU kernel, and says so by name.
        return str(refusal).split("'")[1]
    return "nothing"


def _answers(gate: Any) -> dict[int, bool]:
    from vllm import _custom_ops

    for each in vars(gate).values():
        if hasattr(each, "cache_clear"):
            each.cache_clear()
    return {each: _custom_ops.cutlass_group_gemm_supported(each) for each in CAPABILITIES}


def _w4a8_follows_the_gate() -> bool:
    """Their kernel is Hopper's. From 0.31, vLLM itself keeps them there."""
    if Version(image.build()["vllm"]).release >= (0, 31):
        return False
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import CutlassExpertsW4A8Fp8

    return bool(CutlassExpertsW4A8Fp8._supports_current_device())


def _offers_tiles(gate: Any, output: str = "bfloat16") -> bool:
    """Whether FlashInfer's runner for NVFP4 would list the K=64 tiles."""
    import torch

    os.environ[gate.K64_VARIABLE] = "inherited"
    if _is_of_release_0_1(gate):
        gate.offer_k64_tiles()
        return gate.K64_VARIABLE in os.environ

    def lists_them(*_: object) -> bool:
        return gate.K64_VARIABLE in os.environ

    return bool(gate.make_moe_runner(lists_them, torch.uint8, torch.int64, getattr(torch, output)))


def _is_of_release_0_1(gate: Any) -> bool:
    """Its images, which can still be pulled, have one verdict for all of our kernels."""
    return not hasattr(gate, "TILES")


def _answer_with(gate: Any, fp8: bool | None, tiles: bool | None) -> None:
    """The real self-tests need a GPU, so a command stands in. With None, it has no verdict."""
    names = getattr(gate, "K64_KERNELS", ()) if image.has_patch(OUR_TILES_PATCH) else ()
    kernels: Any = {name: {"failures": []} for name in names}
    answers = [
        "" if passed is None else json.dumps({"passed": passed, "kernels": kernels})
        for passed in (fp8, tiles)
    ]
    script = 'if [ "$2" = k64-tiles ]; then echo "$1"; else echo "$0"; fi'
    gate.SELF_TEST = ["sh", "-c", script, *answers]


def _forget_verdicts(gate: Any) -> None:
    shutil.rmtree(gate.self_test_record().parent, ignore_errors=True)


def _faults_of_own_verdicts(gate: Any) -> list[str]:
    """Each of the two follows its own test, and its own switch."""
    faults = []

    def expect(situation: str, fp8: bool, tiles: bool) -> None:
        if _answers(gate)[image.capability()] != fp8:
            faults.append(f"the FP8 kernel is {'shut' if fp8 else 'open'} {situation}")
        if _offers_tiles(gate) != tiles:
            faults.append(f"the K=64 tiles are {'withheld' if tiles else 'offered'} {situation}")

    for fp8, tiles in ((True, False), (False, True)):
        _forget_verdicts(gate)
        _answer_with(gate, fp8, tiles)
        expect(f"when only the {'FP8 kernel' if fp8 else 'tiles'} passed", fp8, tiles)
    _forget_verdicts(gate)
    _answer_with(gate, True, True)
    for subject, variable in gate.OWN_OFF_VARIABLE.items():
        os.environ[variable] = "another node's self-test failed"
        expect(f"with {variable}", subject != gate.FP8, subject != gate.TILES)
        del os.environ[variable]
    _answers(gate)
    if _offers_tiles(gate, output="float16"):
        faults.append("the K=64 tiles are offered for fp16, with which they are not tested")
    return faults


def _flashinfer_asks(gate: Any) -> bool:
    """It does not where one of the two patches is a user's copy from another release."""
    question = "offer_k64_tiles" if _is_of_release_0_1(gate) else "make_moe_runner"
    core = SITE / "flashinfer/fused_moe/core.py"
    return f"sparkbuild_gate.{question}(" in core.read_text()


def gate() -> Found:
    from vllm import sparkbuild_gate
    from vllm.model_executor.layers.quantization.utils import w8a8_utils
    from vllm.sparkbuild.sparkbuild_self_test import fp8

    found = {}
    faults = []
    served = capabilities(image.build()["arch"])
    has_tiles = image.has_patch(OUR_TILES_PATCH)
    require(dict(fp8.kernels(str(OVERLAY))), "the self-test does not find our FP8 kernels")
    if has_tiles:
        fault = f"{OUR_TILES_PATCH} and {OUR_KERNEL_PATCH} are not of one release"
        require(_flashinfer_asks(sparkbuild_gate), fault)

    def expect(
        situation: str,
        self_test_passes: bool | None = None,
        opens: bool = False,
        tiles: bool = True,
    ) -> None:
        _answer_with(sparkbuild_gate, self_test_passes, self_test_passes)
        answers = _answers(sparkbuild_gate)
        found[situation] = answers
        for capability, is_open in answers.items():
            if is_open != (opens and capability in served):
                faults.append(f"{'open' if is_open else 'shut'} for {capability} {situation}")
        if w8a8_utils.cutlass_group_gemm_supported() != opens:
            faults.append(f"vLLM's choice of backend ignores the gate {situation}")
        op = _routed_op()
        expected_op = OUR_OP if opens else "_C::cutlass_moe_mm"
        if op != expected_op:
            faults.append(f"cutlass_moe_mm calls {op} {situation}")
        if tiles and has_tiles and _offers_tiles(sparkbuild_gate) != opens:
            faults.append(f"the K=64 tiles are {'withheld' if opens else 'offered'} {situation}")

    expect("with no self-test")
    expect("after a failed self-test", self_test_passes=False)
    expect("while a failure is remembered", self_test_passes=True)
    _forget_verdicts(sparkbuild_gate)
    expect("after a passed self-test", self_test_passes=True, opens=True)
    expect("while a pass is remembered", opens=True)
    if off := getattr(sparkbuild_gate, "OFF_VARIABLE", None):  # Release 0.1's images have none.
        os.environ[off] = "another node's self-test failed"
        expect("after another node's failure")
        del os.environ[off]
    if not _is_of_release_0_1(sparkbuild_gate):
        faults += _faults_of_own_verdicts(sparkbuild_gate)
    if _w4a8_follows_the_gate():
        faults.append("it also lets in the W4A8 experts; add the patch vllm/w4a8-sm90-only")

    library = sparkbuild_gate.LIBRARY
    sparkbuild_gate.LIBRARY = SITE / "absent.so"
    expect("without our library", tiles=False)  # They are not in it.
    sparkbuild_gate.LIBRARY = library
    fake_gpu.answer(driver="999.0")
    expect("on another driver")
    fake_gpu.answer(driver=fake_gpu.DRIVER, uuid="GPU-another")
    expect("on another GPU")
    require_none(faults)

    passed = ", ".join(f"{c} {'open' if c in served else 'shut'}" for c in CAPABILITIES)
    if has_tiles:
        passed += ", and the K=64 tiles after theirs"
    shut = "all shut without one, without our library, and on another GPU or driver"
    return f"after a passed self-test {passed}; {shut}", found

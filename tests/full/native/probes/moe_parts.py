"""What each part of the MoE module holds, and which is loaded when. Nothing is compiled."""

import json
import re
from pathlib import Path

import torch
from flashinfer.jit import sparkbuild_moe as parts
from flashinfer.jit.core import JitSpecNvcc
from vllm.sparkbuild.sparkbuild_self_test import moe_layer

FP4, PACKED, FP8, BF16 = torch.uint8, torch.int64, torch.float8_e4m3fn, torch.bfloat16


def kernels_in(spec):
    units = [unit for unit in spec.sources if unit.name.endswith(".generated.cu")]
    text = " ".join("".join(unit.read_text() for unit in units).split())
    return re.findall(r"INSTANTIATE_TMA\w+\([^;]*;|template void sm80_generic[^;]*;", text)


class Compiled:
    """As a real part does, it refuses a runner that was left out of it."""

    def __init__(self, spec):
        self.name = spec.name

    def init(self, *formats):
        if formats[-1] == "left out" and self.name != parts.whole_spec().name:
            raise RuntimeError("this part of the module has other kernels")
        return self.name


def loaded():
    init = parts.Module().init
    return {
        "nvfp4": init(FP4, PACKED, BF16),
        "mxfp4": init(FP8, PACKED, BF16),
        "bf16": init(BF16, BF16, BF16),
        "fp8": init(FP8, FP8, BF16),
        "fp16 output": init(FP4, PACKED, torch.float16),
        "left out": init(FP4, PACKED, BF16, "left out"),
    }


def quantised(values):
    block = torch.tensor([[6.0, *values] + [0.0] * (15 - len(values))])
    return moe_layer.quantise(block, 1.0).values()[0, 1 : 1 + len(values)].tolist()


whole = parts.whole_spec()
found = {"kernels": {}, "strangers": [], "other flags": []}
for name in parts.PARTS:
    spec = parts.part_spec(name)
    found["kernels"][name] = len(set(kernels_in(spec)))
    found["strangers"] += set(kernels_in(spec)) - set(kernels_in(whole))
    found["other flags"] += set(spec.extra_cuda_cflags) ^ set(whole.extra_cuda_cflags)
    assert all(map(Path.is_file, spec.sources))

JitSpecNvcc.build_and_load = lambda spec: Compiled(spec)
found["loaded"] = loaded()
JitSpecNvcc.is_aot = True
found["beside the whole"] = sorted(set(loaded().values()))
found["rounded"] = quantised([0.25, 0.26, 0.75, 1.25, 1.75, -2.5, 3.5, 5.0, 5.1])
print(json.dumps(found))

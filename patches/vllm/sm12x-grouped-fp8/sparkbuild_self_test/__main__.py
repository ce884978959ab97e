"""sparkbuild_self_test SUBJECT: print a verdict as JSON, or exit with why there can be none.

SUBJECT is a library of our kernels, or k64-tiles for those in FlashInfer's MoE module.
"""

import json
import sys

import torch

from . import block_scaled, cases, fp8, moe_layer, moe_tactics
from .results import verdict_on


def main(subject: str) -> None:
    if not torch.cuda.is_available():
        sys.exit("CUDA finds no GPU")
    torch.set_num_threads(4)
    if subject == "k64-tiles":
        verdict = verdict_on(moe_tactics.kernels(), moe_layer.CASES, moe_layer.TOLERANCE)
    else:
        kernels = dict([*fp8.kernels(subject), *block_scaled.kernels(subject)])
        verdict = verdict_on(kernels, cases.CASES, cases.TOLERANCE)
    print(json.dumps(verdict))


if __name__ == "__main__":
    main(sys.argv[1])

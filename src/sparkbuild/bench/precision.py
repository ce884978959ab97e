"""Which of the differences between servers may change their numbers, and so their answers."""

import json
import re
from collections.abc import Sequence

from sparkbuild.launch.deployment import Deployment

# Backends count: Marlin keeps activations in 16 bits, where CUTLASS rounds them to 4 or 8.
FLAGS = re.compile(
    r"dtype|quantization|^revision$|^hf-(overrides|config-path)$|^load-format$"
    r"|^(attention|kernel|mamba)-config$|^(attention|linear|moe|mamba|gdn|kda)-.*backend$"
)
VARIABLES = re.compile(r"(FP|BF|TF|INT|_A)\d|DTYPE|QUANT|PRECISION|MARLIN|BACKEND|KERNELS")


def _deciding(deployment: Deployment) -> dict[str, object]:
    flags = {flag: value for flag, value in deployment.settings.items() if FLAGS.search(flag)}
    variables = {name: value for name, value in deployment.env.items() if VARIABLES.search(name)}
    return {"model": deployment.assets[0].source, "image": deployment.image, **flags, **variables}


def differences(deployments: Sequence[Deployment]) -> list[str]:
    """By name only, as a value may be private."""
    sides = [_deciding(deployment) for deployment in deployments]
    differing = []
    for name in dict.fromkeys(name for side in sides for name in side):
        values = {json.dumps(side.get(name), sort_keys=True) for side in sides}
        if len(values) > 1:
            differing.append(name)
    return differing

"""sparkbuild_self_test LIBRARY: print a verdict as JSON, or exit with why there can be none."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

import torch

from . import block_scaled, fp8
from .cases import CASES, TOLERANCE, Case


@dataclass
class Result:
    error: float = 0  # The largest over the cases.
    worst_element: float = 0
    failures: list[str] = field(default_factory=list)

    def add(self, case: Case, run: Callable[[Case], tuple[float, float]]) -> None:
        try:
            error, worst = run(case)
        except (ArithmeticError, RuntimeError) as failure:
            if "out of memory" in str(failure):
                sys.exit("the GPU has no memory to spare")
            self.failures.append(f"{case.name}: {str(failure).splitlines()[0]}")
            return
        self.error, self.worst_element = max(self.error, error), max(self.worst_element, worst)
        if worst > TOLERANCE:
            self.failures.append(f"{case.name}: off by {error:.0%}")


def main(library: str) -> None:
    if not torch.cuda.is_available():
        sys.exit("CUDA finds no GPU")
    start = time.monotonic()
    torch.set_num_threads(4)
    kernels = dict([*fp8.kernels(library), *block_scaled.kernels(library)])
    results = {name: Result() for name in kernels}
    torch.zeros(1, device="cuda")  # If even this fails, it is no verdict on our kernels.
    for device in range(torch.cuda.device_count()):
        torch.cuda.set_device(device)
        for case in CASES:
            for name, run in kernels.items():
                results[name].add(case, run)
    verdict = {
        "passed": bool(results) and not any(result.failures for result in results.values()),
        "gpu": torch.cuda.get_device_name(),
        "cases": len(CASES),
        "seconds": round(time.monotonic() - start, 1),
        "kernels": {name: asdict(result) for name, result in results.items()},
    }
    print(json.dumps(verdict))


if __name__ == "__main__":
    main(sys.argv[1])

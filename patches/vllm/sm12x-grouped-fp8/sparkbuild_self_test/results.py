"""Running each kernel on each case, and summing that up as a verdict."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from .cases import TOLERANCE

# For a case, the relative error of the whole output and that of its worst piece.
Kernel = Callable[[Any], tuple[float, float]]


@dataclass
class Result:
    error: float = 0  # The largest over the cases.
    worst_element: float = 0
    failures: list[str] = field(default_factory=list)

    def add(self, case: Any, run: Kernel, tolerance: float = TOLERANCE) -> None:
        try:
            error, worst = run(case)
        except (ArithmeticError, RuntimeError) as failure:
            if "out of memory" in str(failure):
                sys.exit("the GPU has no memory to spare")
            self.failures.append(f"{case.name}: {str(failure).splitlines()[0]}")
            return
        self.error, self.worst_element = max(self.error, error), max(self.worst_element, worst)
        if worst > tolerance:
            self.failures.append(f"{case.name}: off by {error:.0%}")


def verdict_on(
    kernels: Mapping[str, Kernel], cases: Sequence[Any], tolerance: float
) -> dict[str, Any]:
    start = time.monotonic()
    results = {name: Result() for name in kernels}
    torch.zeros(1, device="cuda")  # If even this fails, it is no verdict on our kernels.
    for device in range(torch.cuda.device_count()):
        torch.cuda.set_device(device)
        for case in cases:
            for name, run in kernels.items():
                results[name].add(case, run, tolerance)
    return {
        "passed": bool(results) and not any(result.failures for result in results.values()),
        "gpu": torch.cuda.get_device_name(),
        "cases": len(cases),
        "seconds": round(time.monotonic() - start, 1),
        "kernels": {name: asdict(result) for name, result in results.items()},
    }

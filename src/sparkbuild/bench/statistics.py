"""Telling a difference from noise.

Two starts of one server differ more than two requests to it do. So a sample is one start, and
each is compared only with the other server's start in the same round.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log, sqrt
from statistics import fmean, stdev

from sparkbuild.bench.student_t import critical_value

CONFIDENCE = 0.95
WIDEST_REACH = 50  # Of a logarithm. Two wild samples could make `exp` overflow.
FASTER, SLOWER, NO_DIFFERENCE = "faster", "slower", "no measurable difference"


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """Of a ratio."""
        if self.low > 1:
            return FASTER
        if self.high < 1:
            return SLOWER
        return NO_DIFFERENCE

    @property
    def as_change(self) -> str:
        """Of a ratio, in percent."""
        value, low, high = map(_percent, (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 11 else "over +1000%"


def estimate(samples: Sequence[float], comparisons: int = 1) -> Estimate:
    """A geometric mean, whose interval holds together with those of the other comparisons."""
    logs = [log(sample) for sample in samples]
    middle = fmean(logs)
    standard_error = stdev(logs) / sqrt(len(logs))
    confidence = 1 - (1 - CONFIDENCE) / comparisons  # They share the risk of being wrong.
    reach = min(critical_value(confidence, len(logs) - 1) * standard_error, WIDEST_REACH)
    return Estimate(exp(middle), exp(middle - reach), exp(middle + reach))


def ratio(ours: Sequence[float], theirs: Sequence[float], comparisons: int) -> Estimate:
    return estimate([a / b for a, b in zip(ours, theirs, strict=True)], comparisons)


def order(contenders: int, round_number: int) -> list[int]:
    """Forth and back, so that a machine that warms up favours nobody."""
    forth = list(range(contenders))
    return forth[::-1] if round_number % 2 else forth

"""Telling a difference from noise.

Two starts of one server differ more than two requests to it do. So a sample is one start, and
each is compared only with the other server's start in the same round.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log, sqrt
from statistics import fmean, stdev

from scipy.special import stdtrit

CONFIDENCE = 0.95
FASTER, SLOWER, NO_DIFFERENCE = "faster", "slower", "no measurable difference"


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """Of a ratio."""
        return FASTER if self.low > 1 else SLOWER if self.high < 1 else NO_DIFFERENCE


def estimate(samples: Sequence[float], comparisons: int = 1) -> Estimate:
    """A geometric mean, whose interval holds together with those of the other comparisons."""
    logs = [*map(log, samples)]
    tail = (1 - CONFIDENCE) / 2 / comparisons
    reach = float(stdtrit(len(logs) - 1, 1 - tail)) * stdev(logs) / sqrt(len(logs))
    middle, reach = fmean(logs), min(reach, 50)
    return Estimate(exp(middle), exp(middle - reach), exp(middle + reach))


def ratio(ours: Sequence[float], theirs: Sequence[float], comparisons: int) -> Estimate:
    return estimate([a / b for a, b in zip(ours, theirs, strict=True)], comparisons)


def order(contenders: int, round_number: int) -> list[int]:
    """Forth and back, so that a machine that warms up favours nobody."""
    return [*range(contenders)][:: -1 if round_number % 2 else 1]

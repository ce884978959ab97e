"""Telling worse answers from noise.

A sample is one passage, and each is compared only with the other server's score for the same one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp
from statistics import fmean

from sparkbuild.bench import statistics
from sparkbuild.bench.results import Answers, Passage, Results
from sparkbuild.bench.statistics import NO_DIFFERENCE, WIDEST_REACH, Estimate

WORSE, BETTER = "worse", "better"
ROUNDING = 1.001  # A ratio of perplexities below this counts for nothing, however steady it is.


@dataclass(frozen=True)
class Comparison:
    perplexity: Estimate  # As a ratio. Lower is better.
    agreement: float | None  # The share of places with the same likeliest token.

    @property
    def verdict(self) -> str:
        ratio = self.perplexity
        if ratio.low > 1 and ratio.value > ROUNDING:
            return WORSE
        if ratio.high < 1 and ratio.value < 1 / ROUNDING:
            return BETTER
        return NO_DIFFERENCE


def answers_of(results: Results, contender: int) -> Answers | None:
    """None if the server has not been asked."""
    given = (starts[contender].answers for starts in results.rounds)
    return next(filter(None, given), None)


def scored(results: Results) -> dict[int, list[Passage]]:
    """By contender, for those that gave their log-probabilities."""
    found = {index: answers_of(results, index) for index in range(len(results.contenders))}
    return {index: each.passages for index, each in found.items() if each and each.passages}


def _agreement(ours: Sequence[Passage], theirs: Sequence[Passage]) -> float | None:
    """None where the tokenizers differ."""
    same: list[bool] = []
    for own, other in zip(ours, theirs, strict=True):
        if own.tokens != other.tokens:
            return None
        same += [a == b for a, b in zip(own.likeliest, other.likeliest, strict=True)]
    return fmean(same)


def compare(ours: Sequence[Passage], theirs: Sequence[Passage], comparisons: int) -> Comparison:
    """Both are counted in `theirs`' tokens, so that a finer tokenizer gains nothing."""
    tokens = fmean(len(passage.likeliest) for passage in theirs)
    ratios = []
    for own, other in zip(ours, theirs, strict=True):
        loss = (other.logprob - own.logprob) / tokens
        ratios.append(exp(max(-WIDEST_REACH, min(loss, WIDEST_REACH))))
    return Comparison(statistics.estimate(ratios, comparisons), _agreement(ours, theirs))


def between(results: Results, contender: int, other: int) -> Comparison | None:
    passages = scored(results)
    if contender == other or not {contender, other} <= passages.keys():
        return None
    return compare(passages[contender], passages[other], comparisons=len(passages) - 1)


def objections(results: Results, reference: int | None = None) -> dict[int, str]:
    """Why a contender cannot win, however fast it is.

    Each is held to `reference`, or else to the one that finds the text likeliest.
    """
    totals = {
        index: sum(passage.logprob for passage in passages)
        for index, passages in scored(results).items()
    }
    if not totals:
        return {}
    if reference is None or reference not in totals:
        reference = max(totals, key=totals.__getitem__)
    label = results.contenders[reference].label
    found = {}
    for index in range(len(results.contenders)):
        comparison = between(results, index, reference)
        if comparison and comparison.verdict == WORSE:
            found[index] = f"its answers are worse than those of {label}"
        elif index != reference and not comparison:
            found[index] = "its answers could not be compared"
    return found

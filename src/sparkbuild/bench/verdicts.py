"""Choosing a winner: the fastest of the servers whose answers are no worse."""

from math import comb
from statistics import geometric_mean

from sparkbuild.bench import quality, statistics
from sparkbuild.bench.results import Results
from sparkbuild.bench.statistics import FASTER, NO_DIFFERENCE


def _scores(results: Results, contender: int, metric: str) -> list[float]:
    """For each sample, the mean over all cases."""
    cases = range(len(results.rounds[0][0].cases))
    by_case = [results.samples(contender, case, metric) for case in cases]
    return [geometric_mean(sample) for sample in zip(*by_case, strict=True)]


class _Ranking:
    def __init__(self, results: Results, metric: str, reference: int | None) -> None:
        self.labels = [contender.label for contender in results.contenders]
        everyone = range(len(self.labels))
        self._scores = [_scores(results, index, metric) for index in everyone]
        self._by_speed = sorted(everyone, key=lambda index: -geometric_mean(self._scores[index]))
        self.objections = quality.objections(results, reference)
        self.eligible = [index for index in self._by_speed if index not in self.objections]
        self._is_blind = bool(results.precision) and not quality.scored(results)

    def verdict(self, contender: int, other: int) -> str:
        comparisons = comb(len(self.labels), 2)  # Any pair might have come out as this one.
        return statistics.ratio(self._scores[contender], self._scores[other], comparisons).verdict

    def caveats(self, winner: int) -> list[str]:
        ahead = self._by_speed[: self._by_speed.index(winner)]
        said = [
            f"{self.labels[index]} is not the winner, as {self.objections[index]}."
            for index in ahead
            if index in self.objections
        ]
        if self._is_blind:
            said.append("Their numbers may differ, and their answers could not be compared.")
        return said


def winner(results: Results, metric: str, reference: int | None = None) -> tuple[int, str]:
    """The fastest over all cases, and how sure that is. Answers are held to `reference`'s."""
    ranking = _Ranking(results, metric, reference)
    best, *others = ranking.eligible
    label = ranking.labels[best]
    level = [ranking.labels[each] for each in others if ranking.verdict(best, each) != FASTER]
    sure = f"with {NO_DIFFERENCE} from {', '.join(level)}" if level else "measurably ahead of all"
    if not ranking.objections:
        remark = f"{label} has the fastest {metric}, {sure}."
    elif others:
        remark = f"Of those whose answers hold up, {label} has the fastest {metric}, {sure}."
    else:
        remark = f"{label} wins, as only its answers hold up."
    return best, " ".join([remark, *ranking.caveats(best)])


def challenge(results: Results, metric: str) -> tuple[int, str]:
    """Of two: the first, unless the second is measurably faster and its answers hold up."""
    ranking = _Ranking(results, metric, reference=0)
    first, second = ranking.labels
    if 1 in ranking.objections:
        return 0, f"{first} stays. {second} is not the winner, as {ranking.objections[1]}."
    if ranking.verdict(1, 0) != FASTER:
        return 0, f"{first} stays, as {second} has no measurably faster {metric}."
    remark = f"{second} has a measurably faster {metric} than {first}."
    return 1, " ".join([remark, *ranking.caveats(1)])

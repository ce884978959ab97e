"""The part of a report that compares the servers' answers."""

from collections.abc import Iterator
from dataclasses import asdict
from math import exp

from sparkbuild.bench import quality
from sparkbuild.bench.report import Table
from sparkbuild.bench.results import Passage, Results
from sparkbuild.bench.statistics import WIDEST_REACH


def _perplexity(passages: list[Passage]) -> float:
    tokens = sum(len(passage.likeliest) for passage in passages)
    loss = -sum(passage.logprob for passage in passages) / tokens
    return exp(min(loss, WIDEST_REACH))


def as_json(results: Results) -> list[dict[str, object]]:
    """Each is compared with the first contender."""
    entries = []
    for index, passages in quality.scored(results).items():
        comparison = quality.between(results, index, 0)
        entry: dict[str, object] = {
            "contender": results.contenders[index].label,
            "perplexity": _perplexity(passages),
            "ratio": comparison and asdict(comparison.perplexity),
            "agreement": comparison and comparison.agreement,
            "verdict": comparison and comparison.verdict,
        }
        entries.append(entry)
    return entries


def tables(results: Results) -> Iterator[Table]:
    first = results.contenders[0].label
    rows = []
    for index, passages in quality.scored(results).items():
        compared = ["", "", ""]
        if comparison := quality.between(results, index, 0):
            agreement = comparison.agreement
            same = "other tokens" if agreement is None else f"{agreement:.1%}"
            compared = [comparison.perplexity.as_change, same, comparison.verdict]
        rows.append([results.contenders[index].label, f"{_perplexity(passages):.4g}", *compared])
    if rows:
        headings = ["Server", "Perplexity", f"Against {first}", "Same next token", "Verdict"]
        yield Table("Answers", headings, rows)


def findings(results: Results) -> Iterator[str]:
    first = results.contenders[0].label
    for index, contender in enumerate(results.contenders):
        answers = quality.answers_of(results, index)
        if answers and answers.why_not:
            yield f"The answers of {contender.label} could not be compared: {answers.why_not}."
        elif comparison := quality.between(results, index, 0):
            change = comparison.perplexity.as_change
            verdict = f"{comparison.verdict}, with a perplexity of {change}"
            yield f"The answers of {contender.label} against {first}: {verdict}."


def method(results: Results) -> Iterator[str]:
    if passages := next(iter(quality.scored(results).values()), None):
        yield (
            f"These may change the servers' numbers: {', '.join(results.precision)}. So each gave "
            f"its log-probabilities for {len(passages)} fixed passages. A lower perplexity is "
            "better. That can show damage, and cannot show that there is none on your own tasks."
        )

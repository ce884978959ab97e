"""What a benchmark's rounds add up to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain, product
from statistics import fmean, geometric_mean

from sparkbuild.bench import answers_report, ceiling, quality, statistics
from sparkbuild.bench.ceiling import Share
from sparkbuild.bench.report import Bar, BenchReport, Plot, Table
from sparkbuild.bench.results import METRICS, Case, Results
from sparkbuild.bench.statistics import FASTER, NO_DIFFERENCE, SLOWER, Estimate


@dataclass(frozen=True)
class Figure:
    contender: str
    metric: str
    prompt_tokens: int
    concurrency: int
    samples: list[float]  # One for each start; with a single start, its runs.
    tokens_per_second: float
    ratio: Estimate | None  # To the first contender.
    share: Share | None  # Of a Spark's ceiling, for decoding.

    @property
    def case(self) -> str:
        return f"{self.metric}, {self.prompt_tokens}-token prompts, {self.concurrency} at a time"


def figures(results: Results) -> Iterator[Figure]:
    cases = results.rounds[0][0].cases
    comparisons = len(METRICS) * len(cases) * (len(results.contenders) - 1)
    for metric, (number, case) in product(METRICS, enumerate(cases)):
        first = results.samples(0, number, metric)
        for index, contender in enumerate(results.contenders):
            own = results.samples(index, number, metric)
            ratio = statistics.ratio(own, first, comparisons) if index else None
            speed = geometric_mean(own)
            yield Figure(
                contender=contender.label,
                metric=metric,
                prompt_tokens=case.prompt_tokens,
                concurrency=case.concurrency,
                samples=own,
                tokens_per_second=speed,
                ratio=ratio,
                share=_share(results, index, metric, case, speed),
            )


def acceptance(results: Results, contender: int) -> list[float]:
    by_round = [starts[contender].acceptance for starts in results.rounds]
    return [fmean(shares) for shares in zip(*by_round, strict=False)]


def _share(results: Results, contender: int, metric: str, case: Case, speed: float) -> Share | None:
    limit = results.rounds[-1][contender].ceiling
    if limit is None or metric != "decode":
        return None
    return ceiling.share(limit, speed, case.concurrency, acceptance(results, contender))


def as_json(results: Results) -> dict[str, object]:
    found = [
        asdict(figure) | {"verdict": figure.ratio.verdict if figure.ratio else None}
        for figure in figures(results)
    ]
    # Each passage's tokens are in results.json, for whoever wants them.
    facts = results.model_dump(
        mode="json", exclude={"rounds": {"__all__": {"__all__": {"answers"}}}}
    )
    return {**facts, "figures": found, "answers": answers_report.as_json(results)}


def _backends(results: Results, contender: int, kind: str) -> str:
    names = []
    for starts in results.rounds:
        names += starts[contender].backends[kind]
    return ", ".join(dict.fromkeys(names)) or "unknown"


def _servers(results: Results) -> Table:
    rows = []
    for index, contender in enumerate(results.contenders):
        backends = [_backends(results, index, kind) for kind in ("moe", "dense", "attention")]
        accepted = ", ".join(f"{share:.0%}" for share in acceptance(results, index))
        rows.append([contender.label, *backends, accepted])
    return Table("Backends", ["Server", "MoE", "Dense", "Attention", "Accepted, by position"], rows)


def _method(results: Results) -> Iterator[str]:
    workload = results.workload
    machines = "; ".join(f"{m['gpu']}, driver {m['driver']}" for m in results.machines)
    tools = ", ".join(f"{name} {version}" for name, version in results.tools.items())
    yield f"Measured on {results.started:%Y-%m-%d} on {machines or 'no GPU'}, with {tools}."
    yield (
        f"Starts of each server, alone and by turns: {workload.rounds}. In each, after an output "
        f"check and a warm-up, runs of each case: {workload.runs}, for {workload.output_tokens} "
        f"tokens, with prompts from {results.text}. "
        f"A dot is a {'start' if workload.rounds > 1 else 'run'}."
    )
    if len(results.contenders) > 1:
        yield f"All the intervals hold together with {statistics.CONFIDENCE:.0%} confidence."
    for each in results.contenders:
        versions = ", ".join(f"{name} {version}" for name, version in each.versions.items())
        image = f"{each.image} ({versions})" if versions else each.image
        yield f"{each.label}: {each.model} on {image}."


def _speeds(found: list[Figure], labels: list[str]) -> Table:
    is_comparison = len(labels) > 1
    headings = ["Case", "Server", "Tokens/s", "Range"]
    if is_comparison:
        headings += [f"Against {labels[0]}", "Verdict"]
    rows = []
    for figure in found:
        spread = f"{min(figure.samples):.1f} to {max(figure.samples):.1f}"
        row = [figure.case, figure.contender, f"{figure.tokens_per_second:.1f}", spread]
        if figure.ratio:
            row += [figure.ratio.as_change, figure.ratio.verdict]
        elif is_comparison:
            row += ["", ""]
        rows.append(row)
    return Table("Speed", headings, rows)


def _shares(found: list[Figure]) -> Iterator[Table]:
    rows = []
    for figure in found:
        if share := figure.share:
            step = f"{share.sequences} x {share.tokens_per_step:.2f}"
            most = f"{share.ceiling_tokens_per_second:.1f}"
            rows.append([figure.case, figure.contender, step, most, f"{share.reached:.0%}"])
    if rows:
        headings = ["Case", "Server", "Sequences x tokens a step", "Ceiling", "Reached"]
        yield Table("Share of the ceiling", headings, rows)


def _ceiling_method(results: Results) -> Iterator[str]:
    if not ceiling.are_sparks(results.machines):
        yield "No share of a ceiling is given, as that arithmetic is only for a Spark's GB10."
        return
    yield (
        "The ceiling is arithmetic: a Spark's memory bandwidth over the weights that one token "
        "reads on a node, times the tokens that a step gives. With several tokens in a step it "
        "is out of reach, as they read more experts than one does."
    )
    for contender, start in zip(results.contenders, results.rounds[-1], strict=True):
        if limit := start.ceiling:
            yield f"{contender.label} reads {limit.gb_per_token:.3g} GB a token, by {limit.source}."
        else:
            yield f"{contender.label} has no ceiling, as it was not rehearsed for a GB10."


def _faster_and_worse(results: Results, found: list[Figure]) -> Iterator[str]:
    """Of two servers."""
    labels = [contender.label for contender in results.contenders]
    speeds = {figure.ratio.verdict for figure in found if figure.ratio}
    for index, objection in quality.objections(results).items():
        if (FASTER if index else SLOWER) in speeds:  # The ratios are of the second to the first.
            yield f"{labels[index]} is faster, but it is not the winner, as {objection}."


def _differences(found: list[Figure], labels: list[str]) -> Iterator[str]:
    first, *others = labels
    for label in others:
        differing = []
        for figure in found:
            ratio = figure.ratio
            if figure.contender == label and ratio and ratio.verdict != NO_DIFFERENCE:
                differing.append(f"{ratio.verdict} in {figure.case}: {ratio.as_change}")
        yield f"{label} against {first}: {'; '.join(differing) or NO_DIFFERENCE}."


def _reaches(results: Results, labels: list[str]) -> Iterator[str]:
    """A sentence for each way in which a server did, or did not, reach the patched kernels."""
    by_label = {}
    for index, label in enumerate(labels):
        by_label[label] = [starts[index].reach for starts in results.rounds]
    for how in dict.fromkeys(chain.from_iterable(by_label.values())):
        if how:  # A stock twin has nothing to say.
            servers = ", ".join(label for label in labels if how in by_label[label])
            yield f"With {servers}, the workload {how}."


def _plots(found: list[Figure]) -> list[Plot]:
    by_case = defaultdict(list)
    for figure in found:
        by_case[figure.case].append(Bar(figure.contender, figure.tokens_per_second, figure.samples))
    return [Plot(f"Tokens/s: {case}", bars) for case, bars in by_case.items()]


def report(results: Results, remarks: list[str]) -> BenchReport:
    """Any `remarks` take the place of the comparisons with the first contender."""
    found = list(figures(results))
    labels = [contender.label for contender in results.contenders]
    findings = list(remarks or [*_differences(found, labels), *_faster_and_worse(results, found)])
    findings += answers_report.findings(results)
    findings += _reaches(results, labels)
    tables = [_speeds(found, labels), *_shares(found), *answers_report.tables(results)]
    tables.append(_servers(results))
    method = [*_method(results), *_ceiling_method(results), *answers_report.method(results)]
    are_many = len(labels) > 2
    title = f"{labels[0]} to {labels[-1]}" if are_many else " against ".join(reversed(labels))
    return BenchReport(title, findings, tables, method, _plots(found))

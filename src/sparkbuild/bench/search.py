"""Searching the backends and the depth of speculation, one setting after another.

Every combination would take days of starts. So each setting is swept with the winners so far, and
the outcome is then measured afresh against the recipe, which a lucky sweep cannot survive.
"""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sparkbuild import terminal
from sparkbuild.bench import candidates, measuring, results, rounds, serving_report, verdicts
from sparkbuild.bench.candidates import Rehearse
from sparkbuild.bench.contenders import Entrant
from sparkbuild.bench.measuring import Bench
from sparkbuild.bench.report import BenchReport, Table
from sparkbuild.bench.results import Results
from sparkbuild.errors import PrerequisiteError, UsageError
from sparkbuild.launch.decision import decide
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.rehearsal import answers, before_launch, by_itself, refusal
from sparkbuild.launch.rehearsal.result import Rehearsal

FINAL = "final"
SUMMARY = "search.json"  # Written last, so it marks a search that has ended.
LONGEST_REASON = 300

Judge = Callable[[Results], tuple[int, str]]  # The winner's place, and a sentence about it.


@dataclass(frozen=True)
class Stage:
    name: str
    remark: str
    left_out: dict[str, str] = field(default_factory=dict)
    results: Results | None = None  # None if there was nothing to compare.


@dataclass(frozen=True)
class Outcome:
    winner: Entrant
    remark: str
    stages: list[Stage]


def rehearser(bench: Bench) -> Rehearse:
    """On this machine, as `rehearse` does. On a Spark, each start then finds its answer kept."""
    options = bench.options
    if options.platform != by_itself.NATIVE_PLATFORM:
        options = replace(options, platform=by_itself.NATIVE_PLATFORM, base=None)

    def rehearse(entrant: Entrant) -> tuple[Deployment, Rehearsal]:
        deployment = decide(options, recipe=entrant.recipe)
        if not before_launch.is_wanted(deployment):
            message = "a search needs rehearsals, and this server is not rehearsed"
            raise UsageError(message, "Name the values yourself, with --sweep.")
        return deployment, by_itself.rehearse(answers.ask(deployment), bench.building)

    return rehearse


def folder_for(bench: Bench, recipe: Entrant, asked: object, output: Path | None) -> Path:
    """That of the same search, if it was interrupted. `asked` is all else that sets it apart."""
    if output:
        was_begun = any(output.glob(f"*/{results.FILE}"))
        return output if was_begun else measuring.new_folder(output)
    decided = rounds.deployments([recipe], bench.options)
    same = bench.unmeasured([recipe], decided).model_dump_json(exclude={"started"}) + repr(asked)
    suffix = f"-search-{hashlib.sha256(same.encode()).hexdigest()[:8]}"
    begun = sorted(measuring.home().glob(f"*{suffix}"), reverse=True)
    unfinished = (folder for folder in begun if not (folder / SUMMARY).exists())
    return next(unfinished, None) or measuring.new_folder(None, suffix)


def _contest(
    bench: Bench, entrants: list[Entrant], judge: Judge, folder: Path
) -> tuple[Entrant, str, Results]:
    found, _ = bench.measure(entrants, folder, may_drop=True)
    if len(found.contenders) == 1:
        index, remark = 0, f"{entrants[0].label} stays, as no other would serve."
    else:
        index, remark = judge(found)
    serving_report.report(found, [remark]).save(folder)
    terminal.notice(remark)
    by_label = {entrant.label: entrant for entrant in entrants}
    return by_label[found.contenders[index].label], remark, found


def _require_accepted(deployment: Deployment, rehearsal: Rehearsal) -> None:
    if rehearsal.refused:
        raise refusal.error_for(deployment, rehearsal.message)
    if not rehearsal.accepted:
        message = f"a search needs rehearsals, and this model has none: {rehearsal.message}"
        raise PrerequisiteError(message, "Name the values yourself, with --sweep.")


def run(
    bench: Bench, recipe: Entrant, kinds: Collection[str], by: str, folder: Path, rehearse: Rehearse
) -> Outcome:
    deployment, rehearsal = rehearse(recipe)
    _require_accepted(deployment, rehearsal)
    fastest = partial(verdicts.winner, metric=by, reference=0)
    standing = recipe
    changes = []
    stages = []
    for kind in (each for each in candidates.SETTINGS if each in kinds):
        if reason := candidates.why_not(kind, deployment, rehearsal):
            stages.append(Stage(kind, f"Not searched, as {reason}."))
            continue
        entered = candidates.field_for(standing, kind, rehearse)
        if len(entered.entrants) == 1:
            stages.append(Stage(kind, "No other value is valid.", entered.left_out))
            continue
        terminal.notice(f"Comparing {', '.join(each.label for each in entered.entrants)}.")
        standing, remark, found = _contest(bench, entered.entrants, fastest, folder / kind)
        stages.append(Stage(kind, remark, entered.left_out | found.failed, found))
        if standing is not entered.entrants[0]:
            changes.append(standing.label)
    if not changes:
        return Outcome(recipe, f"The search found nothing to change in {recipe.label}.", stages)

    finalists = [recipe, replace(standing, label=" ".join(changes))]
    surely_faster = partial(verdicts.challenge, metric=by)
    winner, remark, found = _contest(bench, finalists, surely_faster, folder / FINAL)
    return Outcome(winner, remark, [*stages, Stage(FINAL, remark, found.failed, found)])


def as_json(outcome: Outcome) -> list[dict[str, object]]:
    return [
        {
            "name": stage.name,
            "finding": stage.remark,
            "left_out": stage.left_out,
            "results": stage.results and serving_report.as_json(stage.results),
        }
        for stage in outcome.stages
    ]


def report(outcome: Outcome, name: str) -> BenchReport:
    """The last comparison in full, after a line for each stage."""
    rows = [[stage.name, stage.remark] for stage in outcome.stages]
    tables = [Table("Search", ["Stage", "Finding"], rows)]
    left_out = [
        [label, why.partition("\n")[0][:LONGEST_REASON]]
        for stage in outcome.stages
        for label, why in stage.left_out.items()
    ]
    if left_out:
        tables.append(Table("Left out", ["Value", "Why"], left_out))
    title = f"A search for {name}"
    measured = [stage.results for stage in outcome.stages if stage.results]
    if not measured:
        return BenchReport(title, [outcome.remark], tables, method=[])
    last = serving_report.report(measured[-1], [outcome.remark])
    return replace(last, title=title, tables=[*tables, *last.tables])

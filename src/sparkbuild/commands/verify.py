"""`verify`."""

import shlex

from sparkbuild import terminal
from sparkbuild.engine import connect
from sparkbuild.errors import PrerequisiteError, UsageError, did_you_mean
from sparkbuild.image import self_test, verification
from sparkbuild.image.plan import checked_reference, make_plan
from sparkbuild.image.reports import Report, refuse_failures
from sparkbuild.recipe.loader import load_recipe


def report_json(report: Report) -> dict[str, object]:
    return {"passed": report.passed, **report.model_dump()}


def show_report(report: Report) -> None:
    rows = [[c.name, "passed" if c.passed else "FAILED", c.summary] for c in report.checks]
    terminal.table(["Check", "Result", "Found"], rows)


def verify(
    name: str,
    platform: str,
    base: str | None,
    chosen: str | None,
    only: list[str],
    gpu: bool,
    as_json: bool,
) -> None:
    plan = make_plan(load_recipe(name), platform, base)
    for check in set(only) - set(known := verification.checks_for(plan)):
        raise UsageError(f"this recipe has no check {check}", did_you_mean(check, known))
    if gpu and "gate" not in known:
        raise UsageError("this recipe has none of our kernels to run", "Leave out --gpu.")
    names = (
        [checked_reference(chosen, "--image")] if chosen else [plan.image, plan.unverified_image]
    )
    with connect() as engine:
        found = [(tag, image) for tag in names if (image := engine.image(tag))]
        if not found:
            remedy = f"Build it with: sparkbuild build -r {shlex.quote(name)} --platform {platform}"
            raise PrerequisiteError(f"there is no image {names[0]}", remedy)
        tag, image = found[0]
        report = verification.verify(plan, image, engine, only)
    if gpu and report.passed:
        report = Report(image_id=image.id, checks=[*report.checks, self_test.run_on_gpu(tag)])
    if as_json:
        terminal.result_json({"image": tag, **report_json(report)})
    else:
        show_report(report)
    refuse_failures(report, tag)

"""`verify`."""

import shlex
from functools import partial
from typing import Annotated

from typer import Option, Typer

from sparkbuild import DEFAULT_PLATFORM, DEFAULT_RECIPE, terminal
from sparkbuild.cli.options import builds, common
from sparkbuild.errors import PrerequisiteError, UsageError, did_you_mean
lazy from sparkbuild.engine import Engine, Image, connect
lazy from sparkbuild.image import last_built, self_test, verification
lazy from sparkbuild.image.contents import Contents, carried
lazy from sparkbuild.image.plan import architecture_of, make_plan
lazy from sparkbuild.image.reports import Report, refuse_failures
lazy from sparkbuild.recipe.loader import load_recipe
lazy from sparkbuild.recipe.model import checked_reference

app = Typer()


def show_report(report: Report) -> None:
    rows = [
        [check.name, "passed" if check.passed else "FAILED", check.summary]
        for check in report.checks
    ]
    terminal.table(["Check", "Result", "Found"], rows)


def _subject(
    name: str | None, platform: str | None, base: str | None, chosen: str | None, engine: Engine
) -> tuple[str, Image, Contents]:
    """The image's name, the image, and what it must hold."""
    if chosen and not name:
        image = engine.image(checked_reference(chosen, "--image"))
        if image is None:
            raise PrerequisiteError(f"there is no image {chosen}", f"Run: docker pull {chosen}")
        contents = carried(chosen, image.labels)
        if platform:
            contents = contents.model_copy(update={"architecture": architecture_of(platform)})
        return chosen, image, contents
    name = name or DEFAULT_RECIPE
    platform = platform or DEFAULT_PLATFORM
    recipe = load_recipe(name, flags=partial(last_built.flags_of, platform=platform))
    plan = make_plan(recipe, platform, base)
    tags = [checked_reference(chosen, "--image")] if chosen else [plan.image, plan.unverified_image]
    for tag in tags:
        if image := engine.image(tag):
            return tag, image, plan.contents
    remedy = f"Build it with: sparkbuild build -r {shlex.quote(name)} --platform {plan.platform}"
    raise PrerequisiteError(f"there is no image {tags[0]}", remedy)


@app.command(
    rich_help_panel="Images", epilog="Example: sparkbuild verify -r qwen35-122b --only gate"
)
def verify(
    name: common.OptionalRecipe = None,
    platform: builds.OptionalPlatform = None,
    base: builds.Base = None,
    chosen: Annotated[
        str | None,
        Option(
            "--image", description="Verify this image: by what it carries, or against --recipe."
        ),
    ] = None,
    only: Annotated[
        tuple[str, ...],
        Option("--only", description="Run only this check; may be repeated.", metavar="CHECK"),
    ] = (),
    gpu: Annotated[
        bool, Option("--gpu", description="Also run our kernels on this machine's GPU.")
    ] = False,
    as_json: common.Json = False,
) -> None:
    """Prove what an image holds. Only --gpu needs a GPU."""
    with connect() as engine:
        tag, image, contents = _subject(name, platform, base, chosen, engine)
        known = verification.checks_for(contents)
        for check in only:
            if check not in known:
                raise UsageError(f"this image has no check {check}", did_you_mean(check, known))
        if gpu and "gate" not in known:
            raise UsageError("this image has none of our kernels to run", "Leave out --gpu.")
        report = verification.verify(contents, image, engine, only)
    if gpu and report.passed:
        on_gpu = self_test.run_on_gpu(tag, contents.patches)
        report = Report(image_id=image.id, checks=[*report.checks, *on_gpu])
    if as_json:
        terminal.result_json({"image": tag, **report.as_json()})
    else:
        show_report(report)
    refuse_failures(report, tag)

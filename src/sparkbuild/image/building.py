"""From a plan to a tagged image. An image gets its tags only after it passes verification."""

import json
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from sparkbuild import terminal
from sparkbuild.engine import Engine, Image
from sparkbuild.errors import BuildError
from sparkbuild.image import buildkit, disk, reports, verification
from sparkbuild.image.plan import INPUTS_LABEL, Plan, changed_inputs
from sparkbuild.network import read_network

BASE_LABEL = "org.opencontainers.image.base.digest"


@dataclass
class Outcome:
    image: Image
    built: bool = False
    changed: list[str] = field(default_factory=list)
    log: str | None = None
    report: reports.Report | None = None
    seconds: dict[str, float] = field(default_factory=dict)


def _current(name: str, plan: Plan, engine: Engine) -> Image | None:
    """The image under this name, unless the base that it was built on has been replaced."""
    image, base = engine.image(name), buildkit.local_base(plan, engine)
    if image is None or image.labels.get(INPUTS_LABEL) != json.dumps(plan.inputs):
        return None
    return None if base and base.digest != image.labels.get(BASE_LABEL) else image


def _what_changed(plan: Plan, readable_tag: str, engine: Engine) -> list[str]:
    previous = engine.image(readable_tag) or next(iter(engine.images(INPUTS_LABEL)), None)
    if previous is None or INPUTS_LABEL not in previous.labels:
        return []
    if engine.image(plan.image):
        return [f"the image behind {plan.base} changed"]
    changed = changed_inputs(json.loads(previous.labels[INPUTS_LABEL]), plan.inputs)
    return changed or ["the order of the patches or mods, or sparkbuild's own build steps, changed"]


def _build(plan: Plan, readable_tag: str, engine: Engine, network_mode: str | None) -> Outcome:
    from sparkbuild.image import verdicts  # Slow to import, and an up-to-date image needs none.

    start = time.monotonic()
    changed = _what_changed(plan, readable_tag, engine)
    terminal.notice(f"Building {plan.image}" + (f": {'; '.join(changed)}" if changed else ""))
    base, network = buildkit.find_base(plan, engine), read_network()
    if not plan.derived:
        disk.check_disk(plan, engine)
        verdicts.refuse_conflicts(verdicts.judge(plan, network))
    labels = {
        INPUTS_LABEL: json.dumps(plan.inputs),
        BASE_LABEL: base.digest,
        "org.opencontainers.image.base.name": plan.base.partition("@")[0],
        "org.opencontainers.image.created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    output = ["--load", f"--tag={plan.unverified_image}"]
    output += [f"--label={name}={value}" for name, value in labels.items()]
    log = buildkit.run(plan, engine, base, network, network_mode, output)
    if (image := engine.image(plan.unverified_image)) is None:
        raise BuildError("the image was removed as soon as it was built", "Build again.")
    return Outcome(image, True, changed, str(log), seconds={"build": time.monotonic() - start})


def _tag(image: Image, plan: Plan, tags: list[str], engine: Engine) -> None:
    replaced = engine.image(plan.image)
    for tag in (plan.image, *tags):
        if tag not in image.tags:
            engine.tag(image.id, tag)
    engine.remove_image(plan.unverified_image)
    if replaced and (old := engine.image(replaced.id)) and not old.tags:
        engine.remove_image(old.id)


def ensure_image(
    plan: Plan,
    readable_tag: str,
    tags: list[str],
    engine: Engine,
    network_mode: str | None,
    verify: bool,
) -> Outcome:
    """Build if need be, verify if asked, then give the image its content tag and `tags`."""
    if image := _current(plan.image, plan, engine):
        report = reports.remembered(plan.contents, image.id)
        if report or not verify:
            _tag(image, plan, tags, engine)
            return Outcome(image, report=report)
    with buildkit.one_at_a_time():
        image = _current(plan.image, plan, engine) or _current(plan.unverified_image, plan, engine)
        outcome = Outcome(image) if image else _build(plan, readable_tag, engine, network_mode)
        if verify:
            start = time.monotonic()
            outcome.report = reports.remembered(plan.contents, outcome.image.id)
            outcome.report = outcome.report or verification.verify(
                plan.contents, outcome.image, engine
            )
            outcome.seconds["verify"] = time.monotonic() - start
        if outcome.report is None or outcome.report.passed:
            _tag(outcome.image, plan, tags, engine)
        return outcome

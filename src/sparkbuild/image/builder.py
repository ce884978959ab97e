"""From a plan to a tagged image. An image gets its tags only after it passes verification."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from sparkbuild import paths, terminal
from sparkbuild.engine import Engine, Image
from sparkbuild.errors import BuildError, PrerequisiteError
from sparkbuild.image import buildkit, disk, reports, verification
from sparkbuild.image.checkpoints import Seed, covers
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import INPUTS_LABEL, Plan, changed_inputs
from sparkbuild.image.stages import PATCHED
from sparkbuild.network import read_network
lazy from sparkbuild.image import turns, verdicts  # Slow to import, and only builds need them.

BASE_LABEL = "org.opencontainers.image.base.digest"
SEED_IMAGE = "sparkbuild-seed:pulled"


@dataclass
class Outcome:
    image: Image
    built: bool = False
    pulled: bool = False
    changed: list[str] = field(default_factory=list)
    log: str | None = None
    report: reports.Report | None = None
    seconds: dict[str, float] = field(default_factory=dict)


def origin_labels() -> dict[str, str]:
    """The repository and commit that GitHub Actions or GitLab CI is building."""
    if repository := os.environ.get("GITHUB_REPOSITORY"):
        source = f"{os.environ.get('GITHUB_SERVER_URL')}/{repository}"
    else:
        source = os.environ.get("CI_PROJECT_URL", "")
    commit = os.environ.get("GITHUB_SHA") or os.environ.get("CI_COMMIT_SHA")
    found = {"org.opencontainers.image.source": source, "org.opencontainers.image.revision": commit}
    return {name: value for name, value in found.items() if value}


def _adoption(image: Image) -> Path:
    return paths.state() / "adopted" / image.id.partition(":")[2]


def adopt(image: Image) -> None:
    """Note that an image's base came from a registry with it, and is not the local one."""
    record = _adoption(image)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.touch()


def _current(name: str, plan: Plan, engine: Engine) -> Image | None:
    """The image under this name, unless the base that it was built on has been replaced."""
    image = engine.image(name)
    base = buildkit.local_base(plan, engine)
    if image is None or image.labels.get(INPUTS_LABEL) != json.dumps(plan.inputs):
        return None
    base_was_replaced = base is not None and base.digest != image.labels.get(BASE_LABEL)
    if base_was_replaced and not _adoption(image).exists():
        return None
    return image


def existing(plan: Plan, engine: Engine) -> Image | None:
    return _current(plan.image, plan, engine) or _current(plan.unverified_image, plan, engine)


def _last_image(plan: Plan, readable_tag: str) -> Path:
    """Holds the ID of the recipe's last image. The readable tag skips those not verified."""
    name = f"{readable_tag}+mods" if plan.derived else readable_tag
    return paths.state() / "last-images" / name


def _what_changed(plan: Plan, readable_tag: str, engine: Engine) -> list[str]:
    record = _last_image(plan, readable_tag)
    previous = engine.image(record.read_text() if record.exists() else readable_tag)
    if previous is None or INPUTS_LABEL not in previous.labels:
        return []
    if engine.image(plan.image):
        return [f"the image behind {plan.base} changed"]
    changed = changed_inputs(json.loads(previous.labels[INPUTS_LABEL]), plan.inputs)
    return changed or ["the order of the patches or mods, or sparkbuild's own build steps, changed"]


def _output_arguments(plan: Plan, base: buildkit.Base, seed: Seed | None) -> list[str]:
    arguments = ["--load", f"--tag={plan.unverified_image}"]
    if seed:
        arguments += seed.arguments
    labels = {
        **origin_labels(),
        INPUTS_LABEL: json.dumps(plan.inputs),
        BASE_LABEL: base.digest,
        "org.opencontainers.image.base.name": plan.base.partition("@")[0],
        "org.opencontainers.image.created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return arguments + [f"--label={name}={value}" for name, value in labels.items()]


@contextmanager
def _pulled_first(seed: Seed | None, engine: Engine) -> Iterator[None]:
    """The classic store deletes each download once unpacked, and BuildKit only after the last."""
    if seed is None or engine.uses_containerd_store or disk.holds(seed, engine):
        yield
        return
    try:
        seed.pull(SEED_IMAGE)
        yield
    finally:
        engine.remove_image(SEED_IMAGE)


def _build(
    plan: Plan, readable_tag: str, engine: Engine, building: BuildOptions, seed: Seed | None
) -> Outcome:
    start = time.monotonic()
    compiles = plan.build.strategy == "source" and not plan.derived
    if compiles and engine.architecture != plan.architecture:
        raise PrerequisiteError(
            f"a source build for {plan.platform} would run its compilers under emulation",
            f"Build it on an {plan.architecture} machine, or use 'strategy: overlay'.",
        )
    changed = _what_changed(plan, readable_tag, engine)
    reason = f": {'; '.join(changed)}" if changed else ""
    terminal.notice(f"Building {plan.image}{reason}")
    found = buildkit.find_base(plan, engine)
    network = read_network()
    # A seed's layers lie on the base that it was published with.
    base = buildkit.Base(seed.base_digest, local=True) if seed else found
    in_turns = not plan.derived and disk.check_disk(plan, engine, seed, building.disk_promised)
    is_patched = covers(seed, PATCHED, plan)
    if not plan.derived and not is_patched:  # This downloads the patched projects' wheels.
        verdicts.refuse_conflicts(verdicts.judge(plan, network))
    output = _output_arguments(plan, base, seed)
    earlier_turns = turns.take(plan, engine, seed) if in_turns else ()
    # With room for both, BuildKit pulls the seed while it compiles.
    with _pulled_first(seed if in_turns or is_patched else None, engine):
        log = buildkit.run(plan, engine, base, network, building, output, earlier_turns)
    image = engine.image(plan.unverified_image)
    if image is None:
        raise BuildError("the image was removed as soon as it was built", "Build again.")
    if base.digest != found.digest:
        adopt(image)
    return Outcome(
        image,
        built=True,
        changed=changed,
        log=str(log),
        seconds={"build": time.monotonic() - start},
    )


def _tag(image: Image, plan: Plan, tags: list[str], engine: Engine) -> None:
    replaced = engine.image(plan.image)
    for tag in (plan.image, *tags):
        if tag not in image.tags:
            engine.tag(image.id, tag)
    engine.remove_image(plan.unverified_image)
    if replaced:
        old = engine.image(replaced.id)  # Again, to see which tags it has left.
        if old and not old.tags:
            engine.remove_image(old.id)


def ensure_image(
    plan: Plan,
    readable_tag: str,
    tags: list[str],
    engine: Engine,
    building: BuildOptions,
    seed: Seed | None = None,
) -> Outcome:
    """Build if need be, verify if asked, then give the image its content tag and `tags`."""
    if image := _current(plan.image, plan, engine):
        report = reports.remembered(plan.contents, image.id)
        if report or not building.verify:
            _tag(image, plan, tags, engine)
            paths.write(_last_image(plan, readable_tag), image.id)
            return Outcome(image, report=report)
    with buildkit.one_at_a_time():
        image = existing(plan, engine)
        outcome = Outcome(image) if image else _build(plan, readable_tag, engine, building, seed)
        paths.write(_last_image(plan, readable_tag), outcome.image.id)
        if building.verify:
            start = time.monotonic()
            outcome.report = reports.remembered(plan.contents, outcome.image.id)
            if outcome.report is None:
                outcome.report = verification.verify(plan.contents, outcome.image, engine)
            outcome.seconds["verify"] = time.monotonic() - start
        if outcome.report is None or outcome.report.passed:
            _tag(outcome.image, plan, tags, engine)
        return outcome

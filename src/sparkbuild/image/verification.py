"""Running the checks of sparkbuild.inside.verify in an image, and remembering that it passed."""

import re
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise

from sparkbuild import terminal
from sparkbuild.engine import Engine, Image
from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats.checks import RESULT_PREFIX, groups_for
from sparkbuild.image.build_log import NEEDS_QEMU, QEMU_REMEDY
from sparkbuild.image.contents import Contents
from sparkbuild.image.reports import Check, Report, check_files, remember

# Debian's arm64 programs sign each return address and mark each branch target, and QEMU works
# through all of that. On this processor, which is Armv8.2, those instructions do nothing.
QUICK_PROCESSOR = "QEMU_CPU=neoverse-n1"
# A mod may have code for a newer one, and QEMU 6 does not know this one.
NEEDS_USUAL_PROCESSOR = re.compile("Illegal instruction|unable to find CPU model")


def checks_for(contents: Contents) -> list[str]:
    names = ["platform"]  # The host checks this one itself, before it runs the image.
    for group in groups_for(contents):
        names += group
    return names


class _Progress:
    """A row for the check that each group has come to."""

    def __init__(self, groups: list[list[str]], stages: terminal.Stages) -> None:
        self._stages = stages
        self._next = {name: later for group in groups for name, later in pairwise(group)}
        self._started: dict[str, float] = {}
        for group in groups:
            self._start(group[0])

    def _start(self, name: str) -> None:
        self._started[name] = time.monotonic()
        self._stages.working(f"verify {name}", "")

    def finish(self, check: Check) -> None:
        if check.name not in self._started:  # It failed out of turn, with the import of torch.
            self._start(check.name)
        outcome = "passed" if check.passed else "failed"
        seconds = time.monotonic() - self._started[check.name]
        self._stages.finished(f"verify {check.name}", f"{outcome} in {seconds:.1f} s")
        later = self._next.get(check.name)
        if later and later not in self._started:
            self._start(later)


def collect(lines: Iterable[str], groups: list[list[str]], stages: terminal.Stages) -> list[Check]:
    """Each check's first answer, in the groups' order. One that gave none has failed."""
    names = [name for group in groups for name in group]
    progress = _Progress(groups, stages)
    answers: dict[str, Check] = {}
    tail: deque[str] = deque(maxlen=3)
    for line in filter(None, lines):
        if not line.startswith(RESULT_PREFIX):
            tail.append(line)
            continue
        check = Check.model_validate_json(line.removeprefix(RESULT_PREFIX))
        if check.name in names and check.name not in answers:
            answers[check.name] = check
            progress.finish(check)
        if len(answers) == len(names):
            break
    last_words = " ".join(tail)
    if not answers and re.search(NEEDS_QEMU, last_words):
        raise PrerequisiteError("this machine cannot run the image", QEMU_REMEDY)
    reason = f"the container stopped before this check ended. {last_words}".strip()
    for name in names:
        if name not in answers:
            answers[name] = Check(name=name, passed=False, summary=reason)
            progress.finish(answers[name])
    return [answers[name] for name in names]


def _chosen_groups(contents: Contents, only: Sequence[str]) -> list[list[str]]:
    groups = []
    for group in groups_for(contents):
        chosen = [name for name in group if not only or name in only]
        if chosen:
            groups.append(chosen)
    return groups


def _run_inside(
    contents: Contents, image: Image, engine: Engine, only: Sequence[str], *variables: str
) -> list[Check]:
    groups = _chosen_groups(contents, only)
    if not groups:
        return []
    command = ["env", "PYTHONPATH=/sparkbuild", *variables]
    command += ["python3", "-P", "-m", "sparkbuild.inside.verify"]
    command += [",".join(group) for group in groups]
    files = check_files(contents)
    with (
        terminal.Stages("Checking the image") as stages,
        engine.container(image, command, files) as lines,
    ):
        return collect(lines, groups, stages)


def _run_emulated(
    contents: Contents, image: Image, engine: Engine, only: Sequence[str]
) -> list[Check]:
    """On a processor that is quick to emulate, and on QEMU's usual one where that will not do."""
    checks = _run_inside(contents, image, engine, only, QUICK_PROCESSOR)
    if any(not check.passed and NEEDS_USUAL_PROCESSOR.search(check.summary) for check in checks):
        terminal.notice("Verifying again on QEMU's usual processor, which is slower.")
        return _run_inside(contents, image, engine, only)
    return checks


def verify(contents: Contents, image: Image, engine: Engine, only: Sequence[str] = ()) -> Report:
    platform = f"linux/{contents.architecture}"
    is_right = image.platform == platform
    summary = image.platform
    if not is_right:
        summary += f", and {platform} was asked for"
    checks = [Check(name="platform", passed=is_right, summary=summary)]
    if is_right:
        is_emulated_arm = contents.architecture == "arm64" != engine.architecture
        run = _run_emulated if is_emulated_arm else _run_inside
        checks += run(contents, image, engine, only)
    report = Report(image_id=image.id, checks=checks)
    # Passing some checks proves nothing of the rest, but failing one cancels an earlier pass.
    if not only or not report.passed:
        remember(contents, report)
    return report

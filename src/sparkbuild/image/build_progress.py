"""How far a build has got, in the words of someone who has not read its Dockerfile."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sparkbuild.image.build_log import CACHED, EXPORT, BuildLog
from sparkbuild.image.dockerfile import RunStep, Setting, Stage
from sparkbuild.progress import Job


class Work(NamedTuple):
    doing: str
    weight: int  # Roughly its seconds on two cores. Only the proportions count.


# By a stage's name. The first match wins, and of the running stages the earliest here is shown.
WORK = {
    "vllm-libraries": Work("compiling vLLM", 1500),
    "modules$": Work("compiling FlashInfer's kernels", 1000),
    "mod-": Work("running mods", 1),
    "wheels-": Work("downloading packages", 4),
    "bytecode-|sparkbuild-packages": Work("installing packages", 3),
    "kernels": Work("compiling GPU kernels", 25),
    "python|system-on-|compiler-on-": Work("installing system packages", 10),
    EXPORT: Work("saving it", 15),
    "sparkbuild-patched": Work("applying patches", 1),
    "": Work("", 1),
}


def _work_of(stage: str) -> Work:
    return next(work for pattern, work in WORK.items() if re.match(pattern, stage))


def stages_that_run(stages: Sequence[Stage], builder: str) -> set[str]:
    """Those with steps that the last one needs, on a builder of that architecture."""
    needed = {stages[-1].name}
    running = set()
    for stage in reversed(stages):  # A stage needs only earlier ones.
        if stage.name not in needed:
            continue
        names = [stage.parent, *(read.stage for read in stage.reads)]
        names += [step.after for step in stage.steps if isinstance(step, RunStep)]
        needed.update(name.replace("${BUILDARCH}", builder) for name in names)
        if not all(isinstance(step, Setting) for step in stage.steps):
            running.add(stage.name)
    return running


class BuildProgress:
    def __init__(self, stages: Sequence[Stage], builder: str, job: Job) -> None:
        self._left = stages_that_run(stages, builder) | {EXPORT}
        self._done = 0
        self._job = job
        self._measure()

    def _measure(self) -> None:
        left = sum(_work_of(stage).weight for stage in self._left)
        self._job.measure(self._done, self._done + left)

    def follow(self, log: BuildLog) -> None:
        left_before = len(self._left)
        for step in log.steps.values():
            if step.stage == EXPORT:  # BuildKit does not name a stage that equals another.
                self._left &= {EXPORT}
            elif step.stage in self._left and step.last and step.outcome:
                self._left.remove(step.stage)
                if step.outcome != CACHED:  # That took no time, so it says nothing of the pace.
                    self._done += _work_of(step.stage).weight
        if len(self._left) < left_before:
            self._measure()
        running = {
            _work_of(step.stage) for step in log.steps.values() if step.title and not step.outcome
        }
        self._job.doing = next((work.doing for work in WORK.values() if work in running), "")

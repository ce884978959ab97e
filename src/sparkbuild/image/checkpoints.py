"""Keys for the points in an image from which a build can go on, with a published image's layers.

A key covers all that the layers up to its point are made from: each stage's instructions, and the
files and stages that those read. The Dockerfile is rendered from the same data, so no step or file
can be forgotten.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sparkbuild.formats import lock_parts
from sparkbuild.image.dockerfile import RunStep, Stage, text_of
from sparkbuild.image.plan import Plan, fingerprint
from sparkbuild.image.stages import SYSTEM
from sparkbuild.image.steps import LOCKED
from sparkbuild.recipe.content import Content

# Left out, so that a new pin or a new uv does not change the keys of wheels that stay the same.
# The lock enters by the parts of it that a step mounts.
NO_INPUT = ("lock", "tools")


@dataclass(frozen=True)
class Checkpoint:
    stage: str
    key: str
    later: tuple[str, ...]  # The instructions that follow it, each an entry in the history.


@dataclass(frozen=True)
class Seed:
    """An image in a registry that stands in for a stage."""

    stage: str
    reference: str
    base_digest: str
    has_wheels: bool
    top_layer: str
    pull: Callable[[str], None]  # Has the engine pull it, under this tag.

    @property
    def arguments(self) -> list[str]:
        """For buildx."""
        return [f"--build-context={self.stage}=docker-image://{self.reference}"]


def _at_or_under(path: str, files: dict[str, Content]) -> dict[str, Content]:
    return {name: files[name] for name in files if name == path or name.startswith(f"{path}/")}


class _Keys:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stages = {stage.name: stage for stage in plan.stages if stage.name not in NO_INPUT}
        self._known: dict[str, str] = {}
        parts = lock_parts.split(plan.lock.text().encode())
        self._lock_parts: dict[str, Content] = {
            f"{LOCKED}/{name}": text.encode() for name, text in parts.items()
        }

    def of(self, name: str) -> str:
        name = self._as_if_native(name)
        if name not in self._stages:  # A base, scratch, or one of NO_INPUT.
            return f"{self._plan.platform} {self._plan.base}"
        if name not in self._known:
            self._known[name] = fingerprint(self._inputs(self._stages[name]))
        return self._known[name]

    def _as_if_native(self, text: str) -> str:
        """A cross build makes what a native one makes."""
        return text.replace("${BUILDARCH}", self._plan.architecture)

    def _inputs(self, stage: Stage) -> dict[str, Content]:
        inputs: dict[str, Content] = {
            "FROM": self.of(stage.parent).encode(),
            "instructions": self._instructions(stage).encode(),
        }
        for read in stage.reads:
            source = self._as_if_native(read.source)
            if read.stage == "lock":
                inputs |= _at_or_under(source, self._lock_parts)
            elif read.stage:
                inputs[f"stage {read.stage}"] = self.of(read.stage).encode()
            else:
                # A fork's archive is not among these, but its path is its hash.
                inputs |= _at_or_under(source, self._plan.context)
        return inputs

    def _instructions(self, stage: Stage) -> str:
        words = []
        for step in stage.steps:
            if isinstance(step, RunStep):
                step = replace(step, after="")  # When a step runs does not change what it makes.
            words += text_of(step).split()
        return self._as_if_native(" ".join(words))


def checkpoints(plan: Plan) -> list[Checkpoint]:
    """The last first."""
    keys = _Keys(plan)
    by_name = {stage.name: stage for stage in plan.stages}
    found: list[Checkpoint] = []
    later: list[str] = []
    stage = plan.stages[-1]
    while stage.name != SYSTEM:
        later = [step.keyword for step in stage.steps] + later
        stage = by_name[stage.parent]
        found.append(Checkpoint(stage.name, keys.of(stage.name)[:32], tuple(later)))
    return found


def covers(seed: Seed | None, stage: str, plan: Plan) -> bool:
    """Whether the seed has the layers of that stage of the image, which then does not run."""
    names = [each.name for each in plan.stages]
    return seed is not None and names.index(seed.stage) >= names.index(stage)

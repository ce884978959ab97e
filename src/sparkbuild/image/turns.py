"""Building on a small disk: a few stages in each turn, and dropping used wheels between turns.

A build holds each wheel twice, in its own stage and in the image, and BuildKit frees nothing until
it ends. The stages stay the same here, so the image and the cache's keys do too.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sparkbuild import paths
from sparkbuild.engine import CacheRecord, Engine
from sparkbuild.image import cleanup
from sparkbuild.image.checkpoints import Seed
from sparkbuild.image.dockerfile import CopyStep, RunStep, Stage, text_of
from sparkbuild.image.plan import Plan
from sparkbuild.image.stages import PACKAGES

WHEELS = "wheels-"  # Starts the name of each stage that downloads some.
TURN = "sparkbuild-turn"
# A build lets go of its records a moment after it ends.
TRIES_TO_REMOVE = 10
SECONDS_TO_LET_GO = 0.2


@dataclass(frozen=True)
class Turn:
    targets: list[str]
    used_up: list[Stage]  # The stages of wheels that no later turn reads.


class _Graph:
    """The stages that the last one needs. What a seed stands in for needs none."""

    def __init__(self, stages: Sequence[Stage], builder: str, seeded: str) -> None:
        self._builder = builder
        self.stages = {stage.name: stage for stage in stages if stage.name != seeded}
        self.last = stages[-1].name

    def _known(self, names: Iterable[str]) -> list[str]:
        spelt_out = (name.replace("${BUILDARCH}", self._builder) for name in names)
        return [name for name in spelt_out if name in self.stages]

    def inputs(self, name: str) -> list[str]:
        stage = self.stages[name]
        awaited = [step.after for step in stage.steps if isinstance(step, RunStep)]
        return self._known([stage.parent, *awaited, *(read.stage for read in stage.reads)])

    def in_order(self, targets: Iterable[str]) -> list[str]:
        """These and all that they need, each after its inputs, and a parent before the others."""
        found: list[str] = []

        def visit(name: str) -> None:
            if name not in found:
                for needed in self.inputs(name):
                    visit(needed)
                found.append(name)

        for target in targets:
            visit(target)
        return found

    def needs_the_image(self, name: str) -> bool:
        return any(each.startswith(PACKAGES) for each in self.in_order([name]))

    def wheels_in(self, name: str) -> str | None:
        """The stage of wheels that this one is, or is built on."""
        if name.startswith(WHEELS):
            return name
        parents = self._known([self.stages[name].parent])
        return self.wheels_in(parents[0]) if parents else None

    def wheels_for(self, names: Iterable[str]) -> set[str]:
        """The stages of wheels that must be at hand to build these."""
        inputs = (needed for name in names for needed in self.inputs(name))
        return {wheels for needed in inputs if (wheels := self.wheels_in(needed))}


def _first_targets(readers: list[str], graph: _Graph) -> list[str]:
    """The kernels, while the image takes no room yet, and the layers whose wheels they read.

    These take longest, and run side by side as in any build.
    """
    compilers = [name for name in readers if not graph.needs_the_image(name)]
    wheels = graph.wheels_for(compilers)
    layers = [name for name in readers if name.startswith(PACKAGES)]
    return compilers + [name for name in layers if wheels & graph.wheels_for([name])]


def schedule(stages: Sequence[Stage], builder: str, seeded: str = "") -> list[Turn]:
    """The turns before the one that makes the image, on a builder of that architecture."""
    graph = _Graph(stages, builder, seeded)
    needed = graph.in_order([graph.last])
    readers = [name for name in needed if not graph.wheels_in(name) and graph.wheels_for([name])]
    # Each stage of wheels waits for the one before, which can go as soon as it has ended.
    later = [name for name in needed if name in readers or name.startswith(WHEELS)]
    turns: list[Turn] = []
    built: set[str] = set()
    dropped: set[str] = set()
    for targets in [_first_targets(readers, graph), *([name] for name in later)]:
        if built.issuperset(targets):
            continue
        afterwards = built.union(graph.in_order(targets))
        awaited = graph.wheels_for(name for name in needed if name not in afterwards)
        held = {name for name in afterwards if name.startswith(WHEELS)} - dropped
        used_up = held - awaited
        if used_up or targets[0] in readers:
            turns.append(Turn(targets, [graph.stages[name] for name in sorted(used_up)]))
            built = afterwards
            dropped |= used_up
    return turns


def _is_result_of(record: CacheRecord, stage: Stage) -> bool:
    """BuildKit describes a record by its command."""
    described = " ".join(record.description.split())
    commands = (" ".join(step.lines) for step in stage.steps if isinstance(step, RunStep))
    return any(described.endswith(" ".join(command.split())) for command in commands)


def records_of(stages: Sequence[Stage], records: list[CacheRecord]) -> list[CacheRecord]:
    """Those of these stages, and all that lie on those. Children first."""
    found: dict[str, CacheRecord] = {}
    for record in reversed(cleanup.children_first(records)):
        lies_on_one = any(parent in found for parent in record.parents)
        if lies_on_one or any(_is_result_of(record, stage) for stage in stages):
            found[record.id] = record
    return list(reversed(found.values()))


def _drop(stages: Sequence[Stage], earlier: set[str], engine: Engine) -> None:
    """What earlier builds left stays, as it makes their recipes' next builds quick."""
    for _ in range(TRIES_TO_REMOVE):
        own = [record for record in engine.build_cache() if record.id not in earlier]
        records = records_of(stages, own)
        if not any(record.in_use for record in records):
            break
        time.sleep(SECONDS_TO_LET_GO)
    for record in records:
        engine.remove_cache_record(record.id)


def _dockerfile(plan: Plan, turn: Turn) -> str:
    """A build has one target, so this ends with a stage that takes a file from several."""
    copies = [CopyStep("/etc/debian_version", "/", name, link=False) for name in turn.targets]
    return "\n".join([plan.dockerfile, f"FROM scratch AS {TURN}", *map(text_of, copies), ""])


def take(plan: Plan, engine: Engine, seed: Seed | None = None) -> Iterator[list[str]]:
    """buildx's arguments for each turn. Asking for the next says that the last one has ended."""
    earlier = {record.id for record in engine.build_cache()}
    seeding = seed.arguments if seed else []
    for turn in schedule(plan.stages, engine.architecture, seed.stage if seed else ""):
        with paths.scratch() as folder:
            (folder / "Dockerfile").write_text(_dockerfile(plan, turn))
            yield [f"--file={folder}/Dockerfile", "--output=type=cacheonly", *seeding]
        if turn.used_up:
            _drop(turn.used_up, earlier, engine)

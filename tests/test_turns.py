"""Building in turns, on a disk that cannot hold the wheels twice."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import NATIVE, prunes, small_recipe, write_mod

from sparkbuild.engine import connect
from sparkbuild.image import builder, cleanup, disk, turns
from sparkbuild.image.checkpoints import checkpoints
from sparkbuild.image.dockerfile import RunStep
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import make_plan
from sparkbuild.image.stages import PACKAGES
from sparkbuild.recipe.loader import load_recipe

HOSTED_RUNNER_BYTES = 14e9
# Of three layers. No other test builds on these, so their stages are not in the cache.
WHEELS = ("nvidia-cuda-crt", "nvidia-cufile", "mdurl")


def stages_that_run(target, plan, builder_architecture, built):
    """As BuildKit goes: through all that a stage needs, as far as those that it has."""
    by_name = {stage.name: stage for stage in plan.stages}
    name = target.replace("${BUILDARCH}", builder_architecture)
    if name in built or name not in by_name:
        return set()
    stage = by_name[name]
    inputs = [stage.parent, *(read.stage for read in stage.reads)]
    inputs += [step.after for step in stage.steps if isinstance(step, RunStep)]
    return {name}.union(
        *(stages_that_run(each, plan, builder_architecture, built) for each in inputs)
    )


def simulated(plan, architecture, seeded=""):
    """For each turn, the stages that ran and those that the cache then had."""
    built = {seeded}
    last = turns.Turn([plan.stages[-1].name], [])
    for turn in [*turns.schedule(plan.stages, architecture, seeded), last]:
        ran = set().union(
            *(stages_that_run(each, plan, architecture, built) for each in turn.targets)
        )
        built |= ran
        yield ran, set(built)
        dropped = {stage.name for stage in turn.used_up}
        for stage in plan.stages:
            if stage.parent.replace("${BUILDARCH}", architecture) in dropped:
                dropped.add(stage.name)
        built -= dropped


@pytest.mark.parametrize("prebuilt", [False, True])
@pytest.mark.parametrize("architecture", ["amd64", "arm64"])
def test_all_wheels_are_dropped_and_none_is_downloaded_twice(architecture, prebuilt):
    recipe = load_recipe("qwen35-122b")
    plan = make_plan(recipe.prebuilt() if prebuilt else recipe)
    for seeded in ["", *(point.stage for point in checkpoints(plan))]:
        runs = list(simulated(plan, architecture, seeded))
        downloads = [name for ran, _ in runs for name in ran if name.startswith("wheels-")]
        assert len(downloads) == len(set(downloads)), seeded
        assert not runs[-1][1].intersection(downloads), seeded
        assert downloads or seeded


@pytest.mark.parametrize("stack", ["vllm-0.22", "vllm-0.34", "vllm-0.36"])
def test_a_hosted_runner_holds_a_build(stack):
    plan = make_plan(load_recipe(stack))
    assert disk.bytes_in_turns(plan) < HOSTED_RUNNER_BYTES
    # The first turn has only the lower half of the image.
    (_, first), *later = simulated(plan, "amd64")
    assert "kernels" in first and f"{PACKAGES}-triton" not in first
    for _, held in later:
        assert len([name for name in held if name.startswith("wheels-")]) <= 2


@prunes
def test_a_build_in_turns_keeps_no_wheels_and_the_next_is_quick(
    tmp_path, monkeypatch, remove_new_images
):
    def build(word, free):
        mod = write_mod(tmp_path, "note", f"echo {word} >/note")
        plan = make_plan(load_recipe(str(small_recipe(tmp_path, WHEELS, mods=[mod]))), NATIVE)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free(plan)))
        outcome = builder.ensure_image(plan, "sparkbuild:small", [], engine, options)
        return outcome.image, Path(outcome.log).read_text()

    options = BuildOptions(network_mode="host", verify=False)
    with connect() as engine:
        if engine.local_folder is None or engine.uses_containerd_store:
            pytest.skip("turns are for the classic store, on this machine")
        cleanup.remove_cache(engine, everything=False)  # The layers of an earlier run.
        earlier = {record.id for record in engine.build_cache()}
        first, log = build("first", free=disk.bytes_in_turns)
        assert log.count("=cacheonly") > len(WHEELS)
        for wheel in WHEELS:
            assert len(re.findall(rf"\+ {wheel}==", log)) == 1
        now = engine.build_cache()
        assert earlier <= {record.id for record in now}
        new = [record for record in now if record.id not in earlier]
        assert not [record for record in new if "install_wheels" in record.description]

        second, log = build("second", free=lambda _: 1 << 40)
        assert "=cacheonly" not in log and not re.search(r"\+ \S+==", log)
        assert second.layers[:-1] == first.layers[:-1]

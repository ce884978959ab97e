"""As many compilers run at once as fit in memory, and no more."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from rig import wait_for
from support import (
    NATIVE,
    ROOT,
    build,
    cli,
    docker,
    images_removed_afterwards,
    small_recipe,
    write,
    write_recipe,
)

from sparkbuild.engine import connect
from sparkbuild.formats.memory_sizes import GIB
from sparkbuild.image import memory_limit
from sparkbuild.image.plan import make_plan
from sparkbuild.inside import ledger, memory, peaks, split_units
from sparkbuild.recipe.loader import load_recipe

MIB = 1 << 20
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("cores", "gib", "jobs"), [(20, 115, 16), (4, 14.5, 2), (4, 7, 1), (20, 2, 1), (2, 115, 2)]
)
def test_jobs_follow_memory(cores, gib, jobs, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: int(gib * GIB))
    assert ledger.jobs_within(ledger.budget_now(), peaks.CUTLASS_UNIT, cores) == jobs


@pytest.mark.parametrize(
    ("gib", "cores", "kernels"),
    [(2, 2, 1), (6.5, 2, 1), (12.7, 2, 4), (20, 2, 4), (20, 1, 8), (100, 2, 8)],
)
def test_moe_units_are_as_large_as_keeps_the_cores_busy(gib, cores, kernels):
    assert split_units.best_unit_size(int(gib * GIB), cores) == kernels


def test_a_generated_unit_is_divided_and_loses_no_kernel(tmp_path):
    macro = "INSTANTIATE_TMA_WARP_SPECIALIZED_MOE_GEMM"
    kernels = [f"#if A\n    {macro}(Sm120,\n    {number});\n#endif\n\n" for number in range(8)]
    whole = f"#define {macro}(arch, number) kernel number\nopen\n{''.join(kernels)}close\n"
    source = write(tmp_path / "a.generated.cu", whole)

    def preprocessed(file):
        return cli("-E", "-P", "-DA", "-xc++", file, program="g++").stdout

    assert split_units.has_moe_kernels(source)
    assert split_units.parts_of(source, 8, tmp_path) == [source]
    parts = split_units.parts_of(source, 2, tmp_path / "parts")
    texts = [preprocessed(part) for part in parts]
    assert all(re.fullmatch(r"open\s+(kernel \d;\s+){2}close\s+", text) for text in texts)
    assert re.findall(r"\d", "".join(texts)) == list("01234567")
    written = [part.stat().st_mtime_ns for part in parts]
    again = split_units.parts_of(source, 2, tmp_path / "parts")
    assert [part.stat().st_mtime_ns for part in again] == written
    write(source, whole.replace("#endif\n", "#endif\nshared\n"))
    assert split_units.parts_of(source, 2, tmp_path / "parts") == [source]


def machine(root, cgroup, files):
    write(root / "proc/meminfo", "MemTotal: 2000 kB\nMemAvailable:   1000 kB\n")
    write(root / "proc/self/cgroup", f"{cgroup}\n")
    for name, text in files.items():
        write(root / name, f"{text}\n")
    return root


NESTED = {
    f"{V2}/a/memory.max": 9000,
    f"{V2}/a/memory.stat": "anon 900\nfile 5000\nshmem 100",
    f"{V2}/a/b/memory.max": "max",
    f"{V2}/a/b/c/memory.max": 20000,
}


@pytest.mark.parametrize(
    ("cgroup", "files", "limit", "room"),
    [
        ("0::/", {}, None, 1000 * 1024),
        ("0::/", {f"{V2}/memory.max": "max", f"{V2}/memory.high": 7000}, 7000, 7000),
        ("0::/a/b/c", NESTED, 9000, 8000),
        ("4:memory:/a\n0::/", {f"{V1}/memory.stat": "hierarchical_memory_limit 90"}, 90, 90),
        (
            "4:memory:/",
            {f"{V1}/memory.stat": "hierarchical_memory_limit 9223372036854771712"},
            None,
            1000 * 1024,
        ),
    ],
    ids=["no cgroups", "v2 in a container", "v2 above us", "v1 in a container", "v1 with no limit"],
)
def test_limits_are_read_in_a_step_and_for_it(tmp_path, cgroup, files, limit, room):
    root = machine(tmp_path, cgroup, files)
    assert memory.available(root) == room
    printed = subprocess.run(
        ["sh", "-c", memory_limit.PRINT_LIMITS, "sh", root], capture_output=True
    )
    assert memory_limit.smallest(printed.stdout.decode().splitlines()) == limit


def test_a_step_is_told_of_a_limit_that_it_cannot_see(tmp_path, monkeypatch):
    monkeypatch.setenv(memory.LIMIT_VARIABLE, "5000")
    assert memory.available(machine(tmp_path, "0::/", {f"{V2}/memory.max": "max"})) == 5000


def fullest_dockerfile(tmp_path):
    recipe = load_recipe(str(write_recipe(tmp_path, strategy="source", prebuild=True)))
    return make_plan(recipe).dockerfile


def test_each_step_mounts_the_modules_that_it_imports(tmp_path):
    steps = set()
    for step in fullest_dockerfile(tmp_path).split("\nRUN "):
        if module := re.search(r"-m (sparkbuild\.inside\.\w+)", step):
            steps.add((module[1], *re.findall(r"target=/sparkbuild/(sparkbuild/\S+)", step)))
    assert len(steps) >= 10
    for number, (module, *files) in enumerate(steps):
        folder = tmp_path / str(number)
        for file in [*files, "sparkbuild/__init__.py"]:  # That one hides the installed package.
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / "src" / file, folder / file)
        cli("-c", f"import {module}", program=sys.executable, cwd=folder)


def compiling_steps(tmp_path):
    """The start of each step of the real Dockerfile that compiles."""
    stages = fullest_dockerfile(tmp_path).split("\nFROM ")
    heavy = r"inside\.(compile_overlay|compile_source|prebuild (describe|compile_described))"
    starts = (
        re.search(r"(?m)^ARG MEMORY_LIMIT\nRUN \S+", stage)
        for stage in stages
        if re.search(heavy, stage)
    )
    return [start and start[0] for start in starts]


def test_every_step_that_compiles_shares_one_ledger(tmp_path):
    steps = compiling_steps(tmp_path)
    assert len(steps) == 4 and len(set(steps)) == 1
    assert f"target={ledger.SHARED}" in steps[0]


@pytest.fixture
def cgroup():
    """A new one whose limit the test sets, as the engine names it."""
    name = f"sparkbuild-test-{secrets.token_hex(4)}"
    own = re.search(r"(?m):memory:(.*)", Path("/proc/self/cgroup").read_text())
    # In version 2, a cgroup that has processes cannot have children with limits.
    path = Path(own[1] if own else "/", name)
    folder = Path(f"/{V1 if own else V2}{path}")
    if os.geteuid() or docker("info", "--format={{.CgroupDriver}}") != "cgroupfs":
        pytest.skip("this needs root, and an engine whose cgroups are not systemd's")
    folder.mkdir()

    def limited(size):
        (folder / ("memory.limit_in_bytes" if own else "memory.max")).write_text(str(size))
        return path

    def removed():
        for top in (*Path(f"/{V2}").glob(f"*{path}"), folder):
            for each, _, _ in top.walk(top_down=False):
                with suppress(OSError):
                    each.rmdir()
        return not folder.exists()

    yield limited
    wait_for(removed)


# It takes its memory late, as nvcc does, and says when it had it.
COMPILER = """
import sys, time
time.sleep(0.2)
start = time.time()
taken = b"x" * int(sys.argv[1])
time.sleep(float(sys.argv[2]))
print(f"held {start} {time.time()}", flush=True)
"""
# Two units, once the other stage is there too.
STAGE = """
import sys, time
from functools import partial
from pathlib import Path
from sparkbuild.inside import jobs, ledger
run, stage, size, peak, seconds = sys.argv[1:]
(ledger.SHARED / f"{run}-{stage}").touch()
while len(list(ledger.SHARED.glob(f"{run}-*"))) < 2:
    time.sleep(0.05)
jobs.processors = lambda: 4
jobs.compile_all([(["python3", "compiler.py", size, seconds], int(peak))] * 2)
(ledger.SHARED / f"{run}-{stage}").unlink()
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with images_removed_afterwards():
        yield build(small_recipe(tmp_path_factory.mktemp("small")))["image"]


def two_stages(folder, image, parent, size, peak, seconds, *options):
    """Build them side by side. Return the most compilers that ran at once, and the output."""
    for package in ("formats", "inside"):
        shutil.copytree(ROOT / "src/sparkbuild" / package, folder / "sparkbuild" / package)
    write(folder / "compiler.py", COMPILER)
    write(folder / "stage.py", STAGE)
    [start], run = set(compiling_steps(folder)), secrets.token_hex(4)
    lines = []
    for stage in "ab":
        command = f"cd /sparkbuild && python3 -B stage.py {run} {stage} {size} {peak} {seconds}"
        lines += [f"FROM {image} AS {stage}", f"{start} --mount=target=/sparkbuild {command}"]
    lines += ["FROM scratch", *(f"COPY --from={each} /etc/debian_version /{each}" for each in "ab")]
    write(folder / "Dockerfile", "\n".join(lines))
    arguments = ["--network=none", "--output=type=cacheonly", f"--cgroup-parent={parent}", *options]
    said = cli("buildx", "build", "--progress=plain", *arguments, folder, program="docker").stderr
    spans = {(float(a), float(b)) for a, b in re.findall(r"held ([\d.]+) ([\d.]+)", said)}
    assert len(spans) == 4  # Each of them came to its end.
    return max(sum(a <= moment < b for a, b in spans) for moment, _ in spans), said


@pytest.mark.parametrize(("limit", "at_once"), [(200, 1), (480, 3)])
@pytest.mark.outside
def test_stages_share_a_real_limit(tmp_path, image, cgroup, limit, at_once):
    parent = cgroup(limit * MIB)
    told = f"--build-arg={memory.LIMIT_VARIABLE}={limit * MIB}"
    options = [] if Path(f"/{V1}").exists() else [told]  # Version 2 hides it from a step.
    seconds = 0.4 * at_once
    most, said = two_stages(tmp_path, image, parent, 110 * MIB, 120 * MIB, seconds, *options)
    assert most == at_once and "notice" not in said


@pytest.mark.outside
def test_a_compiler_that_outgrows_its_peak_runs_again_with_more(tmp_path, image, cgroup):
    _, said = two_stages(tmp_path, image, cgroup(200 * MIB), 130 * MIB, 70 * MIB, 0.5)
    assert "needed more memory than usual" in said


@pytest.mark.parametrize("base_is_here", [True, False])
@pytest.mark.outside
def test_the_build_is_told_the_limit_of_the_engines_cgroup_parent(
    image, cgroup, monkeypatch, base_is_here
):
    plan = make_plan(load_recipe("qwen35-122b"), NATIVE)
    with connect() as engine:
        # What dockerd's --cgroup-parent does to each container.
        below = partial(engine._api.create_host_config, cgroup_parent=str(cgroup(300 * MIB)))
        monkeypatch.setattr(engine._api, "create_host_config", below)
        find = engine.image
        if not base_is_here:
            monkeypatch.setattr(engine, "image", lambda name: None if name == image else find(name))
        arguments = memory_limit.limit_arguments(plan, image, engine)
        assert arguments == [f"--build-arg=MEMORY_LIMIT={300 * MIB}"]
        assert find(memory_limit.PROBE_IMAGE) is None

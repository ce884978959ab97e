"""The processes that run the checks, and how the host reads their answers."""

import json
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from support import write

from sparkbuild import terminal
from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats.checks import RESULT_PREFIX
from sparkbuild.image import verification
from sparkbuild.image.contents import Contents

# Checks that need no image, under the names of real ones.
STAND_INS = """
import os, resource, sys
from sparkbuild.inside.verify import __main__ as runner

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def passing():
    print("noise", end="", flush=True)
    return "fine", {"long": "x" * 300_000}

def with_torch():
    import torch
    return "fine", {"importer": torch.importer}

def crashing():
    print("my last words", file=sys.stderr, flush=True)
    os.abort()

CHECKS = {
    "versions": crashing,
    "patches": lambda: sys.exit("giving up"),
    "components": lambda: 1 / 0,
    "torch": with_torch,
    "flashinfer": with_torch,
}
runner.function_of = lambda name: CHECKS.get(name, passing)
runner.run_groups([group.split(",") for group in sys.argv[1:]])
"""
GOOD_TORCH = "import os; importer = os.getpid()"


def collected(lines, groups):
    with terminal.Stages() as stages:
        return {check.name: check for check in verification.collect(lines, groups, stages)}


def run(folder, *groups, torch=GOOD_TORCH):
    write(folder / "torch.py", torch)
    command = [sys.executable, write(folder / "stand_ins.py", STAND_INS), *groups]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return collected(done.stdout.splitlines(), [group.split(",") for group in groups])


def passed(checks):
    return [name for name, check in checks.items() if check.passed]


def test_long_answers_of_groups_that_run_together_arrive_whole(tmp_path):
    checks = run(tmp_path, "records,forks", "kernels,source", "runtime,trimmed", "ops,gate")
    assert [len(check.facts["long"]) for check in checks.values()] == [300_000] * 8


def test_torch_is_imported_once_for_all_groups(tmp_path):
    checks = run(tmp_path, "torch", "flashinfer")
    assert checks["torch"].facts["importer"] == checks["flashinfer"].facts["importer"]


def test_a_crash_fails_only_what_its_group_had_left(tmp_path):
    checks = run(tmp_path, "records,versions,forks", "patches", "components,runtime", "torch")
    assert passed(checks) == ["records", "runtime", "torch"]
    assert "Abort" in checks["versions"].summary
    assert checks["forks"].summary.endswith("my last words")
    assert "giving up" in checks["patches"].summary
    assert checks["components"].summary.startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("torch", "said", "spared"),
    [
        ("raise OSError('no libcudnn')", "no libcudnn", ["records", "cute-dsl", "modules"]),
        ("import os; os._exit(7)", "status 7", ["records"]),
        ("import os; os._exit(0)", "the container stopped", ["records"]),
    ],
)
def test_a_broken_torch_fails_the_checks_that_need_it(tmp_path, torch, said, spared):
    checks = run(tmp_path, "records", "torch,ops", "cute-dsl,flashinfer,modules", torch=torch)
    assert passed(checks) == spared
    assert all(said in checks[name].summary for name in ("torch", "ops", "flashinfer"))


def test_an_image_that_cannot_start_asks_for_qemu():
    with pytest.raises(PrerequisiteError, match="cannot run the image"):
        collected(["exec /usr/bin/env: exec format error"], [["records"]])


def answer(is_passed, summary=""):
    return RESULT_PREFIX + json.dumps({"name": "ops", "passed": is_passed, "summary": summary})


@pytest.mark.parametrize(
    ("builder", "first_output", "quick_runs", "verdict"),
    [
        ("arm64", answer(True), [False], True),
        ("amd64", answer(True), [True], True),
        ("amd64", answer(False, "undefined symbol"), [True], False),
        ("amd64", answer(False, "Python stopped (Illegal instruction)"), [True, False], True),
        ("amd64", "qemu-aarch64: unable to find CPU model 'neoverse-n1'", [True, False], True),
    ],
)
def test_the_quick_processor_refuses_no_image_that_the_usual_one_runs(
    builder, first_output, quick_runs, verdict
):
    commands = []

    @contextmanager
    def container(image, command, files):
        commands.append(command)
        yield [first_output if len(commands) == 1 else answer(True)]

    contents = Contents(
        architecture="arm64", strategy="overlay", patches=[], kernels=False, records={}
    )
    image = SimpleNamespace(id="an image", platform="linux/arm64")
    engine = SimpleNamespace(architecture=builder, container=container)
    assert verification.verify(contents, image, engine, only=["ops"]).passed == verdict
    assert [verification.QUICK_PROCESSOR in command for command in commands] == quick_runs


HEAD_START = """
from pathlib import Path
from sparkbuild.inside.verify.head_start import head_start

def work():
    import first, only_for_the_work
    Path("made").write_text(first.tool)
    {ending}

with head_start("first", "tool", work):
    import whole
print(whole.seen, Path("made").read_text())
"""
# It ends only if the work runs meanwhile.
WHOLE = """
import os, time, first, second
while not os.path.exists("made"):
    time.sleep(0.01)
seen = True
"""


@pytest.mark.parametrize("ending", ["pass", "raise OSError"])
def test_work_with_a_head_start_runs_during_the_import_and_cannot_fail_it(tmp_path, ending):
    modules = {"first": "import part_of_first\ntool = 'early'", "whole": WHOLE}
    modules |= dict.fromkeys(["second", "part_of_first", "only_for_the_work"], "")
    for name, text in modules.items():
        write(tmp_path / f"{name}.py", text)
    command = [sys.executable, "-c", HEAD_START.format(ending=ending)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60) == "True early\n"

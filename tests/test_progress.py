"""The time that jobs have left, and the one display that shows them."""

import os
import pty
import re
import select
import sys
import time
from contextlib import suppress

import pytest
from rig import wait_for

from sparkbuild import terminal
from sparkbuild.errors import BuildError
from sparkbuild.image.build_log import BuildLog
from sparkbuild.image.build_progress import WORK, BuildProgress, stages_that_run
from sparkbuild.image.plan import make_plan
from sparkbuild.progress import Job, TimeLeft, time_left_in_all
from sparkbuild.recipe.loader import load_recipe


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def job_with(*readings, total=1000, is_all=True):
    clock = Clock()
    job = Job("Working", clock)
    for clock.now, done in readings:
        job.measure(done, total, is_all)
    return job, clock


@pytest.mark.parametrize(
    ("seconds", "is_all", "words"),
    [
        (59, True, "under a minute left"),
        (59, False, ""),
        (61, True, "about 2 min left"),
        (119, False, "at least 1 min left"),
        (3599, True, "about 1 h 0 min left"),
        (7500, True, "about 2 h 5 min left"),
    ],
)
def test_the_words_for_a_time(seconds, is_all, words):
    assert str(TimeLeft(seconds, is_all)) == words


def test_what_an_earlier_run_finished_does_not_count_as_speed():
    job, _ = job_with((0, 900), (10, 910))
    assert job.time_left == (90, True)


def test_the_estimate_follows_a_change_of_pace():
    fast = [(second, 5 * second) for second in range(100)]
    slow = [(100 + second, 500 + second) for second in range(101)]
    assert job_with(*fast, *slow)[0].time_left == (400, True)


def test_it_counts_down_between_slow_steps_and_gives_up_when_long_overdue():
    job, clock = job_with((0, 0), (100, 500))
    clock.now = 160
    assert job.time_left == (40, True)
    clock.now = 300
    assert job.status == ""


@pytest.mark.parametrize("readings", [[], [(0, 5)], [(0, 5), (50, 5)], [(0, 5), (9, 9), (20, 1)]])
def test_no_time_is_given_without_a_pace(readings):
    assert job_with(*readings)[0].status == ""


def test_the_longest_job_decides_and_unknown_work_makes_it_a_lower_limit():
    short, _ = job_with((0, 0), (10, 500))
    long, _ = job_with((0, 0), (10, 10))
    assert time_left_in_all([short, long], more_to_come=False) == (990, True)
    assert time_left_in_all([short, long], more_to_come=True) == (990, False)
    assert time_left_in_all([Job("New"), long], more_to_come=False) == (990, False)


@pytest.fixture(scope="module")
def stages():
    return make_plan(load_recipe("qwen35-122b").prebuilt(), "linux/arm64").stages


def test_only_the_stages_of_this_builder_count(stages):
    native, cross = stages_that_run(stages, "arm64"), stages_that_run(stages, "amd64")
    assert "system-on-arm64" in native - cross and "system-on-amd64" in cross - native
    assert "wheels-torch-arm64" in native & cross and "labelled" not in native


def test_the_words_for_a_build_name_stages_that_exist(stages):
    names = [stage.name for stage in stages]
    unused = {pattern for pattern in WORK if not any(re.match(pattern, name) for name in names)}
    assert unused <= {"vllm-libraries", "mod-", "export"}


def test_a_build_is_told_in_the_users_words(stages):
    job = Job("Building")
    progress = BuildProgress(stages, "arm64", job)
    log = BuildLog([])

    def after(*lines):
        for line in lines:
            log.feed(line)
            progress.follow(log)
        return job.doing, job.share_done

    assert after("#1 [python 1/1] RUN apt", "#1 CACHED") == ("", 0)
    assert after("#2 [wheels-torch-arm64 1/1] RUN uv") == ("downloading packages", 0)
    doing, share = after("#2 DONE 9.0s", "#3 [bytecode-torch 1/1] RUN python")
    assert doing == "installing packages" and 0 < share < 0.1
    doing, later = after("#3 DONE 1.0s", "#4 exporting to image")
    assert doing == "saving it" and later > 0.2


def test_without_a_terminal_jobs_are_plain_lines_and_stages_stay_hidden(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "FIRST_LIST_SECONDS", 0.05)
    said = []

    def has_listed():
        said.append(capsys.readouterr())
        return "saving it" in said[-1].err

    with terminal.overview(), terminal.Stages("Building the image") as stages:
        stages.job.doing = "saving it"
        stages.working("wheels-torch", "a line", milestone=True)
        stages.finished("wheels-torch", "done")
        wait_for(has_listed)
    said.append(capsys.readouterr())
    assert "".join(each.out for each in said) == ""
    assert "".join(each.err for each in said).splitlines() == [
        "  Building the image: started",
        "  Building the image: saving it",
        "  Building the image: done in 0 s",
    ]


def test_a_job_that_fails_is_not_called_done(capsys):
    with pytest.raises(BuildError), terminal.overview(), terminal.Stages("Building the image"):
        raise BuildError("no")
    assert "done" not in capsys.readouterr().err


def test_a_terminal_shows_each_job_and_the_time_in_all(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    screen, device = pty.openpty()
    drawn = b""
    with os.fdopen(device, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        patch.setattr("sparkbuild.progress.SHORTEST_SECONDS", 0)
        with terminal.job("Downloading [b]x\x1b") as download, terminal.job("Building the image"):
            download.measure(0, 10**6)
            time.sleep(0.01)
            download.measure(1, 10**6)
            while b"In all: at least" not in drawn:
                assert select.select([screen], [], [], 10)[0] and len(drawn) < 10_000
                drawn += os.read(screen, 1 << 16)
    with suppress(OSError):  # That is how a terminal ends.
        while chunk := os.read(screen, 1 << 16):
            drawn += chunk
    os.close(screen)
    lines = drawn.decode().splitlines()
    [last] = [number for number, line in enumerate(lines) if "In all: at least" in line][:1]
    assert "Downloading [b]x " in lines[last - 4] and "about" in lines[last - 3]
    assert "Building the image" in lines[last - 2]
    assert b"started" not in drawn and b"\x1b[?25h" in drawn  # The cursor is back.

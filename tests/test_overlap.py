"""Legs that run side by side, and what the first failure does to the others."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
from rig import wait_for

from sparkbuild import process
from sparkbuild.cluster import ssh
from sparkbuild.cluster.connection import connected
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import BuildError, HostError
from sparkbuild.launch import node_checks
from sparkbuild.launch.assets import Asset
from sparkbuild.launch.overlap import Overlap
from sparkbuild.launch.survey import Survey
from sparkbuild.node import programs


def failing_after(condition):
    def leg():
        wait_for(condition)
        raise HostError("the cause")

    return leg


def test_it_ends_only_when_every_leg_has():
    overlap = Overlap([])
    all_running = threading.Barrier(3, timeout=10)
    ended = []

    def leg():
        all_running.wait()
        time.sleep(0.05)
        ended.append(True)

    overlap.run(lambda: (overlap.start(leg), overlap.start(leg), all_running.wait()))
    assert len(ended) == 2 and not overlap.stopping.is_set()


def test_a_failure_interrupts_the_main_threads_program_and_lets_it_clean_up(tmp_path):
    overlap = Overlap([])
    lines = []
    script = (
        f"trap 'sleep 0.3; touch {tmp_path}/clean; exit' INT; echo up; while sleep 0.02; do :; done"
    )

    def own_leg():
        overlap.start(failing_after(lambda: lines))
        process.stream(["sh", "-c", script], lines.append)

    with pytest.raises(HostError, match="the cause"):
        overlap.run(own_leg)
    assert (tmp_path / "clean").exists()


def test_a_leg_that_another_waits_for_gives_its_own_error():
    overlap = Overlap([])
    with pytest.raises(HostError, match="the cause"):
        overlap.run(lambda: overlap.start(failing_after(lambda: True)).result())


@pytest.mark.parametrize("failure", [BuildError("the cause"), KeyboardInterrupt()])
def test_work_on_a_node_ends_and_its_own_error_is_not_the_one_reported(tmp_path, failure):
    pid = tmp_path / "pid"
    with connected([ssh.HERE]) as [node]:
        overlap = Overlap([node])

        def own_leg():
            command = ["sh", "-c", f"echo $$ > {pid}.new; mv {pid}.new {pid}; exec sleep 60"]
            overlap.start(node.call(programs.run, command).result)
            wait_for(pid.exists)
            raise failure

        with pytest.raises(type(failure)) as raised:
            overlap.run(own_leg)
        assert raised.value is failure and overlap.stopping.is_set()
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.read_text()), 0)


def test_a_failure_after_ctrl_c_does_not_cut_the_cleaning_up_short():
    overlap = Overlap([])
    steps = []

    def own_leg():
        overlap.start(failing_after(lambda: steps))
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            steps.append("cleaning")
            wait_for(overlap.stopping.is_set)
            time.sleep(0.15)
            steps.append("clean")

    with pytest.raises(HostError):
        overlap.run(own_leg)
    assert steps == ["cleaning", "clean"]


def test_a_leg_that_cannot_be_stopped_is_left_behind(monkeypatch):
    monkeypatch.setattr("sparkbuild.launch.overlap.SECONDS_TO_STOP", 0.05)
    overlap = Overlap([])
    answer = threading.Event()
    legs = []

    def own_leg():
        legs.append(overlap.start(answer.wait))
        raise BuildError("the cause")

    with pytest.raises(BuildError):
        overlap.run(own_leg)
    assert not legs[0].done()
    answer.set()


@pytest.mark.parametrize(("hubs_device", "results"), [(1, ["failed"]), (2, ["ok", "ok"])])
def test_legs_that_share_a_disk_must_fit_on_it_together(hubs_device, results):
    disk = {"folder": "/", "device": 1, "writable": True, "free": 25 * 10**9}
    disks = {"engine": disk, "cache": disk, "hub": disk | {"device": hubs_device}}
    here = Peer(None, {"disks": disks})
    survey = Survey([here], here, {}, sources={0: None})
    survey.image_bytes[here] = 20 * 10**9
    survey.asset_bytes[here, 0] = 10 * 10**9
    deployment = SimpleNamespace(assets=[Asset("some/model", ("weights",))])
    verdicts = list(node_checks.disk_space(deployment, here, survey))
    assert [verdict.result for verdict in verdicts] == results
    assert "20.00 GB of it for the image" in verdicts[0].found

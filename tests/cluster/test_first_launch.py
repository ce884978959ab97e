"""A launch whose build, download, copies and compile run side by side."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest
from rig import STAND_IN, STAND_IN_WHEELS, run, wait_for
from rig.hub import MODEL, Hub, with_shards
from support import SITE, small_recipe, write_mod, write_recipe

PAIR = ("--nodes", "spark1,spark2", "-d")
SHARD_BYTES = 4 << 20
FIRST, LAST = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
PROMPT_SECONDS = 20  # The steps that are stopped would take ten minutes.


@pytest.fixture
def hub(owner, rig, monkeypatch):
    """On the controller's loopback. It sends only half of the last shard."""

    def listen():
        with Path("/run/netns", rig.namespace).open() as namespace:
            os.setns(namespace, os.CLONE_NEWNET)  # For this thread alone.
        return Hub(with_shards(owner.model, 2, SHARD_BYTES))

    def forget():
        for node in rig.nodes:
            for folder in (".cache/huggingface", ".cache/sparkbuild/files/modules"):
                shutil.rmtree(node.home / folder, ignore_errors=True)

    with ThreadPoolExecutor(1) as thread:
        server = thread.submit(listen).result()
    server.stalled.add(LAST)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "600")
    owner.write_recipe(MODEL)
    forget()
    with server.serving():
        yield server
    forget()


@pytest.fixture
def start(owner):
    """Starts a launch, which does not outlive a test that fails."""
    with ExitStack() as launches:

        def started():
            launch = launches.enter_context(owner.start(*PAIR))
            launches.callback(lambda: launch.returncode is None and print(launch.communicate()[0]))
            launches.callback(launch.terminate)
            return launch

        yield started


def with_mod(owner, script):
    mods = [str(STAND_IN), write_mod(owner.folder, "extra", f"{script}  # {uuid4()}")]
    owner.recipe = write_recipe(owner.folder, "changed", str(owner.write_recipe(MODEL)), mods=mods)


def sleeper():
    """A command of ten minutes, and a function that finds its process in any container."""
    command = f"sleep 600.{uuid4().int % 10**9}"

    def find():
        return run("pgrep", "--full", "--exact", command, check=False)

    return command, find


def has_first_shard(node, hub):
    return any(node.home.glob(f".cache/huggingface/hub/*/blobs/{hub.files[FIRST].blob}"))


def has_half_of_the_last_shard(owner, hub):
    partials = owner.folder.glob(f"huggingface/hub/*/blobs/{hub.files[LAST].blob}.incomplete")
    return any(partial.stat().st_size > SHARD_BYTES / 2 for partial in partials)


def ending(launch):
    said, _ = launch.communicate(timeout=PROMPT_SECONDS)
    assert "Traceback" not in said
    return launch.returncode, said


def test_a_failed_download_stops_the_build_and_the_next_launch_goes_on(owner, rig, hub, start):
    command, find_the_step = sleeper()
    with_mod(owner, command)
    launch = start()
    wait_for(find_the_step)
    wait_for(lambda: all(has_first_shard(node, hub) for node in rig.nodes[:2]))
    wait_for(lambda: has_half_of_the_last_shard(owner, hub))
    hub.refused.add(LAST)
    status, said = ending(launch)
    assert status == 3 and "HTTP 403" in said and said.count("error: ") == 1
    assert "Building the image: started" in said and "mod extra" not in said
    wait_for(lambda: not find_the_step(), PROMPT_SECONDS)

    hub.refused.clear()
    hub.stalled.clear()
    owner.recipe = owner.write_recipe(MODEL)
    done = owner.run("launch", *PAIR, "--json")
    assert json.loads(done.stdout)["nodes"] == ["spark1", "spark2"]
    assert hub.sent[FIRST] == hub.sent[LAST] == SHARD_BYTES
    assert "weights to spark2: 4.19 MB" in done.stderr  # One shard.
    for node in rig.nodes[:2]:
        sizes = node.docker(
            "exec", "sparkbuild-mine", "sh", "-c", "cat /hugg*/hub/*/snap*/*/*s | wc -c"
        )
        assert int(sizes) == 2 * SHARD_BYTES


def test_a_failed_build_stops_the_download(owner, hub, start):
    with_mod(owner, "echo 'it went wrong'; exit 1")
    status, said = ending(start())
    assert status == 5 and "it went wrong" in said and said.count("error: ") == 1
    assert "Downloading some/model: started" in said


def test_the_image_and_the_modules_do_not_wait_for_the_download_and_ctrl_c_ends_all(
    owner, rig, hub, start, tmp_path
):
    command, find_the_compiler = sleeper()
    # This image has no torch, so an import that takes long stands for the compilers.
    slow = f"echo 'import os; os.system(\"{command}\")' > {SITE}/flashinfer/__init__.py"
    mods = [str(STAND_IN), write_mod(tmp_path / "stack", "slow", slow)]
    wheels = (*STAND_IN_WHEELS, "flashinfer-python")
    options = {"extends": "vllm-0.34", "mods": mods, "modules": ["page"]}
    owner.stack = small_recipe(tmp_path / "stack", wheels, **options)
    owner.write_recipe(MODEL)
    launch = start()
    wait_for(find_the_compiler, 300)
    wait_for(lambda: has_half_of_the_last_shard(owner, hub))
    os.killpg(launch.pid, signal.SIGINT)
    status, said = ending(launch)
    assert status == 130 and "error" not in said and "image to spark1" in said
    assert not find_the_compiler() and not any(node.containers() for node in rig.nodes)
    assert has_half_of_the_last_shard(owner, hub)


def test_what_goes_wrong_during_the_download_is_found_before_the_server_starts(
    owner, rig, hub, start
):
    launch = start()
    wait_for(lambda: has_half_of_the_last_shard(owner, hub))
    rig.nodes[1].set_hardware(driver="")
    hub.stalled.clear()
    status, said = ending(launch)
    assert status == 3 and "spark2: gpu: " in said
    assert not any(node.containers() for node in rig.nodes)


def test_a_cheap_refusal_comes_before_any_long_work(owner, rig, hub):
    with_mod(owner, "true")
    rig.nodes[1].set_hardware(driver="")
    said = owner.run("launch", *PAIR, expect=3).stderr
    assert "spark2: gpu: " in said and "Building" not in said
    assert not hub.sent[FIRST]


def test_the_disk_check_counts_a_build_that_will_run_beside_the_download(owner, hub):
    def for_the_image():
        checks = owner.json("doctor", *PAIR[:2])["checks"]
        return [check["host"] for check in checks if "of it for the image" in check["found"]]

    with_mod(owner, "true")
    assert for_the_image() == ["localhost"]
    owner.write_recipe("./model")  # With nothing to download, the build makes its own check.
    assert for_the_image() == []

"""Published layers as a build cache, and published images instead of a build."""

import json
import shutil
import socket

import pytest
from rig import STAND_IN, STAND_IN_WHEELS, hosted
from support import (
    LOCK,
    NATIVE,
    ROOT,
    cli,
    docker,
    inspect,
    write,
    write_mod,
    write_model,
    write_recipe,
)

from sparkbuild.image.checkpoints import checkpoints
from sparkbuild.image.plan import make_plan
from sparkbuild.recipe.loader import load_recipe

from .conftest import WHEELS

MOE_CONFIG = "E=8,N=64,device_name=NVIDIA_GB10.json"


def inside(image, script, env):
    command = ["run", "--rm", "--network=none", image, "sh", "-c", script]
    return cli(*command, program="docker", env=env).stdout.strip()


def local(result):
    return f"sparkbuild:{result['image'].rpartition(':')[2]}"


@pytest.mark.parametrize("containerd", [False, True])
def test_a_fresh_runner_builds_and_uploads_only_what_changed(team, fresh_machine, containerd):
    write(team.folder / MOE_CONFIG, '{"1": {}}')
    team.revise(moe_configs=[MOE_CONFIG])
    first = team.publish()
    with fresh_machine(containerd) as runner:
        team.revise("touch /changed", moe_configs=[MOE_CONFIG])
        team.front.forget()
        done = team.run(*team.publishing, env=runner)
        assert "wheels-" not in done.stderr and "mod first" not in done.stderr
        assert team.front.uploaded < 500_000  # Nearly all of it is the provenance.

        # From an image that was itself started from published layers.
        team.revise(wheels=[*WHEELS, "idna"])
        team.front.forget()
        done = team.run(*team.publishing, env=runner)
        assert "wheels-libraries" in done.stderr and "system-on" not in done.stderr
        assert team.front.uploaded < 2e6 < first["compressed_bytes"] / 50

        last = local(team.publish(env=runner))
        script = "env | grep -v HOSTNAME | sort; ls / /opt/sparkbuild"
        expected = inside(local(first), script, {}).splitlines()
        expected.remove("VLLM_TUNED_CONFIG_FOLDER=/opt/sparkbuild/moe-configs")
        expected.remove("moe-configs")
        assert inside(last, "python -c 'import idna; print(1)'", runner) == "1"
        assert inside(last, script, runner).splitlines() == expected

        # This store's own first question about a new repository must not meet the 403.
        if containerd:
            team.front.rules = [hosted.ArtifactoryVirtual()]
            team.repository += "-new"
            assert team.publish(env=runner)["pushed"]

        tags = cli("images", "sparkbuild", "--quiet", program="docker", env=runner).stdout.split()
        cli("rmi", "--force", *set(tags), program="docker", env=runner)
        team.run("prune", "--cache", env=runner)
        left = cli("buildx", "du", "--verbose", program="docker", env=runner).stdout
        assert "pulled from 127" not in left and "from local 127" not in left
        assert not cli("images", "sparkbuild-seed", "--quiet", program="docker", env=runner).stdout


@pytest.mark.parametrize("containerd", [False, True])
def test_build_takes_a_published_image_and_verifies_it(team, fresh_machine, containerd):
    published = team.publish()
    with fresh_machine(containerd) as owner:
        owner |= team.login("reader")
        misspelt = team.build("--pull-from", f"{team.repository}x", env=owner, expect=7)
        assert f"has no repository {team.path}x" in misspelt["error"]

        taken = team.build(env=owner | {"SPARKBUILD_PULL_FROM": team.repository})
        assert (taken["image"], taken["pulled"], taken["built"]) == (local(published), True, False)
        assert taken["verification"]["passed"] and taken["seconds"]
        assert inside(taken["image"], "cat /a", owner) == inside(taken["image"], "cat /a", {})
        assert (
            team.front.address not in cli("images", "--digests", program="docker", env=owner).stdout
        )

        # The containerd store had the base's layer from another file, and must not lack it now.
        export = 'set -o pipefail; docker save "$0" | tar -t | grep -c "blobs/sha256/."'
        blobs = cli("-c", export, taken["image"], program="bash", env=owner).stdout
        assert int(blobs) >= 2 + len(set(inspect(taken["image"])["RootFS"]["Layers"]))

        # Another local base is no reason to build, and what is here needs no registry.
        base = team.build("--dry-run")["inputs"]["base"]
        cli("tag", taken["image"], base, program="docker", env=owner)
        team.front.forget()
        again = team.build("--pull-from", team.repository, env=owner)
        assert (again["pulled"], again["built"], team.front.requests) == (False, False, [])


def test_an_image_that_is_not_published_is_built(team):
    team.publish()
    team.revise(f"echo {team.path}")
    done = team.run(
        "build", "-r", team.recipe, "--platform", NATIVE, "--pull-from", team.repository
    )
    assert f"{team.repository} has no sm_121f" in done.stderr and "Built:" in done.stderr


def test_launch_takes_a_published_image(team, made_up_gpu):
    team.revise(wheels=[*WHEELS, *STAND_IN_WHEELS], mods=[str(STAND_IN)], arch="sm_120f")
    image = local(team.publish())
    docker("rmi", *inspect(image)["RepoTags"])
    write_model(team.folder / "model")
    settings = {
        "extends": "vllm-0.34",
        "model": "./model",
        "build": json.loads(team.recipe.read_text())["build"],
    }
    recipe = write(team.recipe, json.dumps(settings))
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    options = ["-r", recipe, "--platform", NATIVE, "--port", port, "--no-verify", "--ignore=memory"]
    try:
        owner = {
            "XDG_CACHE_HOME": str(team.folder / "cache"),
            "SPARKBUILD_PULL_FROM": team.repository,
        }
        done = team.run("launch", "--solo", "-d", *options, env=owner)
        assert "Pulling" in done.stderr and "Building" not in done.stderr
        assert docker("inspect", "--format={{.Config.Image}}", "sparkbuild-small") == image
    finally:
        docker("rm", "--force", "sparkbuild-small")


def shared_stage(before, after):
    keys = {point.key for point in checkpoints(before)}
    return next((point.stage for point in checkpoints(after) if point.key in keys), None)


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ("last/run.sh", "mod-1"),
        ("first/run.sh", "sparkbuild-image"),
        ("mods", "sparkbuild-patched"),
        ("vllm/sm12x-grouped-fp8/grouped_fp8.cu", "sparkbuild-packages"),
        ("cutlass/sm120-ptr-array-fp8.patch", "sparkbuild-packages"),
        ("arch", "sparkbuild-packages"),
        ("wheel vllm", "sparkbuild-packages-libraries"),
        ("wheel uv", "sparkbuild-packages-triton"),
        ("wheel torch", "sparkbuild-packages-cuda"),
        ("wheel nvidia-nccl-cu13", "sparkbuild-packages-cudnn"),
        ("wheel nvidia-nvvm", "sparkbuild-system"),
        ("revision", None),
    ],
)
def test_a_change_keeps_exactly_the_layers_below_it(tmp_path, change, stage):
    shutil.copytree(ROOT / "cutlass-patched", tmp_path / "cutlass-patched")
    folder = shutil.copytree(ROOT / "patches", tmp_path / "patches")
    build = {
        "patches": ["cutlass/sm120-ptr-array-fp8.patch", "vllm/sm12x-grouped-fp8.patch"],
        "mods": [write_mod(folder, name, "true") for name in ("first", "last")],
    }
    before = make_plan(load_recipe(str(write_recipe(folder, **build))))
    if change.startswith("wheel "):
        digest = LOCK.wheel(change.split()[1], "arm64").sha256
        write(folder / "mine.lock", LOCK.text().replace(digest, "0" * 64))
    elif "/" in change:
        (folder / change).write_text((folder / change).read_text() + "\n")
    else:
        build[change] = {"mods": ["last"], "arch": "sm_121a", "revision": 1}[change]
    after = make_plan(load_recipe(str(write_recipe(folder, **build))))
    assert shared_stage(before, after) == stage

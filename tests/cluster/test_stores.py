"""Someone who is not root, on each of Docker's image stores, and copies between the stores."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from rig import ENGINE_GROUP, STAND_IN, STAND_IN_WHEELS, registry, run
from rig.gpu import made_up_gpu_programs
from support import (
    LIGHT,
    NATIVE,
    SPARKBUILD,
    cli,
    prunes,
    small_recipe,
    write,
    write_mod,
    write_model,
)

pytestmark = prunes

NOBODY = 65534
IDENTITY = (f"--reuid={NOBODY}", f"--regid={NOBODY}", f"--groups={ENGINE_GROUP}")
WHEELS = (*STAND_IN_WHEELS, "nvidia-cuda-runtime", "packaging")
SMALL = 1e6  # Bytes. A mod's layer is far below it, and the system's far above.
EXPORTED_WHOLE = "the whole image is exported"
COPY_IMAGE = """
import json, sys
from sparkbuild.cluster.image_transfer import copy_image
print(json.dumps(copy_image(sys.argv[1], [], sys.argv[2:])))
"""


class User:
    """With a home and a recipe of their own, in the group that may use the engine."""

    def __init__(self, home, engine, rig):
        self.home, self.rig = home, rig
        made_up_gpu_programs(home / "bin")
        self.env = engine | {"HOME": str(home), "DOCKER_CONFIG": str(home / ".docker")}
        self.env |= {name: str(home / name) for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME")}
        self.env |= {"HF_HOME": str(home / "hub"), "PATH": f"{home}/bin:{os.environ['PATH']}"}
        write_model(home / "model")
        self.recipe = home / "mine.yaml"

    def revise(self, word=None):
        """The same word gives the same content tag to every user."""
        self.word = word or secrets.token_hex(4)
        mods = [str(STAND_IN), write_mod(self.home, "note", f"echo {self.word} >/note")]
        stack = small_recipe(self.home, WHEELS, extends="vllm-0.34", arch="sm_120f", mods=mods)
        write(self.recipe, json.dumps({"extends": str(stack), "model": "./model"}))
        run("chown", "-R", NOBODY, self.home)

    def run(self, *command, **options):
        return cli(*IDENTITY, *command, program="setpriv", env=self.env, cwd=self.home, **options)

    def json(self, *arguments):
        return json.loads(self.run(sys.executable, LIGHT, *arguments, "--json").stdout)

    def on_recipe(self, verb, *options):
        return self.json(verb, "-r", self.recipe, "--platform", NATIVE, *options)

    def docker(self, *arguments):
        return self.run("docker", *arguments).stdout.strip()

    def copy_to(self, node, beside_the_engine=True):
        """As the rig's controller, which only root can become. Return the bytes sent."""
        place = self.rig.beside_the_engine() if beside_the_engine else self.rig.enter()
        own = {"XDG_STATE_HOME": str(self.home / "controller")}
        state = self.env["XDG_STATE_HOME"]
        shutil.copytree(state, own["XDG_STATE_HOME"], dirs_exist_ok=True)
        build = ["build", "-r", self.recipe, "--platform", NATIVE, "--copy-to", node.name, "--json"]
        program, *arguments = [*place, sys.executable, LIGHT, *build]
        done = cli(*arguments, program=program, env=self.env | own)
        built = json.loads(done.stdout)
        self.notices = done.stderr
        assert not built["built"]
        assert node.docker("run", "--rm", "--network=none", built["image"], "cat", "/note") == (
            self.word
        )
        if node.containerd:  # The classic store loads all of an image or none.
            assert_whole(node, built["image"])
        return built["copied_bytes"][node.name]


def assert_whole(node, image):
    """A broken one runs too, but its export lacks layers."""
    save = [*node.enter(), "docker", "save", image]
    names = set()
    with (
        subprocess.Popen(save, stdout=subprocess.PIPE) as process,
        tarfile.open(fileobj=process.stdout, mode="r|", bufsize=1 << 20) as archive,
    ):
        for member in archive:
            names.add(member.name)
            if member.name == "manifest.json":
                [manifest] = json.load(archive.extractfile(member))
    assert set(manifest["Layers"]) <= names


@contextmanager
def user_of(engine, rig):
    with tempfile.TemporaryDirectory() as home:
        user = User(Path(home), engine, rig)
        user.revise()
        yield user


@pytest.fixture(scope="module")
def users(whole_rig):
    if not run("setpriv", *IDENTITY, "env", SPARKBUILD, "--version", check=False):
        pytest.skip("only root can run this checkout")
    with (
        registry.fresh_machine(containerd=True) as engine,
        user_of(engine, whole_rig) as on_containerd,
        user_of({}, whole_rig) as on_classic,
    ):
        yield {"containerd": on_containerd, "classic": on_classic}


@pytest.fixture(scope="module")
def repository(registry_image):
    with registry.registry(registry_image, "none") as front:
        yield f"{front.address}/team"


@pytest.mark.parametrize("store", ["classic", "containerd"])
def test_build_verify_launch_publish_and_prune(users, repository, store):
    user = users[store]
    old = user.on_recipe("build")
    user.revise()
    built = user.on_recipe("build")
    assert built["verification"]["passed"] and user.on_recipe("verify")["passed"]
    on_disk = user.docker("run", "--rm", "--network=none", built["image"], "du", "-sxB1", "/")
    assert built["size"] == pytest.approx(int(on_disk.split()[0]), rel=0.2)

    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    try:
        assert user.on_recipe("launch", "--solo", "-d", "--port", port, "--ignore=memory")["url"]
        assert user.docker("exec", "sparkbuild-mine", "id", "-u") == str(NOBODY)
    finally:
        user.json("stop", "--all")

    [published] = user.on_recipe("publish", "--to", f"{repository}/{store}")["images"]
    assert published["pushed"] and published["compressed_bytes"] < built["size"] / 2

    pruned = user.json("prune")
    assert old["image"] in pruned["images"] and built["image"] not in pruned["images"]
    assert (pruned["cache_bytes"] > 0) == (store == "classic")
    user.revise()
    rebuilt = user.on_recipe("build")
    assert "Setting up" not in Path(rebuilt["log"]).read_text()  # apt did not run again.


@pytest.mark.parametrize("store", ["classic", "containerd"])
@pytest.mark.parametrize("target", [0, 2], ids=["classic", "containerd"])
def test_a_copy_is_whole_and_the_next_is_small(users, rig, store, target):
    user, node = users[store], rig.nodes[target]
    user.on_recipe("build")
    user.copy_to(node)
    user.revise()
    built = user.on_recipe("build")
    assert 0 < user.copy_to(node) < SMALL
    assert EXPORTED_WHOLE not in user.notices
    if node.containerd == (store == "containerd"):
        identity = ("inspect", "--format={{.Id}}", built["image"])
        assert node.docker(*identity) == user.docker(*identity)


def test_nodes_pass_a_change_on_and_keep_nothing_of_it(rig, tmp_path):
    """A node's user is not root. Each kind of engine sends to the two others."""
    base = f"{os.environ.get('SPARKBUILD_BOOTSTRAPPED_BASE')}-{NATIVE.partition('/')[2]}"
    if not run("docker", "images", "--quiet", base):
        base = "debian:trixie-slim"

    def copy(word, nodes):
        name = f"passed-on:{word}"
        # WORKDIR makes an empty layer, which is thus among those held and those lacking.
        steps = f"FROM {base}\nWORKDIR /tmp\nRUN echo {word} >/note\nWORKDIR /var\n"
        write(tmp_path / "Dockerfile", steps)
        run("docker", "build", "--network=none", "--provenance=false", "--tag", name, tmp_path)
        program, *arguments = [*rig.beside_the_engine(), sys.executable, "-c", COPY_IMAGE, name]
        try:
            return cli(*arguments, *(node.name for node in nodes), program=program)
        finally:
            run("docker", "rmi", name)

    words = [secrets.token_hex(4) for _ in range(4)]
    copy(words[0], rig.nodes)
    for word, first in zip(words[1:], rig.nodes, strict=True):
        others = [node for node in rig.nodes if node is not first]
        done = copy(word, [first, *others])
        assert EXPORTED_WHOLE not in done.stderr and f"from {first.name}" in done.stderr
        assert 0 < max(json.loads(done.stdout).values()) < SMALL
        assert "sparkbuild-copy" not in first.docker("images")
        assert "sparkbuild-copy" not in first.docker("buildx", "du", "--verbose")
        for node in others:
            assert (
                node.docker("run", "--rm", "--network=none", f"passed-on:{word}", "cat", "/note")
                == word
            )
    assert_whole(rig.nodes[2], f"passed-on:{words[-1]}")
    for node in rig.nodes:
        node.docker("rmi", *(f"passed-on:{word}" for word in words))


def test_a_containerd_node_that_holds_the_layers_packed_differently(users, rig, repository):
    maker, taker, node = users["containerd"], users["classic"], rig.nodes[2]
    maker.on_recipe("build")
    maker.copy_to(node)  # Compressed, as that store builds them.
    maker.revise()
    maker.on_recipe("publish", "--to", f"{repository}/containerd")
    taker.revise(maker.word)
    assert taker.on_recipe("build", "--pull-from", f"{repository}/containerd")["pulled"]
    # `docker save` on the classic store exports them uncompressed.
    assert taker.copy_to(node, beside_the_engine=False) > SMALL
    assert "its engine is in another network" in taker.notices
    assert taker.copy_to(node) == 0

    # Without `docker save`, the node's own files are named, however they are packed.
    maker.revise()
    maker.on_recipe("build")
    assert 0 < maker.copy_to(node) < SMALL

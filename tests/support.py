"""What the tests share: the CLI as a process, Docker's CLI, and small recipes."""

import difflib
import hashlib
import json
import os
import platform
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from textwrap import dedent

import pytest
from rig import SPARKBUILD, cut_down, safetensors, wait_for

from sparkbuild.formats import lock_parts
from sparkbuild.recipe import loader, optional_packages
from sparkbuild.recipe.lockfile import read_lock
from sparkbuild.recipe.writer import as_data

ROOT = Path(__file__).resolve().parents[1]
LOCK = read_lock(ROOT / "recipes/stacks/vllm-0.34.lock")
NATIVE = "linux/arm64" if platform.machine() == "aarch64" else "linux/amd64"
LIGHT = ROOT / "tests/publishing/sparkbuild"  # With the checks that a small image can pass.
SITE = "/usr/local/lib/python3.12/dist-packages"  # As mods write it. In the image it is a link.


def read_at_start(variables):
    """Those that Python itself reads, and that a fork therefore cannot change."""
    prefixes = ("PYTHON", "LC_", "LANG", "TZ")
    return {name: value for name, value in variables.items() if name.startswith(prefixes)}


class WarmCli:
    """Runs sparkbuild in forks of warm_cli.py. `enter` is a command that moves it elsewhere."""

    def __init__(self, enter=()):
        self.enter = list(enter)
        self.variables = os.environ | {"PYDANTIC_DISABLE_PLUGINS": "1"}
        self.process = None

    def can_run(self, command, variables):
        is_ours = command[0] in (str(SPARKBUILD), str(LIGHT))
        same_python = read_at_start(variables) == read_at_start(self.variables)
        # It runs one command at a time, and threads are there to run several at once.
        return is_ours and same_python and threading.current_thread() is threading.main_thread()

    def run(self, command, variables, cwd):
        self.process = self.process or subprocess.Popen(
            [*self.enter, sys.executable, ROOT / "tests/warm_cli.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.variables,
        )
        with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
            run = {"argv": command, "env": variables, "cwd": str(cwd or Path.cwd())}
            run |= {"stdout": stdout.name, "stderr": stderr.name}
            print(json.dumps(run), file=self.process.stdin, flush=True)
            status = int(self.process.stdout.readline())
            return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())

    def close(self):
        if self.process:
            self.process.communicate()


warm_cli = None  # Outside tests/full, conftest.py puts a WarmCli here.


def cli(*arguments, expect=0, env=None, program=SPARKBUILD, cwd=None, warm=None):
    command = [str(word) for word in (program, *arguments)]
    variables = {**os.environ, **(env or {})}
    variables = {name: os.fspath(value) for name, value in variables.items()}
    warm = warm or warm_cli
    if warm and warm.can_run(command, variables):
        done = warm.run(command, variables, cwd)
    else:
        enter = warm.enter if warm else []
        python = [sys.executable] if program == LIGHT else []  # Its #! line may name another.
        command = [*enter, *python, *command]
        done = subprocess.run(command, capture_output=True, text=True, env=variables, cwd=cwd)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def cli_json(command, *arguments, **options):
    return json.loads(cli(command, "--json", *arguments, **options).stdout)


def start(*arguments, env=None):
    return subprocess.Popen(
        [SPARKBUILD, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
    )


def engine_is_the_tests_own():
    return os.environ.get("SPARKBUILD_TESTS_ENGINE", "") == os.environ.get("DOCKER_HOST")


prunes = pytest.mark.skipif(
    not engine_is_the_tests_own(), reason="it would prune the developer's own images and cache"
)


def stop_engine(machine):
    """That of a fresh_machine."""
    pid = Path(machine["DOCKER_HOST"].removeprefix("unix://")).with_name("pid")
    os.kill(int(pid.read_text()), signal.SIGTERM)
    wait_for(lambda: not pid.exists())


def fill(folder):
    with pytest.raises(OSError, match="No space"):
        (folder / "filler").write_bytes(bytes(3 << 20))
    return folder / "filler"


def docker(*arguments):
    return cli(*arguments, program="docker").stdout.strip()


def inspect(image):
    return json.loads(docker("image", "inspect", image))[0]


def in_image(image, script, *options):
    command = ["run", "--rm", "--network=none", *options, image, "bash", "-c", script]
    return docker(*command)


def our_images():
    listed = docker("images", "sparkbuild*", "--format={{.Repository}}:{{.Tag}} {{.ID}}")
    return dict(line.split() for line in listed.splitlines() if ":<none>" not in line)


def our_tags():
    return set(our_images())


@contextmanager
def images_removed_afterwards():
    before = our_images()
    try:
        yield
    finally:
        # Moved tags too: one would keep a test's image, and then leave it behind with no tag.
        if new := dict(our_images().items() - before.items()):
            docker("rmi", "--force", *new)
        left = docker("images", "--quiet").split()
        for tag in new.keys() & before.keys():
            if before[tag] in left:
                docker("tag", before[tag], tag)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text).lstrip("\n"))
    return path


def write_recipe(folder, name="mine", extends="qwen35-122b", **build):
    return write(
        folder / f"{name}.yaml", json.dumps({"extends": extends, "build": build}, indent=1)
    )


def converted(folder, text, name="theirs.yaml"):
    """Another tool's recipe or command as the data of one of ours, and the notices."""
    problems, notices = [], []
    document = loader.read_any(folder / name, text, problems, notices)
    assert not problems
    return as_data(document), "\n".join(notice.message for notice in notices)


def write_mod(folder, name, script):
    write(folder / name / "run.sh", "#!/bin/bash\nset -e\n" + dedent(script))
    return name


def requirements_of_layer(package):
    """For this machine, as a build step gets them."""
    wheels = optional_packages.layers()[package].wheels[NATIVE.removeprefix("linux/")]
    return "".join(lock_parts.requirement(wheel.model_dump()) for wheel in wheels)


def small_recipe(folder, wheels=("packaging", "six"), extra=(), lock=LOCK, **build):
    """The default stack cut down to a few of its real wheels."""
    write(folder / "small.lock", cut_down(lock, wheels, extra))
    return write_recipe(folder, "small", **{"patches": [], "modules": [], **build})


def build(recipe, *options, **keywords):
    return cli_json(
        "build", "-r", recipe, "--platform", NATIVE, "--no-verify", *options, **keywords
    )


def diff(path, before, after):
    lines = difflib.unified_diff(
        before.splitlines(True), after.splitlines(True), f"a/{path}", f"b/{path}"
    )
    return "".join(lines)


def write_patch(path, body, applies_to="vllm >=0.1", *fields):
    header = ["Subject: A change", f"Applies-To: {applies_to}", "Upstream-Status: Local", *fields]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*header, "", "Why.", "", body]))
    return path


TINY_CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 12, "hidden_size": 96}


def write_model(folder, shards=2, size=100_000, **config):
    """The files of a model, with seeded noise for weights."""
    write(folder / "config.json", json.dumps(TINY_CONFIG | config))
    write(folder / "tokenizer.json", "{}")
    for number in range(1, shards + 1):
        weights = random.Random(f"{folder}{number}").randbytes(size)
        (folder / f"model-{number:05}-of-{shards:05}.safetensors").write_bytes(safetensors(weights))
    return folder


COMMIT = "1abc" * 10


def write_cached_model(home, model, commit=COMMIT):
    """A folder's files as some/model in that home's Hugging Face cache. Return the snapshot."""
    top = home / ".cache/huggingface/hub/models--some--model"
    snapshot = top / "snapshots" / commit
    write(top / "refs/main", commit)
    for folder in (top / "blobs", snapshot):
        folder.mkdir(parents=True, exist_ok=True)
    for file in model.iterdir():
        digest = hashlib.sha256 if file.suffix == ".safetensors" else hashlib.sha1
        blob = digest(file.read_bytes()).hexdigest()
        (top / "blobs" / blob).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{blob}")
    return snapshot


# As vLLM 0.34 words them, on a GPU.
DROPPED_GRAPHS = (
    "CUDAGraphMode.FULL_AND_PIECEWISE is not supported with spec-decode for attention backend "
    "FlashInferBackend (support: AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE); "
    "setting cudagraph_mode=NONE"
)
BLOCK_SIZE = (
    "Setting attention block size to 4288 tokens to ensure that attention page size is >= mamba "
    "page size."
)


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"no {text!r} in:\n{''.join(lines)}")


def git(folder, *arguments):
    who = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return cli("-C", folder, *who, *arguments, program="git").stdout.strip()


def commit(folder, files=(), branch=None):
    """In a repository that is made if need be. None removes a file."""
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--initial-branch=main")
    if branch:
        git(folder, "checkout", "--quiet", "-B", branch)
    for name, content in dict(files).items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            file.unlink()
        else:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=change")
    return git(folder, "rev-parse", "HEAD")


def pull_request(folder, number, files):
    """From the current branch, and reachable only as a forge keeps it."""
    branch = git(folder, "branch", "--show-current")
    head = commit(folder, files, branch="proposal")
    git(folder, "update-ref", f"refs/pull/{number}/head", head)
    git(folder, "checkout", "--quiet", branch)
    git(folder, "branch", "--delete", "--force", "proposal")
    return head

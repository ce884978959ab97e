"""The CPU seconds of `models`, `images`, `diff`, `shell` and `export`, on small and large inputs.

    scripts/with-engine --for-tests everyday .venv/bin/python scripts/benchmark_everyday.py

They include each command's own child processes, and leave out the engine's work.
"""

import json
import os
import resource
import statistics
import tarfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import rig
from rig import SPARKBUILD, run
from timing import NATIVE, heading, row, write_model

from sparkbuild import DEFAULT_STACK
from sparkbuild.launch.container import LIMITS
from sparkbuild.node import hub_cache
from sparkbuild.recipe.loader import load_recipe

ROUNDS = 3
MODELS = 100
SHARDS = 100
TENSORS = 10_000  # In each model's index.
IMAGES = 100
SERVERS = 8
FIRST_PORT = 18600
COMMIT = "1" * 40


def cpu_seconds(*words: object, before: Callable[[], object] = lambda: None) -> str:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    times = []
    for _ in range(ROUNDS):
        before()
        start = spent()
        run(SPARKBUILD, *words)
        times.append(spent() - start)
    return f"{statistics.median(times):.2f}"


def cache_model(name: str, template: Path, shards: int) -> None:
    """As huggingface_hub lays it out, with a link to a blob for each file."""
    files = {file.name: file.read_bytes() for file in template.iterdir()}
    weights = files.pop("model.safetensors")
    names = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    index = {f"model.layers.{each}.weight": names[each % shards] for each in range(TENSORS)}
    files |= dict.fromkeys(names, weights)
    files["model.safetensors.index.json"] = json.dumps({"weight_map": index}).encode()
    blobs = hub_cache.blobs_folder(name)
    snapshot = hub_cache.snapshot_folder(name, COMMIT)
    ref = hub_cache.ref_file(name, "main")
    for folder in (blobs, snapshot, ref.parent):
        folder.mkdir(parents=True, exist_ok=True)
    ref.write_text(COMMIT)
    for number, (file, content) in enumerate(files.items()):
        (blobs / f"{number:040}").write_bytes(content)
        (snapshot / file).symlink_to(f"../../blobs/{number:040}")


def time_models(template: Path) -> None:
    def measure(shards: int) -> tuple[str, str]:
        put_back = partial(cache_model, "made-up/removed", template, shards)
        removal = cpu_seconds("models", "--remove", "made-up/removed", before=put_back)
        return cpu_seconds("models"), removal

    cache_model("made-up/small", template, 1)
    small = measure(1)
    for number in range(MODELS):
        cache_model(f"made-up/large-{number}", template, SHARDS)
    large = measure(SHARDS)
    sizes = f"{MODELS} models of {SHARDS} shards"
    row("`models`", "1 model", small[0], sizes, large[0])
    row("`models --remove`", "Beside 1 model", small[1], f"Beside {sizes}", large[1])


def time_images(image: str, folder: Path) -> None:
    few = cpu_seconds("images")
    [found] = json.loads(run("docker", "image", "inspect", image))
    labels = found["Config"]["Labels"]
    changes = [f"--change=LABEL {name}='{value}'" for name, value in labels.items()]
    tarfile.open(folder / "empty.tar", "w").close()
    tags = [f"sparkbuild:benchmark-{number}" for number in range(IMAGES)]
    try:
        for tag in tags:
            run("docker", "import", *changes, folder / "empty.tar", tag)
        row("`images`", "1 image", few, f"{IMAGES} images", cpu_seconds("images"))
    finally:
        run("docker", "rmi", *tags, check=False)


def time_exports(recipe_for: Callable[[str], Path]) -> None:
    small, large = recipe_for("made-up/small"), recipe_for("made-up/large-0")
    times = [cpu_seconds("export", "compose", recipe, *NATIVE) for recipe in (small, large)]
    row("`export compose`", "1 shard", times[0], f"{SHARDS} shards", times[1])

    times = []
    with ExitStack() as servers:
        for number in range(SERVERS):
            options = (small, *NATIVE, "--name", f"benchmark-{number}")
            own = (*options, "--port", FIRST_PORT + number)
            run(SPARKBUILD, "export", "compose", *own)  # It makes what the container mounts.
            planned = json.loads(run(SPARKBUILD, "launch", "--dry-run", "--json", *own))
            argv = planned["nodes"][0]["argv"]
            gpus = argv.index("--gpus")
            del argv[gpus : gpus + 2]
            argv = [word for word in argv if word not in LIMITS]
            container = run(*argv)
            servers.callback(run, "docker", "rm", "--force", container)
            rig.wait_for(partial(_answers, container))
            if number in (0, SERVERS - 1):
                times.append(cpu_seconds("export", "litellm"))
    row("`export litellm`", "1 server", times[0], f"{SERVERS} servers", times[1])


def _answers(container: str) -> bool:
    return "Uvicorn running" in run("docker", "logs", container)


def main(folder: Path) -> None:
    for variable in ("HF_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        os.environ[variable] = str(folder / variable)
    os.environ["HF_HUB_CACHE"] = str(folder / "hub")
    write_model(folder / "template")
    _, lock = load_recipe(DEFAULT_STACK).locked
    stack = folder / "stack.yaml"
    stack.with_suffix(".lock").write_text(rig.cut_down(lock, rig.STAND_IN_WHEELS))
    build = {"patches": [], "modules": [], "mods": [str(rig.STAND_IN)]}
    stack.write_text(json.dumps({"extends": DEFAULT_STACK, "build": build}))

    def recipe_for(model: str) -> Path:
        file = folder / f"{model.partition('/')[2]}.yaml"
        file.write_text(json.dumps({"extends": str(stack), "model": model}))
        return file

    image = json.loads(run(SPARKBUILD, "build", stack, *NATIVE, "--no-verify", "--json"))["image"]
    try:
        heading("Command", "Small input", "CPU seconds", "Large input", "CPU seconds")
        time_models(folder / "template")
        time_images(image, folder)
        same = cpu_seconds("diff", image, image)
        stacks = cpu_seconds("diff", "vllm-0.22", "vllm-0.36")
        row("`diff`", "A small image with itself", same, "Our oldest and newest stacks", stacks)
        by_name = cpu_seconds("shell", image, "--", "true")
        by_recipe = cpu_seconds("shell", stack, "--", "true")
        row("`shell -- true`", "An image's name", by_name, "A recipe", by_recipe)
        time_exports(recipe_for)
    finally:
        run("docker", "rmi", image, check=False)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))

"""Time `launch`, `doctor` and the copy to nodes, and print a Markdown table. It needs root.

    scripts/with-engine .venv/bin/python scripts/benchmark_launch.py PATH/TO/sparkrun

It builds the default recipe for this machine's platform, and needs 45 GB of disk beside that.
"""

import json
import os
import platform
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import rig
from rig import Rig, run

SPARKBUILD = Path(sys.executable).with_name("sparkbuild")
NATIVE = ("--platform", "linux/arm64" if platform.machine() == "aarch64" else "linux/amd64")
CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 8, "hidden_size": 64}
# The same model and settings as qwen35-122b, in sparkrun's format.
THEIR_RECIPE = """\
model: Sehyo/Qwen3.5-122B-A10B-NVFP4
runtime: vllm
container: vllm-node
defaults: {gpu_memory_utilization: 0.8, max_model_len: 32768, tensor_parallel: 1}
"""


def row(name: str, figure: str) -> None:
    print(f"| {name} | {figure} |", flush=True)


def timed(*command: object) -> float:
    start = time.monotonic()
    run(*command)
    return time.monotonic() - start


def interleaved(cases: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each case's median, after a round to warm up."""
    times = [[case() for case in cases] for _ in range(rounds + 1)][1:]
    return [*map(statistics.median, zip(*times, strict=True))]


def offline_in(folder: Path) -> tuple[str, ...]:
    """A command's prefix. By default, sparkrun sends telemetry and clones registries."""
    (config := folder / ".config/sparkrun").mkdir(parents=True)
    (config / "registries.yaml").write_text("registries: []\n")
    return (
        "unshare",
        "-rn",
        "env",
        f"HOME={folder}",
        "SPARKRUN_NO_TELEMETRY=1",
        "HF_HUB_OFFLINE=1",
    )


def dry_runs(sparkrun: str, folder: Path) -> None:
    (recipe := folder / "theirs.yaml").write_text(THEIR_RECIPE)
    offline = offline_in(folder)
    ours, theirs = interleaved(
        [
            lambda: timed(*offline, SPARKBUILD, "launch", "--solo", "--dry-run"),
            lambda: timed(
                *offline, sparkrun, "run", recipe, "--solo", "--hosts=localhost", "--dry-run"
            ),
        ],
        rounds=11,
    )
    row("Dry run", f"{ours:.2f} s; sparkrun {theirs:.2f} s, {theirs / ours:.1f} times as long")


def checks(cluster: Rig, recipe: Path) -> None:
    def doctor(count: int) -> Callable[[], float]:
        nodes = ",".join(node.name for node in cluster.nodes[:count])
        return lambda: timed(
            *cluster.enter(), SPARKBUILD, "doctor", "-r", recipe, *NATIVE, "-n", nodes
        )

    with cluster.delayed(0.05):
        two, eight = interleaved([doctor(2), doctor(8)], rounds=7)
    row(
        "Checks, 50 ms each way",
        f"2 nodes {two:.2f} s, 8 nodes {eight:.2f} s: {eight / two:.2f} times",
    )


def copies(cluster: Rig, recipe: Path) -> None:
    node, mod = cluster.nodes[0], recipe.with_name("stand-in")
    build = (SPARKBUILD, "build", "-r", recipe, *NATIVE, "--json")

    def copy() -> str:
        start = time.monotonic()
        sent = json.loads(run(*cluster.enter(), *build, "--copy-to", node.name))["copied_bytes"]
        return f"{time.monotonic() - start:.0f} s, {sent[node.name] / 1e6:,.2f} MB"

    row("Image to an empty node", copy())
    (mod / "run.sh").write_text((mod / "run.sh").read_text() + "touch /changed\n")
    image = json.loads(run(*build))["image"]
    row("After a mod change", copy())
    node.docker("rmi", image, f"sparkbuild:{recipe.stem}" + "-amd64" * NATIVE[1].endswith("amd64"))
    whole = f"docker save {image} | ssh {node.name} docker load"
    row(
        "The same by `docker save` and `ssh docker load`",
        f"{timed(*cluster.enter(), 'sh', '-c', whole):.0f} s",
    )


def overhead(cluster: Rig, recipe: Path) -> None:
    node = cluster.nodes[0]

    def until_the_container(where: Sequence[str], *options: str) -> float:
        start = time.time()
        run(*where, SPARKBUILD, "launch", "-r", recipe, *NATIVE, "-d", *options)
        started = node.docker(
            "inspect", "--format={{.State.StartedAt}}", f"sparkbuild-{recipe.stem}"
        )
        run(*where, SPARKBUILD, "stop")
        return datetime.fromisoformat(started).timestamp() - start

    solo, remote = interleaved(
        [
            lambda: until_the_container(node.enter(), "--solo"),
            lambda: until_the_container(cluster.enter(), "--nodes", node.name),
        ],
        rounds=5,
    )
    row("Until the container runs", f"solo {solo:.2f} s, on another machine {remote:.2f} s")


def main(sparkrun: str) -> None:
    print("| Case | Measured |\n|---|---|")
    with TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        dry_runs(sparkrun, folder)
        shutil.copytree(rig.STAND_IN, folder / "stand-in")
        (model := folder / "model").mkdir()
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            (model / file).write_text(json.dumps(CONFIG))
        recipe = folder / "benchmark.yaml"
        recipe.write_text("extends: vllm-0.34\nmodel: ./model\nbuild: {mods: [./stand-in]}\n")
        run(SPARKBUILD, "build", "-r", recipe, *NATIVE)
        with rig.cluster(8) as cluster:
            checks(cluster, recipe)
        if "--checks-only" not in sys.argv:
            with rig.cluster(1) as cluster:
                copies(cluster, recipe)
                overhead(cluster, recipe)


if __name__ == "__main__":
    main(sys.argv[1])

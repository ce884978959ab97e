"""Time `launch`, `doctor` and the copy to nodes, and print a Markdown table. It needs root.

    scripts/with-engine .venv/bin/python scripts/benchmark_launch.py [checks] [copies] [overhead]

It builds the default recipe for this machine's platform. The last two rows need 30 GB more disk.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import rig
from rig import SPARKBUILD, Rig, run
from timing import NATIVE, append, chosen_rows, heading, interleaved, row, timed, write_model


def checks(cluster: Rig, recipe: Path) -> None:
    def doctor(count: int) -> Callable[[], float]:
        nodes = ",".join(node.name for node in cluster.nodes[:count])
        command = (SPARKBUILD, "doctor", "-r", recipe, *NATIVE, "-n", nodes)
        return partial(timed, *cluster.enter(), *command)

    with cluster.delayed(0.05):
        two, eight = interleaved([doctor(2), doctor(8)], rounds=7)
    times = f"2 nodes {two:.2f} s, 8 nodes {eight:.2f} s"
    row("Checks, 50 ms each way", f"{times}: {eight / two:.2f} times")


def copies(cluster: Rig, recipe: Path) -> None:
    node = cluster.nodes[0]
    build = (SPARKBUILD, "build", "-r", recipe, *NATIVE, "--json")
    controller = cluster.beside_the_engine()

    def copy() -> str:
        start = time.monotonic()
        sent = json.loads(run(*controller, *build, "--copy-to", node.name))["copied_bytes"]
        return f"{time.monotonic() - start:.1f} s, {sent[node.name] / 1e6:,.2f} MB"

    row("Image to an empty node", copy())
    append(recipe.parent / "stand-in/run.sh", "touch /changed\n")
    image = json.loads(run(*build))["image"]
    row("After a mod change", copy())
    suffix = "-amd64" if "linux/amd64" in NATIVE else ""
    node.docker("rmi", image, f"sparkbuild:{recipe.stem}{suffix}")
    whole = f"docker save {image} | ssh {node.name} docker load"
    seconds = timed(*controller, "sh", "-c", whole)
    row("The same by `docker save` and `ssh docker load`", f"{seconds:.0f} s")


def overhead(cluster: Rig, recipe: Path) -> None:
    node = cluster.nodes[0]
    container = f"sparkbuild-{recipe.stem}"

    def until_the_container(where: Sequence[str], *options: str) -> float:
        start = time.time()
        run(*where, SPARKBUILD, "launch", "-r", recipe, *NATIVE, "-d", *options)
        started = node.docker("inspect", "--format={{.State.StartedAt}}", container)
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


def main() -> None:
    rows = chosen_rows(__doc__, ["checks", "copies", "overhead"])
    heading("Case", "Measured")
    with TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        shutil.copytree(rig.STAND_IN, folder / "stand-in")
        write_model(folder / "model")
        recipe = folder / "benchmark.yaml"
        recipe.write_text("extends: vllm-0.34\nmodel: ./model\nbuild: {mods: [./stand-in]}\n")
        run(SPARKBUILD, "build", "-r", recipe, *NATIVE)
        if "checks" in rows:
            with rig.cluster(8) as cluster:
                checks(cluster, recipe)
        if "copies" in rows or "overhead" in rows:
            with rig.cluster(1) as cluster:
                if "copies" in rows:
                    copies(cluster, recipe)
                if "overhead" in rows:
                    overhead(cluster, recipe)


if __name__ == "__main__":
    main()

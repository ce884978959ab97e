"""Time `publish` with the real Spark image and a registry on loopback, and print a Markdown table.

    scripts/with-engine .venv/bin/python scripts/benchmark_publish.py [ROW...]

Each "runner" is a new, empty engine. The first, which fills the registry, always runs, and
has a disk of a hosted runner's size. It needs root, and 20 GB of disk, or 35 for the last two.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rig import SPARKBUILD
from rig.front import Front
from rig.registry import docker_config, fresh_machine, registry, registry_image
from timing import WITH_OWN_KERNEL, append, chosen_rows, heading, row

from sparkbuild import paths

STACK = "vllm-0.34"
NEXT_STACK = "vllm-0.36"
HOSTED_RUNNER_BYTES = 14 * 10**9


def run(machine: Mapping[str, str], *command: object) -> tuple[float, str]:
    start = time.monotonic()
    done = subprocess.run(
        [*map(str, command)], env={**os.environ, **machine}, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(done.stdout)
    return time.monotonic() - start, done.stdout


@contextmanager
def case(name: str, front: Front, machine: Mapping[str, str]) -> Iterator[list[str]]:
    """Print the block's time, traffic and disk, and what it adds to the list."""
    folder = Path(machine["XDG_STATE_HOME"]).parent

    def used() -> int:  # The registry is not part of a runner, although it may share the disk.
        return shutil.disk_usage(folder).used - (0 if folder.is_mount() else front.uploaded)

    def watch() -> None:
        while not ended.wait(0.2):
            samples.append(used())

    front.forget()
    ended = threading.Event()
    samples = [used()]
    start = time.monotonic()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    more: list[str] = []
    try:
        yield more
    finally:
        ended.set()
        watcher.join()
    figures = [
        f"{time.monotonic() - start:.0f} s",
        f"{front.uploaded / 1e6:.2f} MB",
        f"{front.downloaded / 1e6:.0f} MB",
        f"{(max(samples) - samples[0]) / 1e9:.1f} GB",
    ]
    row(name, *figures, ", ".join(more))


def measure(rows: Sequence[str], front: Front, folder: Path) -> None:
    repository = f"{front.address}/team/vllm"
    recipe = folder / "mine.yaml"
    command = (SPARKBUILD, "publish", "-r", recipe, "--to", repository, "--json")
    mod = shutil.copytree(paths.DATA / "mods/no-usage-stats", folder / "mod") / "run.sh"
    kernel = shutil.copytree(paths.DATA / "patches/vllm", folder / "vllm")
    kernel /= "sm12x-grouped-fp8/grouped_fp8.cu"

    def extend(stack: str) -> None:
        build = {"patches": WITH_OWN_KERNEL, "mods": ["mod"]}
        recipe.write_text(json.dumps({"extends": stack, "build": build}))

    def publish(name: str, machine: Mapping[str, str]) -> Any:
        with case(name, front, machine) as more:
            [image] = json.loads(run(machine, *command)[1])["images"]
            more.append(f"{image['compressed_bytes'] / 1e9:.2f} GB compressed")
        return image

    heading("Case", "Time", "Uploaded", "Downloaded", "Peak disk", "")
    extend(STACK)
    with fresh_machine(cross=True, disk_bytes=HOSTED_RUNNER_BYTES) as runner:
        publish("An empty registry, from a disk of 14 GB", runner)
        unchanged = statistics.median(run(runner, *command)[0] for _ in range(11))
        row("Nothing changed", f"{unchanged:.2f} s", "", "", "", "")
    if "mod" in rows:
        append(mod, "echo changed\n")
        with fresh_machine(cross=True) as runner:
            publish("A mod changed", runner)
    if "kernel" in rows:
        kernel.write_text(kernel.read_text().replace("needs a row", "wants a row"))
        with fresh_machine(cross=True) as runner:
            publish("The kernel changed", runner)
    if "upgrade" not in rows:
        return
    extend(NEXT_STACK)
    with fresh_machine(cross=True) as runner:
        image = publish("vLLM 0.34 to 0.36", runner)["image"]
    with fresh_machine() as owner, case("`docker pull` and `verify --image`", front, owner) as more:
        seconds, _ = run(owner, "docker", "pull", "--quiet", "--platform=linux/arm64", image)
        report = json.loads(run(owner, SPARKBUILD, "verify", "--image", image, "--json")[1])
        more.append(f"the pull {seconds:.0f} s; {len(report['checks'])} checks passed")
    seconds, _ = run({}, SPARKBUILD, "rollback", f"{repository}:mine")
    row("Rollback", f"{seconds:.2f} s", "", "", "", "")


def main() -> None:
    rows = chosen_rows(__doc__, ["empty", "mod", "kernel", "upgrade"])
    with (
        registry_image() as image,
        registry(image, "bearer") as front,
        TemporaryDirectory() as name,
    ):
        os.environ |= docker_config(Path(name, "docker"), front.address, "writer")
        measure(rows, front, Path(name))


if __name__ == "__main__":
    main()

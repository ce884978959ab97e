"""Time a first launch, with nothing cached, up to the server's start. It needs root.

    scripts/with-engine .venv/bin/python scripts/benchmark_first_launch.py

Each launch gets a new engine and empty caches, and needs 32 GB of disk. The image, its
verification, the rehearsal and the modules are real. The GPU is made up, and the weights are noise
from a hub on loopback. The first launch has the model already, so it times the CPU's work. The
others download it, at the bandwidths that take that long and twice as long. So it all takes a
little over four times the CPU's work.
"""

import argparse
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import docker
import rig
from docker.errors import NotFound
from rig.gpu import made_up_gpu_programs
from rig.hub import MODEL, Hub, with_shards
from rig.registry import fresh_machine
from timing import NATIVE, heading, row

from sparkbuild.__main__ import shorten_endless_timeouts
from sparkbuild.recipe.loader import load_recipe

STACK = "vllm-0.34"
NAME = "first-launch"
TARGET = 1.1
SHARDS = 10
SECONDS_BETWEEN_LOOKS = 0.5
# A made-up dense model of 5 billion parameters. It needs only modules that compile in a minute.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 22,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
SMALL_FILES = {
    "config.json": CONFIG,
    "tokenizer.json": {
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": {"<unk>": 0}, "unk_token": "<unk>"},
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<unk>"},
}
DOWNLOAD = f"""
from threading import Event
from sparkbuild.launch import assets, hub
hub.download(hub.look_up(assets.Asset("{MODEL}", ("weights",)), None), len, Event())
"""


def write_recipe(folder: Path, small: bool) -> Path:
    build: dict[str, object] = {"arch": "sm_120f"}
    recipe = folder / f"{NAME}.yaml"
    if small:
        build |= {"patches": [], "mods": [str(rig.STAND_IN)]}
        _, lock = load_recipe(STACK).locked
        recipe.with_suffix(".lock").write_text(rig.cut_down(lock, rig.STAND_IN_WHEELS))
    serve = {"args": {"attention-backend": "FLASHINFER", "max-model-len": 4096}}
    content = {"extends": STACK, "model": MODEL, "build": build, "serve": serve}
    recipe.write_text(json.dumps(content))
    return recipe


@contextmanager
def this_engine() -> Iterator[dict[str, str]]:
    """With its images and build cache, for a user who has nothing."""
    with TemporaryDirectory() as folder:
        yield {"XDG_CACHE_HOME": f"{folder}/cache", "XDG_STATE_HOME": f"{folder}/state"}


def free_port() -> int:
    with socket.create_server(("", 0)) as server:
        return int(server.getsockname()[1])


def server_start(launch: subprocess.Popen[bytes], env: Mapping[str, str]) -> float:
    """The time at which the engine started its container."""
    with closing(docker.from_env(environment=dict(env))) as client:
        while launch.poll() is None:
            with suppress(NotFound):
                state = client.api.inspect_container(f"sparkbuild-{NAME}")["State"]
                if state["Running"]:
                    return datetime.fromisoformat(state["StartedAt"]).timestamp()
            time.sleep(SECONDS_BETWEEN_LOOKS)
    sys.exit("The launch ended before its server started.")


def childrens_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@dataclass(frozen=True)
class Bench:
    folder: Path
    hub: Hub
    small: bool
    warm: bool

    @property
    def model_bytes(self) -> int:
        return sum(file.size for file in self.hub.files.values())

    def _machine(self) -> AbstractContextManager[dict[str, str]]:
        return this_engine() if self.warm else fresh_machine()

    @contextmanager
    def _new_user(self) -> Iterator[dict[str, str]]:
        """The variables of someone who has built and downloaded nothing."""
        models = self.folder / "huggingface"
        with self._machine() as machine:
            env = os.environ | machine | {"HF_HOME": str(models), "HF_ENDPOINT": self.hub.url}
            env["PATH"] = f"{self.folder}/bin:{env['PATH']}"
            for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
                env.pop(name, None)
            try:
                yield env
            finally:
                shutil.rmtree(models, ignore_errors=True)

    def _launch(self, env: Mapping[str, str]) -> float:
        """The seconds up to the server's start. With no GPU it would get no further."""
        recipe = write_recipe(self.folder, self.small)
        command = [str(rig.SPARKBUILD), "launch", "-r", str(recipe), "--solo", *NATIVE]
        command += ["--port", str(free_port())]
        if self.small:  # That image has no vLLM to verify.
            command.append("--no-verify")
        os.sync()
        start = time.time()
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as launch:
            try:
                return server_start(launch, env) - start
            finally:
                launch.send_signal(signal.SIGTERM)

    def cpu_work(self) -> float:
        """The seconds of a first launch that has the model."""
        self.hub.bytes_per_second = 0
        with self._new_user() as env:
            start, cpu_before = time.monotonic(), childrens_cpu_seconds()
            subprocess.run([sys.executable, "-c", DOWNLOAD], env=env, check=True)
            seconds, cpu = time.monotonic() - start, childrens_cpu_seconds() - cpu_before
            row("The download alone, with no limit", f"{seconds:.0f} s, {cpu:.0f} s of CPU", "", "")
            return self._launch(env)

    def first_launch(self, download_seconds: float) -> float:
        self.hub.bytes_per_second = self.model_bytes / download_seconds
        with self._new_user() as env:
            return self._launch(env)


def measure(bench: Bench, cpu_seconds: float | None, multiples: list[float]) -> None:
    heading("Case", "Measured", "The sum of the legs", f"Target: {TARGET} times the longer leg")
    if cpu_seconds is None:
        cpu_seconds = bench.cpu_work()
        row("The CPU's work: a first launch that has the model", f"{cpu_seconds:.0f} s", "", "")
    for multiple in multiples:
        download_seconds = multiple * cpu_seconds
        seconds = bench.first_launch(download_seconds)
        times = seconds / max(download_seconds, cpu_seconds)
        link = f"{bench.model_bytes / 1e9:.3g} GB at {bench.hub.bytes_per_second / 1e6:.1f} MB/s"
        row(
            f"{link}, which takes {download_seconds:.0f} s",
            f"{seconds:.0f} s",
            f"{download_seconds + cpu_seconds:.0f} s",
            f"{times:.2f} times" + ("" if times <= TARGET else ". **Missed**"),
        )


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--times",
        type=float,
        nargs="*",
        default=[1, 2],
        help="for each row, the download's length as a multiple of the CPU's work (default: 1 2)",
    )
    parser.add_argument("--cpu-seconds", type=float, help="the CPU's work, from an earlier run")
    parser.add_argument("--gigabytes", type=float, help="of weights (default: 10, or 0.5 if small)")
    parser.add_argument(
        "--small", action="store_true", help="to try this script: an image with no vLLM"
    )
    parser.add_argument(
        "--warm", action="store_true", help="to try this script: use this engine, and its cache"
    )
    return parser.parse_args()


def main() -> None:
    options = arguments()
    shorten_endless_timeouts()  # For DOWNLOAD, which does not go through sparkbuild's `main`.
    gigabytes = options.gigabytes or (0.5 if options.small else 10)
    with TemporaryDirectory() as name:
        folder = Path(name)
        made_up_gpu_programs(folder / "bin")
        for file, content in SMALL_FILES.items():
            (folder / file).write_text(json.dumps(content))
        files = with_shards(folder, SHARDS, int(gigabytes * 1e9 / SHARDS))
        with Hub(files).serving() as hub:
            bench = Bench(folder, hub, options.small, options.warm)
            measure(bench, options.cpu_seconds, options.times)


if __name__ == "__main__":
    main()

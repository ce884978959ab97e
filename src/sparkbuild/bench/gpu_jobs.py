"""Running sparkbuild.inside.tuning on this machine's GPU, for a recipe's model and image."""

import json
import re
from collections import deque
from dataclasses import asdict
from typing import Any

from sparkbuild import paths, process, terminal
from sparkbuild.cluster import ssh
from sparkbuild.cluster.connection import connected
from sparkbuild.errors import HostError, PrerequisiteError, UsageError
from sparkbuild.formats.checks import OUR_KERNEL_PATCH
from sparkbuild.formats.tiles import FP8, Layer
from sparkbuild.formats.tuning_events import PREFIX
from sparkbuild.image import own_code
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import fingerprint
from sparkbuild.image.self_test import on_the_gpu
from sparkbuild.launch import assets, preparation
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.shape import Config
from sparkbuild.node import facts, labels
lazy from sparkbuild.launch import hub

HEADER = paths.DATA / "patches/flashinfer/sm120-k64-tiles/block_scaled_gemm.cuh"
SELF_TEST = paths.DATA / "patches/vllm/sm12x-grouped-fp8/sparkbuild_self_test"
MOUNTS = (
    *own_code.CONTAINER_OPTIONS,
    f"--volume={HEADER}:/sparkbuild/{HEADER.name}:ro",
    f"--volume={SELF_TEST}:/sparkbuild/{SELF_TEST.name}:ro",
)
# What configurations call the experts, those for each token, the hidden size and an expert's size.
FIELDS = (
    ("num_experts", "n_routed_experts", "num_local_experts"),
    ("num_experts_per_tok", "top_k_experts", "experts_per_token"),
    ("hidden_size",),
    ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size"),
)


def _config(deployment: Deployment) -> Config:
    asset = deployment.assets[0]
    if model := assets.known_models([asset])[0]:
        return model.config
    if asset.is_local:
        raise assets.incomplete(asset)
    model = hub.look_up(asset, assets.hub_token(deployment.secrets)).model
    return model.config if model else {}


def _format(config: Config) -> tuple[str, bool, int]:
    """vLLM's name for the experts' types, or another word; scales by channel; a block's side."""
    quantization = config.get("quantization_config")
    if not quantization:
        return "", False, 0
    groups = (quantization.get("config_groups") or {}).values()
    weights = [group.get("weights") or {} for group in groups]
    if quantization.get("quant_method") == "fp8" or quantization.get("quant_algo") == "FP8":
        block_shape = quantization.get("weight_block_size") or [0]
        return FP8, False, block_shape[0]
    if weights and all((w.get("type"), w.get("num_bits")) == ("float", 8) for w in weights):
        block_shape = weights[0].get("block_structure") or [0]
        return FP8, weights[0].get("strategy") == "channel", block_shape[0]
    return "other", False, 0


def _first_set(config: Config, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if config.get(key):
            return config[key]
    return None


def layer_of(deployment: Deployment) -> Layer | None:
    """One node's share of the model's experts, if it has any."""
    whole = _config(deployment)
    settings = deployment.settings
    config = whole | (whole.get("text_config") or {})
    sizes = [_first_set(config, keys) for keys in FIELDS]
    if not all(isinstance(size, int) for size in sizes):
        return None
    experts, top_k, hidden, intermediate = sizes
    ways = int(settings.get("tensor-parallel-size", 1)) * int(settings.get("data-parallel-size", 1))
    if settings.get("enable-expert-parallel"):
        experts //= ways
        top_k = max(1, top_k // ways)
    else:
        intermediate //= ways
    dtype, per_channel, block = _format(config)
    return Layer(experts, top_k, hidden, intermediate, dtype, per_channel, block)


def has_our_kernel(deployment: Deployment) -> bool:
    return any(patch.name == OUR_KERNEL_PATCH for patch in deployment.recipe.patches)


def refuse_shared_gpu(host: str, containers: list[labels.Container]) -> None:
    for container in labels.running(containers):
        name = container["deployment"]
        remedy = f"Stop it first: sparkbuild stop {name}"
        raise PrerequisiteError(f"{name} is running on {host}, and would share its GPU", remedy)


def _driver(image: str) -> str:
    with connected([ssh.HERE]) as [node]:
        found = node.call(facts.gather, image, linked=False).result()
    refuse_shared_gpu(node.host, found["containers"])
    if not found["gpus"]:
        raise PrerequisiteError("this machine has no NVIDIA GPU", "Run it on the Spark itself.")
    return found["gpus"][0]["driver"]


def _sources_hash() -> str:
    """Of what the kernel benchmark compiles. It names the folder in which the result is kept."""
    sources = (HEADER, paths.PACKAGE / "inside/tuning/gemms.py")
    return fingerprint({path.name: path.read_bytes() for path in sources})[:12]


def _cause(tail: deque[str]) -> str:
    for line in reversed(tail):
        if re.search("(?i)error", line):
            return line
    return "\n".join(tail)


def run(
    action: str,
    deployment: Deployment,
    layer: Layer | None,
    batches: list[int],
    ours: bool,
    building: BuildOptions,
) -> Any:
    if deployment.foreign_image:
        raise UsageError("the recipe serves another's image", "Remove serve.image.")
    driver = _driver(deployment.image)
    preparation.build_image(deployment, building)
    job = {
        "action": action,
        "layer": asdict(layer) if layer else None,
        "batches": batches,
        "ours": ours,
        "driver": driver,
        "arch": deployment.recipe.settings.build.arch,
        "sources": _sources_hash(),
    }
    options = list(MOUNTS)
    events: dict[str, Any] = {}
    tail: deque[str] = deque(maxlen=5)
    with terminal.Stages() as stages:

        def on_line(line: str) -> None:
            if not line.startswith(PREFIX):
                if line.strip():
                    tail.append(line)
                return
            event = json.loads(line.removeprefix(PREFIX))
            events.update(event)
            if "notice" in event:
                terminal.notice(event["notice"])
            stages.working(action, events.get("progress", ""))

        command = on_the_gpu(
            deployment.image, options, "-m", "sparkbuild.inside.tuning", json.dumps(job)
        )
        process.stream(command, on_line)
    if "result" not in events:
        remedy = "What was measured is kept for the next run."
        raise HostError(f"it stopped on the GPU: {_cause(tail)}", remedy)
    return events["result"] | {"driver": driver, "image": deployment.image}

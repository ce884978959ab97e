"""Launching the real image on this machine's engine, and holding our assumptions to real vLLM."""

import json
import re
import socket
from pathlib import Path

import pytest
from support import NATIVE, SITE, cli, cli_json, docker, in_image, write, write_model

from sparkbuild.launch import container, environment, server_log
from sparkbuild.recipe import catalog

from .probing import probe

pytestmark = pytest.mark.full


@pytest.fixture
def launch(built, native_recipe, tmp_path, made_up_gpu):
    def run(model, *options, args=None, **keywords):
        with socket.create_server(("", 0)) as free:
            port = free.getsockname()[1]
        recipe = {"extends": "vllm-0.34", "build": json.loads(native_recipe.read_text())["build"]}
        recipe |= {"model": str(model), "serve": {"args": args or {}}}
        file = write(tmp_path / "real.yaml", json.dumps(recipe))
        own = ("-r", file, "--platform", NATIVE, "--port", port)
        return cli(
            "launch", "--solo", "-d", "--json", "--ignore=rehearsal", *own, *options, **keywords
        )

    yield run
    if left := docker("ps", "--all", "--quiet", "--filter=name=^sparkbuild-real$").split():
        docker("rm", "--force", *left)


def test_vllms_parser_takes_every_shipped_recipe_and_clusters(built, tmp_path):
    commands = {}
    nodes = ("--nodes", "a,b,c,d", "--tp", 4)
    ways = {"solo": ["--solo"], "cluster": nodes, "ray": [*nodes, "--ray", "--host", "0.0.0.0"]}
    names = [name for name, file in catalog.shipped().items() if "stacks" not in file.parts]
    for name in names:
        # What a cluster adds does not depend on the model.
        for way in ways if name.startswith("qwen35-122b-") else ["solo"]:
            options = ways[way]
            for rank, node in enumerate(
                cli_json("launch", "-r", name, *options, "--dry-run")["nodes"]
            ):
                if "vllm" in (argv := node["argv"]):
                    commands[name, way, rank] = argv[argv.index("vllm") + 1 :]
    assert len(commands) == len(names) + 4 * (4 + 1)
    file = write(tmp_path / "commands.json", json.dumps([*commands.values()]))
    answers = probe(built["image"], "python /probes/parse.py", f"--volume={file}:/commands.json")
    parsed = dict(zip(commands, answers, strict=True))
    for (_, way, rank), arguments in parsed.items():
        assert 0 < arguments["gpu_memory_utilization"] < 1
        assert arguments["headless"] == bool(rank)
        assert (arguments["nnodes"], arguments["node_rank"]) == (4 if way == "cluster" else 1, rank)
    solo = parsed["qwen35-122b", "solo", 0]
    speculation = {"method": "mtp", "num_speculative_tokens": 3, "moe_backend": "triton"}
    assert solo["speculative_config"] == speculation
    assert (solo["host"], solo["max_model_len"], solo["enable_prefix_caching"]) == (
        "127.0.0.1",
        32768,
        True,
    )


def test_no_route_of_vllms_own_app_is_open_without_the_key(built):
    options = ("--env=VLLM_API_KEY=right", "--env=PYTHONPATH=/sparkbuild")
    stock = probe(built["image"], "python /probes/routes.py", *options)
    assert "POST /invocations" in stock["open"]
    guarded = probe(
        built["image"],
        "python /probes/routes.py --middleware sparkbuild_guard.RequireKey",
        *options,
    )
    assert guarded["routes"] > 20 and (guarded["open"], guarded["with_key"]) == (
        ["GET /health"],
        200,
    )


def test_torchs_store_is_kept_off_the_other_interfaces(built):
    listen = "GLOO_SOCKET_IFNAME=lo python /probes/listeners.py"
    assert {"::", "0.0.0.0"} & set(probe(built["image"], listen))
    confined = (
        f"cc -shared -fPIC -o /tmp/c.so /sparkbuild/confine.c && LD_PRELOAD=/tmp/c.so {listen}"
    )
    assert {ip.removeprefix("::ffff:") for ip in probe(built["image"], confined)} == {"127.0.0.1"}


def test_vllm_leaves_each_ray_worker_its_own_ports_and_gives_it_no_key(built, tmp_path):
    own = {"NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "VLLM_API_KEY"}
    ask = (
        "import json; from vllm.ray.ray_env import get_env_vars_to_copy as names; "
        "print(json.dumps([*names()]))"
    )
    options = [f"--env={name}=x" for name in (*own, "NCCL_DEBUG")]
    options += [f"--env={name}={value}" for name, value in environment.RAY.items()]
    options.append(f"--volume={tmp_path}:{environment.HOME}")

    def copied():
        return set(probe(built["image"], f"python -c '{ask}'", *options))

    assert own <= copied()
    for name, text in container.ray_files(str(tmp_path)).items():
        write(Path(name), text)
    assert copied() & {*own, "NCCL_DEBUG"} == {"NCCL_DEBUG"}


@pytest.mark.parametrize(
    ("source", "line", "kind"),
    [
        ("Using {backend.value} {self.name} MoE {lora}backend", "Using X Fp8 MoE backend", "moe"),
        ("Using %s for NVFP4 GEMM", "Using X for NVFP4 GEMM", "dense"),
        ("Selected %s for %s", "Selected XKernel for Fp8LinearMethod", "dense"),
        ("Using %s attention backend out of", "Using X attention backend out of", "attention"),
        ("Loading model from scratch", None, "loading"),
        ("for vLLM's torch.compile", None, "compiling"),
        ("Capturing CUDA graphs", None, "capturing graphs"),
        ("Starting vLLM server", None, "starting the API"),
    ],
)
def test_vllm_still_logs_what_we_look_for(built, source, line, kind):
    assert in_image(
        built["image"], f'grep -rlF --include=*.py "$LINE" {SITE}/vllm', f"--env=LINE={source}"
    )
    log = server_log.ServerLog()
    log.feed(line or source)
    assert re.match("X", log.backends[kind][0]) if line else log.phase == kind


@pytest.mark.parametrize(
    "source",
    [
        "Capturing CUDA graphs",
        "Graph capturing finished",
        "Skipping encoder and decoder CUDA graph capture",
        "; setting cudagraph_mode=NONE",
        "Setting attention block size to %d tokens ",
        "Engine core initialization failed",
        "WorkerProc initialization failed",
    ],
)
def test_vllm_still_has_the_lines_that_no_cpu_server_logs(built, source):
    assert in_image(
        built["image"], f'grep -rlF --include=*.py "$LINE" {SITE}/vllm', f"--env=LINE={source}"
    )


def test_real_vllms_failure_without_a_gpu_is_explained(launch, tmp_path):
    errors = launch(write_model(tmp_path / "model"), expect=7).stderr
    assert "Failed to infer device type" in errors and "has no GPU" in errors


@pytest.mark.parametrize(("kind", "code"), [("of_the_future", 3), ("llama", 7)])
def test_a_model_that_needs_a_newer_transformers_is_refused_first(launch, tmp_path, kind, code):
    model = write_model(tmp_path / "model", model_type=kind, transformers_version="9.1.0.dev0")
    assert ("needs Transformers 9.1.0" in launch(model, expect=code).stderr) == (code == 3)

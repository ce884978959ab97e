"""Launching the real image on this machine's engine, and holding our assumptions to real vLLM."""

import json
import os
import re
import socket
from pathlib import Path

import pytest
from support import NATIVE, ROOT, SITE, cli, cli_json, docker, in_image, write, write_model

from sparkbuild.recipe import catalog
from sparkbuild.serving import container, server_log

pytestmark = pytest.mark.full

HERE = Path(__file__).parent
RUNTIME = ROOT / "src/sparkbuild/node/runtime"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def probe(image, script, *options):
    mounts = (f"--volume={HERE}/probes:/probes:ro", f"--volume={RUNTIME}:/sparkbuild:ro")
    output = in_image(image, script, *mounts, "--env=VLLM_TARGET_DEVICE=cpu", *options)
    return json.loads(output.splitlines()[-1])


@pytest.fixture
def launch(built, native_recipe, tmp_path, made_up_gpu):
    def run(model, *options, args=None, **keywords):
        with socket.create_server(("", 0)) as free:
            port = free.getsockname()[1]
        recipe = {"extends": "vllm-0.34", "build": json.loads(native_recipe.read_text())["build"]}
        recipe |= {"model": str(model), "serve": {"args": args or {}}}
        file = write(tmp_path / "real.yaml", json.dumps(recipe))
        own = ("-r", file, "--platform", NATIVE, "--port", port)
        return cli("launch", "--solo", "-d", "--json", *own, *options, **keywords)

    yield run
    if left := docker("ps", "--all", "--quiet", "--filter=name=^sparkbuild-real$").split():
        docker("rm", "--force", *left)


def test_vllms_parser_takes_every_shipped_recipe_solo_and_clustered(built, tmp_path):
    commands = {}
    nodes = ("--nodes", "a,b,c,d", "--tp", 4)
    ways = {"solo": ["--solo"], "cluster": nodes, "ray": [*nodes, "--ray", "--host", "0.0.0.0"]}
    for name in (name for name, file in catalog.shipped().items() if "stacks" not in file.parts):
        for way, options in ways.items():
            for rank, node in enumerate(
                cli_json("launch", "-r", name, *options, "--dry-run")["nodes"]
            ):
                if "vllm" in (argv := node["argv"]):
                    commands[name, way, rank] = argv[argv.index("vllm") + 1 :]
    assert len(commands) == 5 * (1 + 4 + 1)
    file = write(tmp_path / "commands.json", json.dumps([*commands.values()]))
    answers = probe(built["image"], "python /probes/parse.py", f"--volume={file}:/commands.json")
    parsed = dict(zip(commands, answers, strict=True))
    for (_, way, rank), arguments in parsed.items():
        assert 0 < arguments["gpu_memory_utilization"] < 1
        assert arguments["headless"] == bool(rank)
        assert (arguments["nnodes"], arguments["node_rank"]) == (4 if way == "cluster" else 1, rank)
    solo = parsed["qwen35-122b", "solo", 0]
    assert solo["speculative_config"] == {"method": "mtp", "num_speculative_tokens": 3}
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
    options += [f"--env={name}={value}" for name, value in container.RAY.items()]
    options.append(f"--volume={tmp_path}:{container.HOME}")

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


def test_a_real_model_is_downloaded_served_and_checked_and_then_needs_no_network(launch):
    server = ("--apply-mod", HERE / "cpu-server")
    first = launch(CHAT, *server)
    assert "Downloading" in first.stderr
    assert json.loads(first.stdout)["output"] == "2 known answers are right"
    assert cli_json("status", "real", "--check")["deployments"][0]["state"] == "ready"
    cli("stop", "real")
    [snapshot] = Path(os.environ["HF_HOME"]).glob("hub/models--*/snapshots/*")
    offline = launch(CHAT, *server, args={"revision": snapshot.name}, env={"HF_HUB_OFFLINE": "1"})
    assert "Downloading" not in offline.stderr
    cli("stop", "real")

    # With its weights ruined, /health is as green as before.
    weights = (snapshot / "model.safetensors").resolve()
    with weights.open("r+b") as file:
        file.seek(-150_000_000, os.SEEK_END)
        file.write(bytes(150_000_000))
    assert "the server is up, but its reply" in launch(CHAT, *server, expect=6).stderr


@pytest.mark.parametrize(
    ("model", "convert", "said"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embed", "its embeddings put"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "classify", "its scores put"),
    ],
)
def test_real_embedding_and_reranking_models_pass(launch, model, convert, said):
    done = launch(model, "--apply-mod", HERE / "cpu-server", args={"convert": convert})
    assert json.loads(done.stdout)["output"].startswith(said)


def test_real_vllms_failure_without_a_gpu_is_explained(launch, tmp_path):
    errors = launch(write_model(tmp_path / "model"), expect=7).stderr
    assert "Failed to infer device type" in errors and "has no GPU" in errors


@pytest.mark.parametrize(("kind", "code"), [("of_the_future", 3), ("llama", 7)])
def test_a_model_that_needs_a_newer_transformers_is_refused_first(launch, tmp_path, kind, code):
    model = write_model(tmp_path / "model", model_type=kind, transformers_version="9.1.0.dev0")
    assert ("needs Transformers 9.1.0" in launch(model, expect=code).stderr) == (code == 3)

"""The commands for serving."""

from typing import Annotated, Any, Literal

import typer

from sparkbuild.cli.shared import Base, DryRun, Json, ModsDir, Network, PullFrom, Trust, Verify
from sparkbuild.serving.options import CAN_BE_IGNORED, Options

# Our short names for vLLM's flags.
SHORTHANDS = {
    "host": "host",
    "port": "port",
    "master_port": "master-port",
    "tp": "tensor-parallel-size",
    "gpu_mem": "gpu-memory-utilization",
    "max_model_len": "max-model-len",
}

app = typer.Typer()

Recipe = Annotated[
    str | None,
    typer.Option(
        "--recipe", "-r", help="A shipped recipe's name, or a file. Default: the one built last."
    ),
]
Solo = Annotated[bool, typer.Option("--solo", help="Use this machine alone.")]
Nodes = Annotated[
    list[str] | None,
    typer.Option("--nodes", "-n", help="Hosts as ssh knows them, the head first: a,b."),
]
Image = Annotated[str | None, typer.Option("--image", "-t", help="Serve from this image instead.")]
Platform = Annotated[str | None, typer.Option(help="linux/arm64 for a Spark, or linux/amd64.")]
Name = Annotated[str | None, typer.Option(help="The deployment's name. Default: the recipe's.")]
Env = Annotated[
    list[str] | None, typer.Option("--env", "-e", help="NAME=value, or NAME to pass on your own.")
]
Mounts = Annotated[
    list[str] | None, typer.Option("--volume", "-v", help="SOURCE:TARGET[:ro], on each node.")
]
Mods = Annotated[
    list[str] | None, typer.Option("--apply-mod", help="Add a mod, as a thin layer on the image.")
]
EthIf = Annotated[str | None, typer.Option(help="The interface that the nodes coordinate over.")]
IbIf = Annotated[str | None, typer.Option(help="The RoCE devices, with commas.")]
Ray = Annotated[bool, typer.Option("--ray", help="Join the nodes with Ray, not vLLM's own mode.")]
Host = Annotated[
    str | None, typer.Option(help="Listen here, not on loopback. Clients then need the API key.")
]
Port = Annotated[int | None, typer.Option(help="The API's port. Default: 8000.")]
MasterPort = Annotated[int | None, typer.Option(help="Where the nodes meet. Default: 29501.")]
Tp = Annotated[
    int | None, typer.Option("--tp", "--tensor-parallel", help="The tensor-parallel size.")
]
GpuMem = Annotated[
    float | None,
    typer.Option("--gpu-mem", "--gpu-memory-utilization", help="vLLM's share of the memory."),
]
MaxModelLen = Annotated[str | None, typer.Option(help="The longest context, such as 32K.")]
Ignore = Annotated[
    list[str] | None, typer.Option(help=f"Go on despite this check: {', '.join(CAN_BE_IGNORED)}.")
]
ReadyTimeout = Annotated[int, typer.Option(min=1, help="Seconds that a start may take.")]
Vllm = Annotated[list[str] | None, typer.Argument(metavar="[-- VLLM_FLAGS]", show_default=False)]
Deployed = Annotated[str | None, typer.Argument(metavar="[NAME]", show_default=False)]
OnlyNodes = Annotated[
    list[str] | None,
    typer.Option("--nodes", "-n", help="Look on these, not on the remembered ones."),
]
DeployedName = Annotated[str | None, typer.Option("--name", hidden=True)]


def options_from(given: dict[str, Any]) -> Options:
    given = {name: value for name, value in given.items() if value is not None}
    short = [f"--{flag}={given[name]}" for name, flag in SHORTHANDS.items() if name in given]
    own = {name: given[name] for name in Options.__annotations__ if name in given}
    return Options(**own, shorthands=short)


@app.command(epilog="Example: sparkbuild plan -r qwen35-122b --max-model-len 262144")
def plan(
    vllm: Vllm = None,
    recipe: Recipe = None,
    solo: Solo = False,
    nodes: Nodes = None,
    tp: Tp = None,
    gpu_mem: GpuMem = None,
    max_model_len: MaxModelLen = None,
    total_gib: Annotated[
        float | None, typer.Option(min=1, max=1e6, help="A node's memory. Default: a Spark's.")
    ] = None,
    available_gib: Annotated[
        float | None, typer.Option(min=0, help="How much of it is available.")
    ] = None,
    json: Json = False,
) -> None:
    """Show how a recipe uses each node's memory, and which settings fit."""
    options = options_from(locals())
    from sparkbuild.commands.memory import plan

    plan(options, total_gib, available_gib, json)


@app.command(epilog="Example: sparkbuild doctor -r qwen35-122b-2x --nodes spark-1,spark-2")
def doctor(
    vllm: Vllm = None,
    recipe: Recipe = None,
    solo: Solo = False,
    nodes: Nodes = None,
    image: Image = None,
    platform: Platform = None,
    base: Base = None,
    name: Name = None,
    mounts: Mounts = None,
    eth_if: EthIf = None,
    ib_if: IbIf = None,
    host: Host = None,
    port: Port = None,
    master_port: MasterPort = None,
    tp: Tp = None,
    gpu_mem: GpuMem = None,
    max_model_len: MaxModelLen = None,
    json: Json = False,
) -> None:
    """Run a launch's checks on every node, and give the fix for each that fails."""
    options = options_from(locals())
    from sparkbuild.commands.launch import doctor

    doctor(options, json)


@app.command(epilog="Example: sparkbuild launch --solo -d -- --max-num-seqs 4")
def launch(
    vllm: Vllm = None,
    recipe: Recipe = None,
    solo: Solo = False,
    nodes: Nodes = None,
    detach: Annotated[
        bool, typer.Option("--detach", "--daemon", "-d", help="Return once it answers correctly.")
    ] = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="Like -d, and start it again after a reboot.")
    ] = False,
    name: Name = None,
    host: Host = None,
    port: Port = None,
    tp: Tp = None,
    gpu_mem: GpuMem = None,
    max_model_len: MaxModelLen = None,
    env: Env = None,
    mounts: Mounts = None,
    mods: Mods = None,
    mods_dir: ModsDir = None,
    image: Image = None,
    ray: Ray = False,
    eth_if: EthIf = None,
    ib_if: IbIf = None,
    master_port: MasterPort = None,
    nccl_debug: Annotated[
        Literal["VERSION", "WARN", "INFO", "TRACE"] | None,
        typer.Option(case_sensitive=False, help="NCCL's log level; alone, INFO."),
    ] = None,
    ready_timeout: ReadyTimeout = Options.ready_timeout,
    ignore: Ignore = None,
    trust: Trust = False,
    platform: Platform = None,
    base: Base = None,
    network: Network = None,
    pull_from: PullFrom = None,
    verify: Verify = True,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Serve a recipe on this machine or a cluster, and check that it answers correctly."""
    options = options_from(locals())
    if dry_run:
        from sparkbuild.commands.dry_run import show_launch

        show_launch(options, trust, json)
    else:
        from sparkbuild.commands.launch import launch

        launch(options, detach, trust, network, verify, json)


@app.command(epilog="Example: sparkbuild status --check")
def status(
    name: Deployed = None,
    by_option: DeployedName = None,
    nodes: OnlyNodes = None,
    check: Annotated[bool, typer.Option("--check", help="Repeat the output check.")] = False,
    json: Json = False,
) -> None:
    """List the deployments on all nodes, with why any has crashed."""
    from sparkbuild.commands.operate import status

    status(name or by_option, nodes or [], check, json)


@app.command(epilog="Example: sparkbuild logs qwen35-122b --follow")
def logs(
    name: Deployed = None,
    by_option: DeployedName = None,
    nodes: OnlyNodes = None,
    only: Annotated[str | None, typer.Option("--only", help="Only this node's log.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, help="Only this many last lines.")] = None,
    json: Json = False,
) -> None:
    """Print a deployment's log, or the kept one if it is gone."""
    from sparkbuild.commands.operate import logs

    logs(name or by_option, nodes or [], only, follow, tail, json)


@app.command(epilog="Example: sparkbuild stop qwen35-122b")
def stop(
    name: Deployed = None,
    by_option: DeployedName = None,
    everything: Annotated[bool, typer.Option("--all", help="Stop every deployment.")] = False,
    nodes: OnlyNodes = None,
    json: Json = False,
) -> None:
    """Stop a deployment on all its nodes, and keep its logs."""
    from sparkbuild.commands.operate import stop

    stop(name or by_option, everything, nodes or [], json)

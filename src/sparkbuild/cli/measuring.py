"""The commands for measuring."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sparkbuild.cli import servers
from sparkbuild.cli.shared import Base, Json, Network, PullFrom, Trust, Verify
from sparkbuild.errors import UsageError
from sparkbuild.serving.options import Options

app = typer.Typer()

Output = Annotated[Path | None, typer.Option("--output", "-o", help="The folder for the results.")]


@app.command(epilog="Example: sparkbuild bench -r gemma4-26b --against stock")
def bench(
    vllm: servers.Vllm = None,
    recipe: servers.Recipe = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="stock|RECIPE", help="Compare with this, or with no patches."),
    ] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="SETTING=VALUES", help="Such as speculative-tokens=0..3.")
    ] = None,
    by: Annotated[
        Literal["decode", "prefill"], typer.Option(help="What a sweep's winner is best at.")
    ] = "decode",
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Time the GEMMs, with no server.")
    ] = False,
    prompt_tokens: Annotated[
        list[int] | None,
        typer.Option("--prompt-tokens", "--pp", min=16, help="Default: 2048; may be repeated."),
    ] = None,
    output_tokens: Annotated[
        int, typer.Option("--output-tokens", "--tg", min=8, help="For each request.")
    ] = 128,
    concurrency: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="Default: 1; may be repeated.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Of each case, in each start.")] = 5,
    rounds: Annotated[
        int | None,
        typer.Option(min=1, help="Starts of each server. Default: 4, or 1 if it is alone."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Cut the prompts from this file."),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not download llama-benchy's book.")
    ] = False,
    output: Output = None,
    solo: servers.Solo = False,
    nodes: servers.Nodes = None,
    port: servers.Port = None,
    tp: servers.Tp = None,
    gpu_mem: servers.GpuMem = None,
    max_model_len: servers.MaxModelLen = None,
    env: servers.Env = None,
    mods: servers.Mods = None,
    ray: servers.Ray = False,
    eth_if: servers.EthIf = None,
    ib_if: servers.IbIf = None,
    ready_timeout: servers.ReadyTimeout = Options.ready_timeout,
    ignore: servers.Ignore = None,
    trust: Trust = False,
    platform: servers.Platform = None,
    base: Base = None,
    network: Network = None,
    pull_from: PullFrom = None,
    verify: Verify = True,
    json: Json = False,
) -> None:
    """Measure a recipe's speed, alone or against another, and say whether a difference is real."""
    options = servers.options_from(locals())
    if sum(map(bool, (against, sweep, kernels))) > 1:
        raise UsageError("--against, --sweep and --kernels exclude each other", "Give one.")
    from sparkbuild.commands.bench import bench, bench_kernels
    from sparkbuild.measuring.results import Workload

    if kernels:
        bench_kernels(options, output, trust, network, json)
        return
    workload = Workload(
        prompt_tokens=sorted(set(prompt_tokens or [2048])),
        output_tokens=output_tokens,
        concurrency=sorted(set(concurrency or [1])),
        runs=runs,
        rounds=rounds or (4 if against or sweep else 1),
    )
    bench(
        options, against, sweep, by, workload, text, offline, output, trust, network, verify, json
    )


@app.command(epilog="Example: sparkbuild tune -r gemma4-26b")
def tune(
    recipe: servers.Recipe = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, max=65536, help="Only this batch size; may be repeated."),
    ] = None,
    output: Output = None,
    tp: servers.Tp = None,
    trust: Trust = False,
    platform: servers.Platform = None,
    base: Base = None,
    network: Network = None,
    pull_from: PullFrom = None,
    json: Json = False,
) -> None:
    """Find the fastest Triton tiles for a model's experts on this GPU, and put them in a recipe."""
    options = servers.options_from(locals())
    from sparkbuild.commands.tune import tune

    tune(options, batch or [], output, trust, network, json)

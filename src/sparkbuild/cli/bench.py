"""`bench`."""

import json
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from sparkbuild import terminal
from sparkbuild.cli.options import builds, common, servers
from sparkbuild.errors import UsageError
from sparkbuild.launch.options import Options
lazy from sparkbuild import paths
lazy from sparkbuild.bench import (
    contenders,
    gpu_jobs,
    kernel_report,
    measuring,
    search,
    serving_report,
    verdicts,
)
lazy from sparkbuild.bench.contenders import Entrant
lazy from sparkbuild.bench.measuring import Bench
lazy from sparkbuild.bench.report import BenchReport
lazy from sparkbuild.bench.results import Workload
lazy from sparkbuild.image.options import BuildOptions
lazy from sparkbuild.launch.decision import chosen_recipe, decide
lazy from sparkbuild.recipe import consent, writer
lazy from sparkbuild.recipe.whole import Recipe

KERNEL_BATCHES = [32, 512, 4096]
COMPARED_ROUNDS = 4

app = Typer()


class Searched(StrEnum):
    MOE = "moe"
    DENSE = "dense"
    ATTENTION = "attention"
    SPECULATION = "speculation"


def _finish(report: BenchReport, folder: Path, facts: dict[str, object], as_json: bool) -> None:
    files = report.save(folder)
    if as_json:
        terminal.result_json({**facts, "findings": report.findings, "files": files})
    else:
        report.show()
        terminal.notice(f"The results, with report.md and report.html, are in {folder}")


def _entrants(
    recipe: Recipe, options: Options, against: str | None, trusted: bool
) -> list[Entrant]:
    """What the recipe is compared with comes first."""
    ours = Entrant(recipe.name, recipe)
    if not against:
        return [ours]
    if against == "stock":
        other = contenders.stock_twin(recipe)
    else:
        theirs, _, _ = chosen_recipe(replace(options, recipe=against))
        consent.require(theirs, serving=True, trusted=trusted)
        other = Entrant(theirs.name, theirs)
    if other.label == ours.label:
        other = replace(other, label=f"{other.label} (other)")
    return [other, ours]


def _write_winner(recipe: Recipe, winner: Entrant, remark: str, folder: Path) -> dict[str, str]:
    file = folder / f"{recipe.name}-best.yaml"
    writer.write_child(recipe, file, remark, serve=winner.change)
    terminal.notice(f"The winner's recipe is {file}")
    return {"label": winner.label, "recipe": str(file)}


def _compare(bench: Bench, entrants: list[Entrant], output: Path | None, as_json: bool) -> None:
    found, folder = bench.measure(entrants, output)
    _finish(serving_report.report(found, []), folder, serving_report.as_json(found), as_json)


def _sweep(
    bench: Bench, recipe: Recipe, sweep: str, by: str, output: Path | None, as_json: bool
) -> None:
    entrants = contenders.sweep(recipe, sweep)
    found, folder = bench.measure(entrants, output)
    best, remark = verdicts.winner(found, by)
    facts = serving_report.as_json(found)
    facts["winner"] = _write_winner(recipe, entrants[best], remark, folder)
    _finish(serving_report.report(found, [remark]), folder, facts, as_json)


def _search(
    bench: Bench, recipe: Recipe, kinds: list[str], by: str, output: Path | None, as_json: bool
) -> None:
    as_it_is = Entrant(recipe.name, recipe)
    folder = search.folder_for(bench, as_it_is, [kinds, by], output)
    outcome = search.run(bench, as_it_is, kinds, by, folder, search.rehearser(bench))
    facts: dict[str, object] = {
        "format": 1,
        "stages": search.as_json(outcome),
        "winner": _write_winner(recipe, outcome.winner, outcome.remark, folder),
    }
    paths.write(folder / search.SUMMARY, json.dumps(facts, indent=1))
    _finish(search.report(outcome, recipe.name), folder, facts, as_json)


def _bench_kernels(
    options: Options, output: Path | None, trusted: bool, building: BuildOptions, as_json: bool
) -> None:
    deployment = decide(options)
    folder = measuring.new_folder(output)
    if "cutlass/sm120-k64" not in (patch.name for patch in deployment.recipe.patches):
        raise UsageError("this recipe has no K=64 kernels", "Add the patch cutlass/sm120-k64.")
    consent.require(deployment.recipe, serving=False, trusted=trusted)
    layer = gpu_jobs.layer_of(deployment)
    ours = gpu_jobs.has_our_kernel(deployment)
    found = gpu_jobs.run("kernels", deployment, layer, KERNEL_BATCHES, ours, building)
    paths.write(folder / "kernels.json", json.dumps({"format": 1, **found}, indent=1))
    _finish(kernel_report.kernels(found, layer), folder, found, as_json)


@app.command(
    rich_help_panel="Measuring", epilog="Example: sparkbuild bench -r gemma4-26b --against stock"
)
def bench(
    vllm: servers.VllmFlags = (),
    recipe: servers.Recipe = None,
    against: Annotated[
        str | None,
        Option(
            "--against",
            description="Compare with this, or with no patches.",
            metavar="stock|RECIPE",
        ),
    ] = None,
    sweep: Annotated[
        str | None,
        Option("--sweep", description="Such as speculative-tokens=0..3.", metavar="SETTING=VALUES"),
    ] = None,
    searches: Annotated[
        bool,
        Option("--search", description="Try the valid backends and depths of speculation."),
    ] = False,
    only: Annotated[
        tuple[Searched, ...],
        Option(
            "--only",
            description="Search only moe, dense, attention or speculation. May be repeated.",
            metavar="NAME",
        ),
    ] = (),
    by: Annotated[
        Literal["decode", "prefill"],
        Option("--by", description="What a winner is best at."),
    ] = "decode",
    kernels: Annotated[
        bool, Option("--kernels", description="Time the GEMMs, with no server.")
    ] = False,
    prompt_tokens: Annotated[
        tuple[int, ...],
        Option("--prompt-tokens", "--pp", description="May be repeated.", metavar="N", ge=16),
    ] = (2048,),
    output_tokens: Annotated[
        int, Option("--output-tokens", "--tg", description="For each request.", ge=8)
    ] = 128,
    concurrency: Annotated[
        tuple[int, ...],
        Option("--concurrency", description="May be repeated.", metavar="N", ge=1, le=1024),
    ] = (1,),
    runs: Annotated[int, Option("--runs", description="Of each case, in each start.", ge=1)] = 5,
    round_count: Annotated[
        int | None,
        Option(
            "--rounds",
            description=f"Starts of each server. Default: {COMPARED_ROUNDS}, or 1 if it is alone.",
            ge=1,
        ),
    ] = None,
    text_file: Annotated[
        Path | None,
        Option(
            "--text", description="Cut the prompts from this file.", exists=True, dir_okay=False
        ),
    ] = None,
    offline: Annotated[
        bool, Option("--offline", description="Do not download llama-benchy's book.")
    ] = False,
    output: common.Output = None,
    solo: servers.Solo = False,
    nodes: servers.Nodes = (),
    port: servers.Port = None,
    tp: servers.TensorParallel = None,
    gpu_mem: servers.GpuMemory = None,
    max_model_len: servers.MaxModelLen = None,
    eth_if: servers.EthInterface = None,
    ib_if: servers.RoceDevices = None,
    env: servers.Env = (),
    mods: servers.Mods = (),
    mods_dir: common.ModsDir = (),
    ray: servers.Ray = False,
    ready_timeout: servers.ReadyTimeout = Options.ready_timeout,
    ignore: servers.Ignore = (),
    trusted: common.Trust = False,
    platform: builds.OptionalPlatform = None,
    base: builds.Base = None,
    network_mode: builds.NetworkMode = None,
    pull_from: builds.PullFrom = None,
    verify: builds.Verify = True,
    as_json: common.Json = False,
) -> None:
    """Measure a recipe's speed, and say whether a difference from another is real."""
    if only and not searches:
        raise UsageError("--only narrows a search", "Give --search too.")
    modes = [mode for mode in (against, sweep, searches, kernels) if mode]
    if len(modes) > 1:
        message = "--against, --sweep, --search and --kernels exclude each other"
        raise UsageError(message, "Give one.")
    shorthands = servers.shorthands(port=port, tp=tp, gpu_mem=gpu_mem, max_model_len=max_model_len)
    options = Options(
        recipe=recipe,
        solo=solo,
        nodes=nodes,
        platform=platform,
        base=base,
        mods=mods,
        env=env,
        eth_if=eth_if,
        ib_if=ib_if,
        ray=ray,
        ready_timeout=ready_timeout,
        ignore=ignore,
        shorthands=shorthands,
        vllm=vllm,
    )
    repository = builds.repository_of(pull_from)
    if kernels:
        building = BuildOptions(network_mode, pull_from=repository)
        _bench_kernels(options, output, trusted, building, as_json)
        return
    if round_count is None:
        round_count = COMPARED_ROUNDS if modes else 1
    if modes and round_count < 2:
        message = "one round cannot tell a difference from noise"
        raise UsageError(message, "Give --rounds 2 or more.")
    workload = Workload(
        prompt_tokens=sorted(set(prompt_tokens)),
        output_tokens=output_tokens,
        concurrency=sorted(set(concurrency)),
        runs=runs,
        rounds=round_count,
    )
    chosen, platform, base = chosen_recipe(options)
    options = replace(options, platform=platform, base=base)
    entrants = _entrants(chosen, options, against, trusted)
    consent.require(chosen, serving=True, trusted=trusted)
    building = BuildOptions(network_mode, verify, repository)
    common_to_all = Bench(options, workload, building, text_file, offline)
    if searches:
        kinds = sorted({kind.value for kind in only or Searched})
        _search(common_to_all, chosen, kinds, by, output, as_json)
    elif sweep:
        _sweep(common_to_all, chosen, sweep, by, output, as_json)
    else:
        _compare(common_to_all, entrants, output, as_json)
